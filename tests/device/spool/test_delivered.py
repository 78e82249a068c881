import errno
import os

import pytest

from making import SENSOR, summaries
from mixres_device.spool import delivered
from mixres_device.spool.spool import Lane, Spool
from mixres_device.uplink.audit import Audit
from mixres_shared.wire.control import Answer

LANE = Lane("summaries", SENSOR, "key")


def open_spool(folder, max_bytes=10**8, device="pi"):
    return Spool(folder, max_bytes=max_bytes, batch_delay_seconds=300, device=device)


def deliver(spool, batches):
    """Spools and confirms batches of three windows. Gives their payloads."""
    payloads = []
    for _ in range(batches):
        spool.append(LANE, summaries(3))
        spool.tend(seal_all=True)
        (batch,) = spool.batches()
        payloads.append(spool.payload(batch))
        spool.confirm(batch)
    return payloads


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("0*"))


def test_what_a_restore_lost_goes_again_with_the_same_bytes_or_is_counted(tmp_path):
    spool = open_spool(tmp_path, 100_000)
    payloads, epoch = deliver(spool, 10), spool.epoch
    assert 0 < bytes_in(tmp_path) <= 10_000
    assert spool.fullness == 0
    spool = open_spool(tmp_path, 100_000)
    assert spool.stored_numbers(1) == {epoch: [0, 10]}
    queued, lost = spool.take_back({epoch: [2, 10]})
    assert (queued + lost, queued > 0, lost > 0) == (24, True, True)
    spool = open_spool(tmp_path, 100_000)
    assert (spool.waiting_rows(), spool.fullness, spool.stored_numbers(1)) == (queued, 0, {epoch: [0, 2]})
    assert list(map(spool.payload, spool.batches())) == payloads[-queued // 3 :]
    for batch in spool.batches():
        spool.confirm(batch)
    assert spool.counters.counts() == {"stored": 30 - lost, "lost_in_restore": lost}


def test_copies_make_way_for_new_windows_within_the_cap(tmp_path):
    spool, plain = open_spool(tmp_path / "a", 60_000), open_spool(tmp_path / "b", 60_000)
    deliver(spool, 5)
    for first in range(0, 200, 5):
        for each in (spool, plain):
            each.append(LANE, summaries(5, first=first, resolution="full"))
        assert bytes_in(tmp_path / "a") <= 60_000
    assert spool.counters.counts() == plain.counters.counts() | {"stored": 15}


def test_copies_make_way_on_a_full_disk(tmp_path, monkeypatch):
    spool, write = open_spool(tmp_path), os.write
    deliver(spool, 2)

    def write_if_room(descriptor, data):
        if list(tmp_path.glob("delivered-*/*.parquet")):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_if_room)
    assert spool.append(LANE, summaries(2)) == 2
    assert spool.stored_numbers(1) == {spool.epoch: [0, 2]}


def test_the_memory_of_batches_is_bounded_and_does_not_pass_to_another_name(tmp_path, monkeypatch):
    monkeypatch.setattr(delivered, "MAX_REMEMBERED", 3)
    deliver(spool := open_spool(tmp_path), 5)
    assert open_spool(tmp_path).stored_numbers(1) == {spool.epoch: [2, 5]}
    assert open_spool(tmp_path, device="other").stored_numbers(1) == {}
    assert not list(tmp_path.rglob("0*"))


@pytest.mark.parametrize("repeats", [1, 2])
def test_an_audit_reaches_all_epochs_and_a_repeated_answer_changes_nothing(tmp_path, repeats):
    for _ in range(4):
        deliver(spool := open_spool(tmp_path), 1)
    audit = Audit("pi", spool)
    recent = audit.claim()
    audit.on_answer(Answer(missing=recent["stored"]))
    whole = audit.claim()
    assert (len(recent["stored"]), len(whole["stored"]), spool.waiting_rows()) == (2, 4, 0)
    for waiting in (12, 0)[:repeats]:
        audit.on_answer(Answer(missing=whole["stored"], audit=whole["audit"]))
        assert spool.waiting_rows() == waiting
        for batch in spool.batches():
            spool.confirm(batch)
    assert spool.counters.counts() == {"stored": 12}
