import errno
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from making import SENSOR, columns_of, summaries
from mixres_device.spool.spool import Lane, Spool
from mixres_shared.annotation import Annotation
from mixres_shared.errors import MixresError
from mixres_shared.stream import Origin
from mixres_shared.wire.batch import BatchHeader
from mixres_shared.wire.message import add_digest
from mixres_shared.wire.spool_folder import read_batches
from mixres_shared.wire.transport import MAX_PAYLOAD_BYTES

LANE = Lane("summaries", SENSOR, "key")


def open_spool(folder, max_bytes=10**8, delay=300):
    return Spool(folder, max_bytes=max_bytes, batch_delay_seconds=delay, device="pi")


def indices(spool):
    """Of the windows in the sealed batches."""
    payloads = filter(None, map(spool.payload, spool.batches()))
    return [start // 128 for each in payloads for start in columns_of(each)["start"].to_pylist()]


@pytest.fixture
def crashed(tmp_path):
    """The journal that an agent left when it was killed after three appends of two windows."""
    spool = open_spool(tmp_path / "live")
    for first in (0, 2, 4):
        spool.append(LANE, summaries(2, first=first))
    (journal,) = shutil.copytree(spool.folder, tmp_path / "crashed").glob("*.journal")
    return journal


def test_summaries_of_several_recordings_wait_for_the_batch_delay_and_share_a_batch(tmp_path):
    patient, eager = open_spool(tmp_path / "a"), open_spool(tmp_path / "b", delay=1e-9)
    for spool in (patient, eager):
        spool.append(LANE, summaries(2, recording=1))
        spool.append(LANE, summaries(3, recording=2))
        spool.tend()
    assert (patient.batches(), patient.waiting_rows()) == ([], 5)
    assert [batch.rows for batch in eager.batches()] == [5]


def test_a_batch_is_sealed_before_it_outgrows_one_message(tmp_path):
    spool = open_spool(tmp_path)
    spool.append(LANE, summaries(500, resolution="full"))
    spool.tend(seal_all=True)
    assert len(spool.batches()) > 1
    assert max(batch.size for batch in spool.batches()) <= MAX_PAYLOAD_BYTES
    assert indices(spool) == list(range(500))


def test_a_killed_agents_journal_becomes_a_batch_and_its_progress_is_known(crashed):
    spool = open_spool(crashed.parent)
    assert indices(spool) == [0, 1, 2, 3, 4, 5]
    assert (spool.last_start(LANE, 1), spool.last_start(LANE, 2)) == (5 * 128, -1)


def test_a_crash_while_sealing_gives_the_same_batch_once(crashed):
    content = crashed.read_bytes()
    first = open_spool(crashed.parent)
    payload = first.payload(first.batches()[0])
    crashed.write_bytes(content)
    second = open_spool(crashed.parent)
    assert list(map(second.payload, second.batches())) == [payload]


def test_annotations_come_in_any_order_and_their_batch_names_its_device_and_edition(tmp_path):
    spool, lane = open_spool(tmp_path), Lane("annotations", SENSOR, "notes", edition=7)
    for starts in ((900, 100), (500,)):
        spool.append(lane, [Annotation(Origin(1, start, 0), 61.5, "bpm") for start in starts])
    assert spool.last_start(lane, 1) == 900
    spool.close()
    spool = open_spool(tmp_path)
    (batch,) = spool.batches()
    header = BatchHeader.from_header(pq.read_metadata(batch.path).metadata[b"mixres"])
    assert (header.table, header.device, header.edition, spool.last_start(lane, 1)) == ("annotations", "pi", 7, 900)
    spool.confirm(batch)
    assert spool.counters.counts() == {"stored_predictions": 3}


def test_a_copy_of_a_spool_gives_the_batches_that_the_device_sends_and_stays_as_it_is(tmp_path):
    spool = open_spool(tmp_path / "live")
    spool.append(LANE, summaries(2))
    spool.tend(seal_all=True)
    spool.append(LANE, summaries(3, first=2))
    card = shutil.copytree(spool.folder, tmp_path / "card")
    (card / f"0000000009-{'a' * 16}.journal").write_bytes(b"not a journal, but long enough")
    before = {path: path.read_bytes() for path in card.iterdir() if path.is_file()}
    *whole, damaged = read_batches(card)
    spool.tend(seal_all=True)
    assert [each.payload for each in whole] == list(map(spool.payload, spool.batches()))
    assert (damaged.payload, damaged.problem) == (None, "its header is damaged")
    assert {path: path.read_bytes() for path in card.iterdir() if path.is_file()} == before


@pytest.mark.parametrize("tail", [b"", bytes(300)])
def test_a_torn_last_write_costs_that_write_alone(crashed, tail):
    content = crashed.read_bytes()
    crashed.write_bytes(content[:-200] + tail)
    assert indices(open_spool(crashed.parent)) == [0, 1, 2, 3]


def test_damage_within_a_journal_costs_one_frame_and_is_counted(crashed):
    content = bytearray(crashed.read_bytes())
    content[len(content) // 2] ^= 1
    crashed.write_bytes(content)
    spool = open_spool(crashed.parent)
    assert indices(spool) == [0, 1, 4, 5]
    assert spool.counters.counts() == {"corrupt": 2}


def test_a_corrupt_batch_is_counted_and_does_not_block_the_next(tmp_path, caplog):
    spool = open_spool(tmp_path)
    for first in (0, 3):
        spool.append(LANE, summaries(3, first=first))
        spool.tend(seal_all=True)
    spool.batches()[0].path.write_bytes(b"PAR1")
    assert indices(spool) == [3, 4, 5]
    assert spool.counters.counts() == {"corrupt": 3}
    assert "is corrupt" in caplog.text


def test_past_its_cap_the_spool_evicts_the_oldest_and_counts_every_window(tmp_path):
    spool = open_spool(tmp_path, max_bytes=60_000)
    for first in range(0, 300, 10):
        spool.append(LANE, summaries(10, first=first, resolution="full"))
        spool.batches()[0].maybe_sent |= first == 0
        assert sum(path.stat().st_size for path in tmp_path.glob("0*")) <= 60_000
    spool.close()
    spool = open_spool(tmp_path)
    counts, kept = spool.counters.counts(), indices(spool)
    assert kept == list(range(300 - len(kept), 300))
    assert counts["unconfirmed"] + counts["evicted"] + len(kept) == 300


def test_a_full_disk_refuses_new_rows_and_the_old_ones_can_still_be_sent(tmp_path, monkeypatch):
    spool = open_spool(tmp_path)
    spool.append(LANE, summaries(2))
    write = os.write

    def write_a_little(descriptor, data):
        write(descriptor, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "write", write_a_little)
        full.setattr(os, "fdopen", lambda descriptor, _: write_a_little(descriptor, b"PAR1"))
        assert spool.append(LANE, summaries(2, first=2)) == 0
        spool.tend(seal_all=True)
        assert indices(spool) == [0, 1]
    assert spool.append(LANE, summaries(2, first=4)) == 2
    spool.close()
    assert indices(open_spool(tmp_path)) == [0, 1, 4, 5]


def test_counts_made_on_a_full_disk_survive_a_restart(tmp_path, monkeypatch):
    spool, open_file = open_spool(tmp_path), os.open
    sizes = {path: path.stat().st_size for path in tmp_path.glob("tally*")}

    def no_new_blocks(path, flags, *mode):
        if not Path(path).exists() or flags & os.O_TRUNC:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, flags, *mode)

    monkeypatch.setattr(os, "open", no_new_blocks)
    for total in (5, 10, 15):
        spool.counters.add({"dropped_disk_full": 5 - spool.append(LANE, summaries(5))})
        spool.sync()
        spool = open_spool(tmp_path)
        assert spool.counters.counts() == {"dropped_disk_full": total}
    assert {path: path.stat().st_size for path in sizes} == sizes


@pytest.mark.parametrize("torn", ["tally.json", "tally-2.json"])
def test_a_torn_write_of_the_counts_loses_only_the_last(tmp_path, torn):
    counters = open_spool(tmp_path).counters
    for _ in range(4):
        counters.add({"evicted": 1})
        counters.save()
    (tmp_path / torn).write_bytes(bytes(4096))
    assert open_spool(tmp_path).counters.counts() == {"evicted": 3 if torn == "tally.json" else 4}


def test_a_newer_spool_is_refused_by_name_and_left_alone(crashed):
    newer = add_digest(b'{"format":2,"digest":"' + b"0" * 32 + b'"}')
    (crashed.parent / "tally.json").write_bytes(newer)
    with pytest.raises(MixresError, match="format 2"):
        open_spool(crashed.parent)
    assert crashed.exists()
