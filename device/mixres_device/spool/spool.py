"""The spool. Rows enter a journal, leave in a batch, and are counted whichever way they go."""

import logging
import math
import re
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa

from mixres_device.spool.counters import Counters
from mixres_device.spool.journal import Journal, JournalHeader, last_starts, read_journal
from mixres_device.spool.progress import Progress
from mixres_shared.disk import PARTIAL_SUFFIX, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Summary
from mixres_shared.stream import Stream
from mixres_shared.wire.batch import (
    BATCH_TARGET_BYTES,
    BatchHeader,
    Prediction,
    TableName,
    encode_batch,
    prediction_rows,
    summary_rows,
)
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, check_digest

_log = logging.getLogger(__name__)

_MAX_JOURNAL_BYTES = 1_500_000
"""Sealing holds a journal in memory."""
_ROW_BYTES = 12
_BATCH_NAME = re.compile(r"([0-9]+)-([0-9a-f]{16})-(summaries|predictions|details)-([0-9]+)\.parquet")


@dataclass(frozen=True)
class Lane:
    """Rows that can share a batch."""

    table: TableName
    stream: Stream
    key: str
    """Windows that were spooled under this key are not spooled under it again."""
    is_detail: bool = False
    """Full-resolution copies of windows. They are sent last, and evicted first."""


@dataclass(eq=False)
class Batch:
    path: Path
    """Its Parquet file or, if the disk was too full for that, its journal."""
    number: int
    table: TableName
    rows: int
    size: int
    maybe_sent: bool
    is_detail: bool = False
    sealed: float = field(default_factory=time.time)

    @classmethod
    def found_at(cls, path: Path) -> Self | None:
        if not (name := _BATCH_NAME.fullmatch(path.name)):
            return None
        table: TableName = "predictions" if name[3] == "predictions" else "summaries"
        found = path.stat()
        return cls(path, int(name[1]), table, int(name[4]), found.st_size, True, name[3] == "details", found.st_mtime)


class Spool:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, *, max_bytes: int, batch_delay_seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.counters = Counters(folder)
        self._max_bytes = max_bytes
        self.batch_delay_seconds = batch_delay_seconds
        self.batch_target_bytes: float = BATCH_TARGET_BYTES
        self.backlog_bytes = self.detail_bytes = 0
        """Of the sealed batches: all but the details, and those."""
        self._lock = threading.RLock()
        self._progress = Progress(folder / "progress.sqlite")
        self._epoch = secrets.token_hex(8)
        self._journals: dict[Lane, Journal] = {}
        self._batches: dict[Batch, None] = {}
        self._next_number = self._recover()

    @property
    def size(self) -> int:
        with self._lock:
            return self.backlog_bytes + self.detail_bytes + sum(each.size for each in self._journals.values())

    @property
    def fullness(self) -> float:
        return self.size / self._max_bytes

    def waiting_rows(self) -> int:
        with self._lock:
            return sum(each.rows for each in self._batches) + sum(each.rows for each in self._journals.values())

    def batches(self) -> list[Batch]:
        """The sealed ones in the order to send them: oldest first, and details last."""
        with self._lock:
            return sorted(self._batches, key=lambda each: each.is_detail) if self.detail_bytes else list(self._batches)

    def last_start(self, lane: Lane, recording: int) -> int:
        """Where the recording's last spooled window starts; −1, before all of them, if there is none."""
        with self._lock:
            unsealed = self._journals[lane].last_starts.get(recording, -1) if lane in self._journals else -1
            return max(unsealed, self._progress.last_start(lane.key, recording))

    def take_edition(self, lane: Lane, recording: int, edition: int) -> None:
        """If a recording's labels are not those that it was spooled with, let it be spooled again."""
        with self._lock:
            if self._progress.last_start(f"{lane.key}/edition", recording) != edition:
                if self.last_start(lane, recording) >= 0:
                    self.tend(seal_all=True)
                    self._progress.set(lane.key, {recording: -1})
                self._progress.set(f"{lane.key}/edition", {recording: edition})

    def is_done(self, stream: str, key: int) -> bool:
        with self._lock:
            return self._progress.last_start(f"done/{stream}", key) >= 0

    def mark_done(self, stream: str, key: int) -> None:
        """Remember a source's key, but only once all that was appended would survive a power cut."""
        with self._lock:
            self.sync()
            self._progress.advance(f"done/{stream}", {key: 0})

    def append(self, lane: Lane, items: Sequence[Summary] | Sequence[Prediction]) -> int:
        """Returns how many were taken: all, or only the first few if the disk is full."""
        summaries = [each for each in items if isinstance(each, Summary)]
        rows = (
            summary_rows(summaries)
            if summaries
            else prediction_rows([each for each in items if isinstance(each, Prediction)])
        )
        costs = [_estimate_bytes(each) for each in summaries] or [_ROW_BYTES] * len(rows)
        most_rows = max(1, self._max_bytes // 8 * len(rows) // rows.get_total_buffer_size())
        done = 0
        with self._lock, suppress(OSError):
            while done < len(rows):
                journal = self._journals.get(lane) or self._open_journal(lane)
                end, cost = done + 1, costs[done]
                while (
                    end < min(len(rows), done + most_rows)
                    and journal.estimate + cost + costs[end] <= self.batch_target_bytes
                ):
                    end, cost = end + 1, cost + costs[end]
                journal.append(rows[done:end], cost)
                done = end
                is_batch_full = journal.estimate + costs[min(end, len(rows) - 1)] > self.batch_target_bytes
                if is_batch_full or journal.size > _MAX_JOURNAL_BYTES:
                    self._seal(lane)
                self._keep_within_cap()
        return done

    def tend(self, *, seal_all: bool = False, seal_details: bool = False) -> None:
        """Seal the journals that have waited for the batch delay."""
        with self._lock:
            for lane, journal in list(self._journals.items()):
                is_due = time.monotonic() - journal.opened >= self.batch_delay_seconds
                if is_due or seal_all or (seal_details and lane.is_detail):
                    self._seal(lane)

    def sync(self) -> None:
        """Make all that was appended survive a power cut."""
        with self._lock, suppress(OSError):
            for journal in self._journals.values():
                journal.sync()
        self.counters.save()

    def payload(self, batch: Batch) -> bytes | None:
        """The batch as it is sent. None if it was evicted meanwhile, or is corrupt and has been set aside."""
        with self._lock:
            if batch not in self._batches:
                return None
            try:
                if batch.path.suffix == ".journal":
                    content = read_journal(batch.path)
                    if content is None or len(content.rows) != batch.rows:
                        raise Damaged("some of its rows are damaged")
                    return encode_batch(content.header.batch, content.rows)
                payload = batch.path.read_bytes()
                check_digest(payload)
            except (OSError, Damaged, Invalid) as error:
                self._set_aside(batch.path, error)
                self.remove(batch, "corrupt")
                return None
            return payload

    def remove(self, batch: Batch, reason: str) -> None:
        """Delete a batch, and count its rows under that reason."""
        with self._lock:
            if batch in self._batches:
                del self._batches[batch]
                self._count(batch, -batch.size)
                self.counters.remove(batch.path, {_count_name(batch.table, batch.is_detail, reason): batch.rows})

    def close(self) -> None:
        self.tend(seal_all=True)
        self.counters.save()
        self._progress.close()

    def _open_journal(self, lane: Lane) -> Journal:
        batch = BatchHeader(table=lane.table, epoch=self._epoch, number=self._next_number, stream=lane.stream)
        path = self.folder / f"{batch.number:010}-{batch.epoch}.journal"
        journal = self._journals[lane] = Journal(
            path, JournalHeader(batch=batch, lane=lane.key, is_detail=lane.is_detail)
        )
        self._next_number += 1
        return journal

    def _seal(self, lane: Lane) -> None:
        journal = self._journals.pop(lane)
        with suppress(OSError):
            journal.sync()
        journal.close()
        self._seal_file(journal.path, maybe_sent=False)

    def _seal_file(self, path: Path, *, maybe_sent: bool) -> None:
        """Every step can be repeated after a crash, since a journal always gives the same batch."""
        try:
            content = read_journal(path)
        except NewerFormat as error:
            raise MixresError(f"Cannot open the spool's {path}: {error}.") from None
        except (OSError, Damaged, Invalid, pa.ArrowException) as error:
            self._set_aside(path, error)
            self.counters.remove(path, {"corrupt_journals": 1})
            return
        if content and content.lost:
            _log.warning("%d rows of %s were corrupt; the others are kept", content.lost, path)
            self.counters.add(
                {_count_name(content.header.batch.table, content.header.is_detail, "corrupt"): content.lost}
            )
        if not content or not len(content.rows):
            path.unlink()
            return
        header, rows, is_detail = content.header.batch, content.rows, content.header.is_detail
        sealed = path.with_name(f"{path.stem}-{'details' if is_detail else header.table}-{len(rows)}.parquet")
        try:
            write_atomically(sealed, encode_batch(header, rows), secret=True)
        except OSError:  # no room for a second copy, so it is sent from the journal
            sealed = path
        self._progress.advance(content.header.lane, last_starts(rows))
        if sealed != path:
            path.unlink()
        self._list(Batch(sealed, header.number, header.table, len(rows), sealed.stat().st_size, maybe_sent, is_detail))

    def _list(self, batch: Batch) -> None:
        self._batches[batch] = None
        self._count(batch, batch.size)

    def _count(self, batch: Batch, size: int) -> None:
        if batch.is_detail:
            self.detail_bytes += size
        else:
            self.backlog_bytes += size

    def _keep_within_cap(self) -> None:
        # A journal is not compressed, so sealing it makes room without losing anything.
        while sum(each.size for each in self._journals.values()) > self._max_bytes // 4:
            self._seal(max(self._journals, key=lambda lane: self._journals[lane].size))
        while self.fullness > 1 and self._batches:
            oldest = next(each for each in self._batches if each.is_detail or not self.detail_bytes)
            self.remove(oldest, "unconfirmed" if oldest.maybe_sent else "evicted")

    def _set_aside(self, path: Path, error: Exception) -> None:
        """Only the last corrupt file is kept, which is enough to see what the disk is doing."""
        _log.warning("%s is corrupt (%s); it is counted, and kept as last-corrupt", path, error)
        with suppress(OSError):
            path.replace(self.folder / "last-corrupt")

    def _recover(self) -> int:
        """Take over what earlier runs left. Returns the next batch's number."""
        for path in self.folder.iterdir():
            if path.suffix == PARTIAL_SUFFIX or path.name in self.counters.left_behind:
                path.unlink()
        for path in sorted(self.folder.glob("*.journal")):
            self._seal_file(path, maybe_sent=True)
        known = {batch.path for batch in self._batches}
        for path in self.folder.glob("*.parquet"):
            if path not in known and (batch := Batch.found_at(path)):
                self._list(batch)
        self._batches = dict.fromkeys(sorted(self._batches, key=lambda batch: batch.number))
        return max((batch.number for batch in self._batches), default=-1) + 1


def _count_name(table: TableName, is_detail: bool, reason: str) -> str:
    if is_detail:
        return f"{reason}_details"
    return reason if table == "summaries" else f"{reason}_predictions"


def _estimate_bytes(summary: Summary) -> float:
    """Codes seldom take more than the bits that their range needs. The floor bounds a batch's values."""
    codes = summary.quantised.codes
    bits = max(0.5, math.log2(int(codes.max(initial=0)) + 1))
    return _ROW_BYTES + 3 * len(summary.quantised.steps) + codes.size * bits / 8
