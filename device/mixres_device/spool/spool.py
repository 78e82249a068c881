"""The spool itself. Rows enter a journal, leave in a batch, and are counted whichever way they go."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

import pyarrow as pa

from mixres_device.spool.counters import Counters
from mixres_device.spool.journal import Journal, last_starts
from mixres_device.spool.progress import Progress
from mixres_shared.annotation import Annotation
from mixres_shared.disk import PARTIAL_SUFFIX, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Summary
from mixres_shared.stream import Stream
from mixres_shared.wire.batch import (
    BatchHeader,
    Prediction,
    TableName,
    annotation_rows,
    prediction_rows,
    summary_rows,
)
from mixres_shared.wire.journal import JournalHeader, read_journal
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, check_digest
from mixres_shared.wire.spool_folder import BATCH_NAME
from mixres_shared.wire.transport import BATCH_TARGET_BYTES

_log = logging.getLogger(__name__)

_MAX_JOURNAL_BYTES = 1_500_000
"""A journal is sealed at this size, because sealing holds all of it in memory."""
_ROW_BYTES = 12


@dataclass(frozen=True)
class Lane:
    """Names the rows that can share a batch. The spool keeps one open journal for each lane."""

    table: TableName
    stream: Stream
    key: str
    """The name under which progress is kept, so that a window is spooled in this lane only once."""
    is_detail: bool = False
    """Whether the rows are full-resolution copies of windows, which are sent last and evicted first."""
    edition: int = 0
    """The edition that the lane's batches state in their headers."""


@dataclass(eq=False)
class Batch:
    """A sealed batch that awaits its receipt. `size` is in bytes, and `sealed` in seconds since 1970."""

    path: Path
    """The batch's Parquet file or, if the disk was too full for that, its journal."""
    number: int
    table: TableName
    rows: int
    size: int
    maybe_sent: bool
    """Whether any of it may have reached ingest. If so, evicting it counts as unconfirmed rather than evicted."""
    is_detail: bool = False
    sealed: float = field(default_factory=time.time)

    @classmethod
    def found_at(cls, path: Path) -> Self | None:
        """Describe a batch that an earlier run left, by its file's name. Returns None for any other file."""
        if not (name := BATCH_NAME.fullmatch(path.name)):
            return None
        is_detail, found = name["kind"] == "details", path.stat()
        table = cast(TableName, "summaries" if is_detail else name["kind"])
        return cls(path, int(name["number"]), table, int(name["rows"]), found.st_size, True, is_detail, found.st_mtime)


class Spool:
    """A folder of journals and batches, which takes over what earlier runs left. Safe to use from several threads."""

    def __init__(self, folder: Path, *, max_bytes: int, batch_delay_seconds: float, device: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._device = device
        self.counters = Counters(folder)
        self._max_bytes = max_bytes
        self.batch_delay_seconds = batch_delay_seconds
        self.batch_target_bytes: float = BATCH_TARGET_BYTES
        self.backlog_bytes = self.detail_bytes = 0
        """`detail_bytes` is the size of the sealed batches of details, and `backlog_bytes` that of all the others."""
        self._lock = threading.RLock()
        self._progress = Progress(folder / "progress.sqlite")
        self._epoch = secrets.token_hex(8)
        self._journals: dict[Lane, Journal] = {}
        self._batches: dict[Batch, None] = {}
        self._next_number = self._recover()

    @property
    def size(self) -> int:
        """The bytes in all journals and batches."""
        with self._lock:
            return self.backlog_bytes + self.detail_bytes + sum(each.size for each in self._journals.values())

    @property
    def fullness(self) -> float:
        """The spool's size as a share of its cap."""
        return self.size / self._max_bytes

    def waiting_rows(self) -> int:
        """Return how many rows await a receipt, sealed or not."""
        with self._lock:
            return sum(each.rows for each in self._batches) + sum(each.rows for each in self._journals.values())

    def batches(self) -> list[Batch]:
        """Return the sealed batches in the order to send them: oldest first, and details last."""
        with self._lock:
            return sorted(self._batches, key=lambda each: each.is_detail) if self.detail_bytes else list(self._batches)

    def last_start(self, lane: Lane, recording: int) -> int:
        """Return the sample at which a recording's last spooled window starts, or −1 if there is none."""
        with self._lock:
            journals = [journal for each, journal in self._journals.items() if each.key == lane.key]
            unsealed = [journal.last_starts.get(recording, -1) for journal in journals]
            return max([*unsealed, self._progress.last_start(lane.key, recording)])

    def take_edition(self, lane: Lane, recording: int, edition: int) -> None:
        """Note the edition of a recording's labels. If it was spooled with another, let it be spooled again."""
        with self._lock:
            if self._progress.last_start(f"{lane.key}/edition", recording) != edition:
                if self.last_start(lane, recording) >= 0:
                    self.tend(seal_all=True)
                    self._progress.set(lane.key, {recording: -1})
                self._progress.set(f"{lane.key}/edition", {recording: edition})

    def is_done(self, stream: str, key: int) -> bool:
        """Return whether `mark_done` was called with this key, in this run or an earlier one."""
        with self._lock:
            return self._progress.last_start(f"done/{stream}", key) >= 0

    def mark_done(self, stream: str, key: int) -> None:
        """Remember a source's key, but only once all that was appended would survive a power cut."""
        with self._lock:
            self.sync()
            self._progress.advance(f"done/{stream}", {key: 0})

    def append(self, lane: Lane, items: Sequence[Summary] | Sequence[Annotation] | Sequence[Prediction]) -> int:
        """Journal some rows, evicting old batches past the cap.

        Returns how many were taken, which is fewer on a full disk.
        """
        summaries = [each for each in items if isinstance(each, Summary)]
        predictions = [each for each in items if isinstance(each, Prediction)]
        annotations = [each for each in items if isinstance(each, Annotation)]
        rows = summary_rows(summaries) if summaries else annotation_rows(annotations)
        rows = prediction_rows(predictions) if predictions else rows
        costs = [_estimate_bytes(each) for each in summaries] or [_ROW_BYTES] * len(rows)
        most_rows = max(1, self._max_bytes // 8 * len(rows) // rows.get_total_buffer_size())
        done = 0
        with self._lock, suppress(OSError):
            while done < len(rows):
                journal = self._journals.get(lane) or self._open_journal(lane)
                end, cost, limit = done + 1, costs[done], min(len(rows), done + most_rows)
                while end < limit and journal.estimate + cost + costs[end] <= self.batch_target_bytes:
                    end, cost = end + 1, cost + costs[end]
                journal.append(rows[done:end], cost)
                done = end
                is_batch_full = journal.estimate + costs[min(end, len(rows) - 1)] > self.batch_target_bytes
                if is_batch_full or journal.size > _MAX_JOURNAL_BYTES:
                    self._seal(lane)
                self._keep_within_cap()
        return done

    def tend(self, *, seal_all: bool = False, seal_details: bool = False) -> None:
        """Seal the journals that have waited for the batch delay, and any others that the flags name."""
        with self._lock:
            for lane, journal in list(self._journals.items()):
                is_due = time.monotonic() - journal.opened >= self.batch_delay_seconds
                if is_due or seal_all or (seal_details and lane.is_detail):
                    self._seal(lane)

    def sync(self) -> None:
        """Make all that was appended or counted survive a power cut."""
        with self._lock, suppress(OSError):
            for journal in self._journals.values():
                journal.sync()
        self.counters.save()

    def payload(self, batch: Batch) -> bytes | None:
        """Return a batch's bytes.

        Returns None if it was evicted meanwhile, or is corrupt and has now been set aside.
        """
        with self._lock:
            if batch not in self._batches:
                return None
            try:
                if batch.path.suffix == ".journal":
                    content = read_journal(batch.path)
                    if content is None or len(content.rows) != batch.rows:
                        raise Damaged("some of its rows are damaged")
                    return content.payload()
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
                self._add_bytes(batch, -batch.size)
                self.counters.remove(batch.path, {_count_name(batch.table, batch.is_detail, reason): batch.rows})

    def close(self) -> None:
        """Seal every journal, and save the counts."""
        self.tend(seal_all=True)
        self.counters.save()
        self._progress.close()

    def _open_journal(self, lane: Lane) -> Journal:
        batch = BatchHeader(
            table=lane.table,
            epoch=self._epoch,
            number=self._next_number,
            stream=lane.stream,
            device=self._device,
            edition=lane.edition,
        )
        path = self.folder / f"{batch.number:010}-{batch.epoch}.journal"
        self._journals[lane] = Journal(path, JournalHeader(batch=batch, lane=lane.key, is_detail=lane.is_detail))
        self._next_number += 1
        return self._journals[lane]

    def _seal(self, lane: Lane) -> None:
        journal = self._journals.pop(lane)
        with suppress(OSError):
            journal.sync()
        journal.close()
        self._seal_file(journal.path, maybe_sent=False)

    def _seal_file(self, path: Path, *, maybe_sent: bool) -> None:
        """Turn a journal into a batch. A crash at any step is safe, since a journal always gives the same batch."""
        try:
            content = read_journal(path)
        except NewerFormat as error:
            raise MixresError(f"Cannot open the spool's {path}: {error}.") from None
        except (OSError, Damaged, Invalid, pa.ArrowException) as error:
            self._set_aside(path, error)
            self.counters.remove(path, {"corrupt_journals": 1})
            return
        if content is None:
            path.unlink()
            return
        header, rows, is_detail = content.header.batch, content.rows, content.header.is_detail
        if content.lost:
            _log.warning("%d rows of %s were corrupt; the others are kept", content.lost, path)
            self.counters.add({_count_name(header.table, is_detail, "corrupt"): content.lost})
        if not len(rows):
            path.unlink()
            return
        sealed = path.with_name(f"{path.stem}-{'details' if is_detail else header.table}-{len(rows)}.parquet")
        try:
            write_atomically(sealed, content.payload(), secret=True)
        except OSError:  # no room for a second copy, so it is sent from the journal
            sealed = path
        self._progress.advance(content.header.lane, last_starts(rows))
        if sealed != path:
            path.unlink()
        self._list(Batch(sealed, header.number, header.table, len(rows), sealed.stat().st_size, maybe_sent, is_detail))

    def _list(self, batch: Batch) -> None:
        self._batches[batch] = None
        self._add_bytes(batch, batch.size)

    def _add_bytes(self, batch: Batch, size: int) -> None:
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
        """Keep a corrupt file in place of the last one, which is enough to see what the disk is doing."""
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
    """Estimate what a summary adds to a batch.

    Codes seldom take more than the bits that their range needs. Each counts as half a bit or more, so that a
    batch of constant windows cannot grow without limit.
    """
    codes = summary.quantised.codes
    bits = max(0.5, math.log2(int(codes.max(initial=0)) + 1))
    return _ROW_BYTES + 3 * len(summary.quantised.steps) + codes.size * bits / 8
