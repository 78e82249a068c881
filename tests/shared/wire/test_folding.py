import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from making import EPOCH, SENSOR, batch
from mixres_ingest.receive.reader import read_batch
from mixres_shared.annotation import LABEL, Annotation
from mixres_shared.stream import Origin
from mixres_shared.wire.batch import SCHEMAS, BatchHeader, annotation_rows, encode_batch
from mixres_shared.wire.folding import unfold
from mixres_shared.wire.message import Invalid

HEADER = BatchHeader(table="annotations", epoch=EPOCH, number=0, stream=SENSOR)
ORIGINS = st.builds(
    Origin,
    st.sampled_from([-(2**63), 7]),
    st.sampled_from([0, 128, 256, 384, 2**61]),
    st.just(128),
    st.sampled_from([None, 0, 1_800_000_000_000_000]),
    st.sampled_from([None, "1", 'é"\\']),
)
VALUES = st.sampled_from(["1", "sit", 1.0, 0.1, -3e38, ("owl",), None])


@given(st.lists(st.builds(Annotation, ORIGINS, VALUES, confidence=st.sampled_from([None, 0.3])), min_size=1))
def test_folding_loses_nothing(annotations):
    rows = pa.table(annotation_rows(annotations))
    plain, folded = (read_batch(encode_batch(HEADER, rows, packs=each)).rows for each in (False, True))
    assert folded.select(plain.column_names).equals(plain)


def test_five_minutes_of_one_prediction_take_what_a_second_takes():
    def size(count):
        origins = (Origin(7, 128 * each, 128, 1_800_000_000_000_000 + 2_560_000 * each) for each in range(count))
        rows = annotation_rows([Annotation(each, "silence", LABEL, "model", 1.0, 3, "full") for each in origins])
        return len(encode_batch(HEADER, pa.table(rows), packs=True))

    assert size(300) < size(1) + 60 < 700


def test_only_a_packed_batch_of_summaries_is_folded():
    assert "start" in read_batch(batch(resolution="full@dct1", packs=True)).header.runs
    assert not read_batch(batch(resolution="full", packs=True)).header.runs


@pytest.mark.parametrize(
    "runs",
    [
        {"start": [(1, 0)]},
        {"start": [(10**12, 0, 1)]},
        {"start": [(2, "0")]},
        {"start": [(2, 0.5)]},
        {"start": [(2, 2**63 - 1, 1)]},
        {"label": [(2, 1)]},
        {"label": [(2, "é" * 200)]},
        {"tags": [(2, "owl")]},
        {"length": [(2, 1)]},
        {"colour": [(2, 1)]},
    ],
)
def test_runs_that_do_not_fit_their_column_are_refused(runs):
    with pytest.raises(Invalid, match="its runs of"):
        unfold(pa.table({"length": [1, 1]}), runs, SCHEMAS["annotations"])
