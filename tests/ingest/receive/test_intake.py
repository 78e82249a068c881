import errno

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from making import EPOCH, batch, sensor
from mixres_ingest import MixresError
from mixres_shared.wire.message import check_digest


def statuses(receipts):
    return [receipt.status for receipt in receipts]


def test_a_batch_is_in_a_delta_table_before_its_receipt_exists(fleet, deliver):
    (receipt,) = deliver(batch(4, label="walk"))
    assert (receipt.status, receipt.number, receipt.batch) == ("stored", 4, check_digest(batch(4, label="walk")))
    rows = DeltaTable(fleet.folder / "store/summaries").to_pyarrow_dataset().to_table().to_pylist()
    assert [(row["device"], row["subject"], row["version"]) for row in rows] == [("pi", "pi", 1)] * 3
    (span,) = DeltaTable(fleet.folder / "store/annotations").to_pyarrow_dataset().to_table().to_pylist()
    assert [span[name] for name in ("target", "label", "source", "start", "length")] == [
        "label",
        "walk",
        "person",
        1536,
        384,
    ]


def test_repeats_are_stored_once_also_after_a_restart(fleet, deliver):
    assert statuses(deliver(batch(0), batch(0)) + deliver(batch(0))) == ["stored"] * 3
    assert fleet.status()["summaries"] == 3


def test_a_batch_that_comes_after_a_later_one_is_not_taken_for_a_repeat(fleet, deliver):
    deliver(batch(4), batch(6))
    deliver(batch(5), batch(6))
    assert fleet.status()["summaries"] == 9


def test_the_same_number_with_other_content_is_stored(fleet, deliver):
    deliver(batch(0), batch(0, recording=2))
    assert fleet.status()["windows"] == 6


def test_a_full_disk_means_retry_and_the_resend_is_stored_once(fleet, deliver, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    payload = batch()
    with monkeypatch.context() as full:
        full.setattr(pq.ParquetWriter, "write_table", no_room)
        assert statuses(deliver(payload)) == ["retry"]
    assert statuses(deliver(batch(), batch())) == ["stored"] * 2
    assert fleet.status()["summaries"] == 3


def test_a_gap_left_by_eviction_holds_nothing_up_and_memory_grows_only_with_gaps(fleet, start_intake):
    intake = start_intake()
    for number in (*range(20), *range(30, 50)):
        intake.offer("pi", batch(number, count=1))
    assert statuses(receipt for _, receipt in intake.commit()) == ["stored"] * 40
    assert start_intake().stored_numbers(EPOCH).edges == [0, 20, 30, 50]


def test_a_reimaged_device_begins_again_at_zero_and_is_stored(fleet, deliver):
    deliver(batch(0), batch(1), batch(0, epoch="f" * 16, recording=2))
    assert fleet.status()["summaries"] == 9


def test_a_device_restored_from_a_backup_repeats_nothing_however_long_ago(fleet, deliver, monkeypatch):
    monkeypatch.setattr("mixres_ingest.store.batch_ledger.RECENT_BATCHES", 2)
    deliver(*map(batch, range(6)))
    assert statuses(deliver(batch(0), batch(1), batch(1, recording=2))) == ["stored"] * 3
    assert fleet.status()["summaries"] == 21


def test_a_clone_that_sends_the_same_spool_under_a_new_name_adds_no_window(fleet, deliver):
    deliver(batch(0))
    deliver(batch(0), batch(1, recording=2), device="clone")
    assert len(fleet.dataset().windows) == 6


def test_two_workers_that_both_took_a_batch_store_it_once(fleet, start_intake):
    first, second = start_intake(), start_intake()
    for intake, numbers in ((first, (0, 1)), (second, (1, 2))):
        assert [intake.offer("pi", batch(number)) for number in numbers] == [None, None]
    assert statuses(receipt for _, receipt in first.commit() + second.commit()) == ["stored"] * 4
    assert fleet.status()["summaries"] == 9


def test_a_stream_that_changes_is_kept_apart_from_its_past(fleet, deliver):
    deliver(batch(0), batch(1, stream=sensor(rate_hz=100)), batch(2, stream=sensor(channels=("a", "b", "c"))))
    with pytest.raises(MixresError, match=r"several streams.*sensor@.*100 Hz"):
        fleet.dataset("sensor")
    assert [len(fleet.dataset(each["name"]).windows) for each in fleet.status()["streams"]] == [3, 3, 3]
