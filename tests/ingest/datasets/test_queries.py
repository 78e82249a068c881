import csv
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from making import EPOCH, SENSOR, batch, write_wearers
from mixres_ingest import Fleet, MixresError, import_recordings
from mixres_shared.annotation import Annotation
from mixres_shared.stream import Origin
from mixres_shared.wire.batch import BatchHeader, annotation_rows, encode_batch
from running import run, run_json

NOON = 1706702400


def rows(fleet, query, **options):
    return [tuple(each.values()) for each in fleet.sql(query, **options).read_all().to_pylist()]


def annotations(number, *items, edition=0):
    header = BatchHeader(table="annotations", epoch=EPOCH, number=number, stream=SENSOR, edition=edition)
    return encode_batch(header, pa.table(annotation_rows(items)))


def test_the_command_prints_a_table_csv_or_json(fleet, deliver):
    deliver(
        batch(0, subject="=ann", label="walk", at=NOON), batch(1, first=0, count=1, resolution="full", subject="=ann")
    )
    query = "SELECT subject, min(time) AS time, count(*) AS n, sum(length) AS samples FROM windows GROUP BY ALL"
    command = ("ingest", "sql", query, "--fleet", fleet.folder)
    assert run_json(*command) == [{"subject": "=ann", "time": "2024-01-31T12:00:00+00:00", "n": 3, "samples": 384}]
    assert list(csv.reader(run(*command, "--csv").stdout.splitlines()))[1][::2] == ["'=ann", "3"]
    assert run(*command).stdout.split()[-4:] == ["=ann", "2024-01-31T12:00:00+00:00", "3", "384"]
    assert rows(fleet, "SELECT count(*) FROM summaries") == [(4,)]
    assert rows(fleet, "SELECT name, rate_hz, hop_seconds FROM streams") == [("sensor", 50, 2.56)]


def test_an_empty_store_has_empty_views(fleet):
    for view in ("windows", "summaries", "annotations", "streams"):
        assert rows(fleet, f"SELECT count(*) FROM {view}") == [(0,)]
    assert not fleet.folder.exists()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("COPY windows TO '{folder}/out.csv'", "one SELECT"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("SET enable_external_access = true", "one SELECT"),
        ("INSTALL httpfs", "one SELECT"),
        ("FROM read_text('{folder}/secret.txt')", "no files"),
        ("FROM glob('{folder}/*')", "no files"),
        ("SELECT lable FROM windows", "label"),
        ("SELEC 1", "syntax error"),
        ("SELECT subject::INT FROM windows", "Could not convert"),
    ],
)
def test_a_query_reads_only_the_views_and_a_bad_one_says_why(fleet, deliver, tmp_path, query, message):
    deliver(batch(0))
    (tmp_path / "secret.txt").write_text("secret")
    with pytest.raises(MixresError, match=message):
        rows(fleet, query.format(folder=tmp_path))
    assert not (tmp_path / "out.csv").exists()


def test_numbers_tags_and_events_go_with_the_windows_that_they_overlap(fleet, deliver, tmp_path):
    beat, calls = Annotation(Origin(1, 128, 0), "V", "beat"), Annotation(Origin(1, 100, 200), ("owl", "fox"), "calls")
    deliver(batch(0, at=NOON, count=4), annotations(1, beat, calls))
    (tmp_path / "pulse.csv").write_text(f"subject,start,end,bpm\npi,{NOON + 8},{NOON + 9},72.5\n")
    assert fleet.label(tmp_path / "pulse.csv", target="bpm").windows == 1
    query = "SELECT list_transform(annotations, lambda a: coalesce(a.label, a.tags[1], a.value::TEXT)) FROM windows"
    assert rows(fleet, f"{query} ORDER BY start") == [(["owl"],), (["owl", "V"],), (["owl"],), (["72.5"],)]
    until = datetime.fromtimestamp(NOON + 9, UTC)
    assert rows(fleet, "SELECT source, until FROM annotations WHERE target = 'bpm'") == [("diary", until)]

    before = fleet.status()["version"]
    deliver(annotations(2, Annotation(Origin(1, 0, 0), "N", "beat"), edition=5))
    beats = "SELECT start, label FROM annotations WHERE target = 'beat'"
    assert (rows(fleet, beats), rows(fleet, beats, version=before)) == ([(0, "N")], [(128, "V")])
    assert rows(fleet, f"{query} ORDER BY start")[:2] == [(["N", "owl"],), (["owl"],)]


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (Annotation(Origin(1, 0, 1), "ann", "subject"), "only a diary"),
        (Annotation(Origin(1, 0, -1), "x"), "negative length"),
        (Annotation(Origin(1, 0, 1), float("nan"), "bpm"), "finite"),
        (Annotation(Origin(1, 0, 1), "x", source="oracle"), "source"),
        (Annotation(Origin(1, 0, 1), ("x",) * 65, "calls"), "tags"),
    ],
)
def test_an_invalid_annotation_is_rejected(deliver, annotation, reason):
    (receipt,) = deliver(annotations(0, annotation))
    assert (receipt.status, reason in receipt.reason) == ("rejected", True)


def test_a_fleet_s_path_is_not_taken_for_a_pattern(tmp_path):
    fleet = Fleet(tmp_path / "a [1] *'")
    import_recordings(fleet, write_wearers(tmp_path / "data", wearers=1, bouts=1), rate_hz=50)
    assert rows(fleet, "SELECT count(*) FROM windows") == [(12,)]
