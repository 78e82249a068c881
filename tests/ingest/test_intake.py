import errno

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from making import batch
from mixres_ingest.intake import Intake
from mixres_ingest.quarantine import Quarantine
from mixres_ingest.store import Store
from mixres_shared.wire.message import add_digest, check_digest


@pytest.fixture
def deliver(fleet):
    """Hands payloads to a freshly started intake, with a commit after each. Gives their receipts."""

    def deliver(*payloads, device="pi"):
        fleet.folder.mkdir(exist_ok=True)
        intake = Intake(Store(fleet.folder / "store"), Quarantine(fleet.folder / "quarantine"))
        return [intake.offer(device, payload) or intake.commit()[0][1] for payload in payloads]

    return deliver


def statuses(receipts):
    return [receipt.status for receipt in receipts]


def with_column(name, values, kind=None):
    def change(rows):
        column = pa.array([values] * len(rows), kind or rows.schema.field(name).type)
        return rows.set_column(rows.column_names.index(name), name, column)

    return change


def test_a_batch_is_in_a_delta_table_before_its_receipt_exists(fleet, deliver):
    (receipt,) = deliver(batch(4, label="walk"))
    assert (receipt.status, receipt.number, receipt.batch) == ("stored", 4, check_digest(batch(4, label="walk")))
    rows = DeltaTable(fleet.folder / "store/summaries").to_pyarrow_dataset().to_table().to_pylist()
    assert [(row["device"], row["subject"], row["label"]) for row in rows] == [("pi", "pi", "walk")] * 3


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


def test_damage_and_a_newer_format_mean_retry(fleet, deliver):
    payload = batch()
    newer = payload.replace(check_digest(payload).encode(), b"0" * 32).replace(b'"format":1', b'"format":2')
    receipts = deliver(payload[:-9], add_digest(newer))
    assert statuses(receipts) == ["retry"] * 2
    assert "format 2" in receipts[1].reason
    assert fleet.status()["summaries"] == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: rows.drop_columns("recording"), "lacks the column 'recording'"),
        (lambda rows: rows.append_column("device", pa.array(["other"] * 3)), "unknown column 'device'"),
        (with_column("recording", "one", pa.string()), "should hold int64"),
        (with_column("resolution", "mp3"), "Unknown resolution"),
        (with_column("resolution", "wavelet:db2/2"), "filled-in form"),
        (with_column("codes", [1, 2]), "number of codes"),
        (with_column("steps", [float("nan")] * 3), "step is not a positive number"),
        (with_column("start", -1), "starts before"),
        (with_column("fields", "[1]"), "JSON object"),
        (with_column("label", "x" * 300), "1 to 256 characters"),
    ],
)
def test_a_wrong_batch_is_rejected_with_a_reason_and_kept_in_quarantine(fleet, deliver, change, reason):
    payload = batch(change=change)
    (receipt,) = deliver(payload)
    assert receipt.status == "rejected"
    assert reason in receipt.reason
    assert [path.read_bytes() for path in fleet.folder.glob("quarantine/*.parquet")] == [payload]
    assert fleet.status()["summaries"] == 0


def test_a_full_disk_means_retry_and_the_resend_is_stored_once(fleet, deliver, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(pq, "write_table", no_room)
        assert statuses(deliver(batch())) == ["retry"]
    assert statuses(deliver(batch(), batch())) == ["stored"] * 2
    assert fleet.status()["summaries"] == 3
