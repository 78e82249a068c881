import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from making import SENSOR, batch, sensor
from mixres_ingest.receive.intake import Intake
from mixres_ingest.receive.reader import read_batch
from mixres_ingest.store.migration import open_store
from mixres_shared.wire.message import check_digest
from mixres_shared.wire.reference import by_reference, definition_of, reference_to, spelt_out


@pytest.mark.parametrize("stream", [SENSOR, sensor(channels=['"stream":"0123456789ab"', "é" * 256, "\x18\x06mixres"])])
def test_a_batch_by_reference_is_smaller_is_parquet_and_comes_back_to_the_byte(stream):
    sealed, reference = batch(stream=stream), reference_to(definition := definition_of(stream))
    assert by_reference(sealed, set()) == sealed == spelt_out(sealed, {})
    sent = by_reference(sealed, {reference})
    assert len(sent) < len(sealed) - 70
    assert pq.read_table(pa.BufferReader(sent)).equals(pq.read_table(pa.BufferReader(sealed)))
    assert spelt_out(sent, {reference: definition}) == sealed


def test_ingest_offers_a_reference_once_and_a_store_that_lacks_it_asks_for_the_batch_again(fleet, tmp_path):
    intake = Intake(open_store(fleet.folder))
    intake.offer("pi", batch(0))
    ((_, first),) = intake.commit()
    sent = by_reference(batch(1), {first.stream})
    intake.offer("pi", read_batch(sent, intake.definitions))
    ((_, second),) = intake.commit()
    assert (second.status, second.batch, second.stream) == ("stored", check_digest(batch(1)), None)
    assert fleet.status()["windows"] == 6

    receipt = Intake(open_store(tmp_path / "restored")).offer("pi", sent)
    assert (receipt.status, receipt.batch) == ("retry", second.batch)
