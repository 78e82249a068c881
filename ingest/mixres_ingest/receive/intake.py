"""The intake turns batches into receipts: it validates them, drops repeats, commits them, and only then answers.

Every stored row names the batch that brought it. So the record of which batches have arrived is committed together with
the data, and cannot disagree with it. Nothing here touches a socket.
"""

import bisect
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.receive.validation import check_rows, open_batch, read_rows
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.quarantine import Quarantine
from mixres_ingest.store.store import Sender, Store, stored_rows
from mixres_ingest.store.table import Table
from mixres_shared.errors import MixresError
from mixres_shared.wire.batch import BatchHeader, TableName
from mixres_shared.wire.control import Receipt
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, check_digest

RECENT_BATCHES = 100_000
_KEY = ["device", "epoch", "number", "digest"]
_log = logging.getLogger(__name__)

_CANNOT_WRITE = "ingest cannot write its store"
_Status = Literal["stored", "retry", "rejected"]
Receipts = list[tuple[str, Receipt]]
"""Receipts, each with the device that it goes to."""


class RangeSet:
    """A set of integers that takes memory only for each run of consecutive ones."""

    __slots__ = ("edges",)

    def __init__(self) -> None:
        self.edges: list[int] = []
        """The first number of each run and the first number after it, in rising order."""

    def __contains__(self, number: int) -> bool:
        return bisect.bisect_right(self.edges, number) % 2 == 1

    def add(self, number: int) -> None:
        """Add a number, joining it to the runs on either side."""
        if number in self:
            return
        for edge in (number, number + 1):  # where an edge exists already, two runs meet and it goes
            at = bisect.bisect_left(self.edges, edge)
            if self.edges[at : at + 1] == [edge]:
                del self.edges[at]
            else:
                self.edges.insert(at, edge)


class BatchIndex:
    """An index of the batches that one table holds, by which repeats are recognised.

    It keeps ranges of batch numbers, which grow with gaps and restarts but not with batches, and a fixed number of
    recent digests.
    """

    def __init__(self, table: Table) -> None:
        self.ranges: defaultdict[tuple[str, str], RangeSet] = defaultdict(RangeSet)
        """The numbers of the stored batches, by device and epoch."""
        self._table = table
        self._version = 0
        self._recent: OrderedDict[str, None] = OrderedDict()
        table.log.refresh()
        self.catch_up()

    def catch_up(self) -> None:
        """Index the commits that the table's log has seen since the last call, whichever worker made them."""
        log = self._table.log
        if (version := log.version) != self._version:
            log.sync()  # they must be on the disk before a receipt relies on them
            for rows in self._table.scan(_KEY, after=self._version, version=version):
                batches = rows.filter(pc.is_valid(rows["epoch"])).group_by(_KEY, use_threads=False).aggregate([])
                for device, epoch, number, digest in zip(*(batches[name].to_pylist() for name in _KEY), strict=True):
                    self.ranges[device, epoch].add(number)
                    self._remember(device, digest)
            self._version = version

    def is_recent(self, device: str, digest: str) -> bool:
        """Return whether this batch is among the last ones that were seen in the table."""
        return f"{device}/{digest}" in self._recent

    def holds(self, device: str, epoch: str, number: int, digest: str) -> bool:
        """Return whether the table has this batch. Its digest must match too, since a cloned device reuses numbers."""
        if number not in self.ranges.get((device, epoch), ()):
            return False
        if self.is_recent(device, digest):
            return True
        if found := any(map(len, self._table.scan(["number"], {"digest": [digest], "device": [device]}))):
            self._table.log.sync()
            self._remember(device, digest)
        return found

    def _remember(self, device: str, digest: str) -> None:
        self._recent[f"{device}/{digest}"] = None
        if len(self._recent) > RECENT_BATCHES:
            self._recent.popitem(last=False)


@dataclass(frozen=True, slots=True)
class _PendingBatch:
    """A batch that has been read and awaits the next commit. Its values have not been checked yet."""

    device: str
    digest: str
    header: BatchHeader
    payload: bytes
    rows: pa.Table


class Intake:
    """Takes batches with `offer`, and stores them together with `commit`. Each batch is stored exactly once."""

    def __init__(self, store: Store) -> None:
        self.erasures = Erasures(store)
        self.waiting_bytes = 0
        """Roughly how much memory the batches that await a commit take."""
        self.problem: str | None = None
        """Why the last commit failed, or None if it did not."""
        self._store = store
        self._quarantine = Quarantine(store.storage)
        self._indexes = {name: BatchIndex(table) for name, table in store.device_tables.items()}
        self._waiting: dict[tuple[str, str], _PendingBatch] = {}

    def offer(self, device: str, payload: bytes) -> Receipt | None:
        """Take a batch from a device. Return None if it is new and readable, since `commit` will answer it.

        Any other batch gets its receipt at once: "stored" for a repeat, "retry" for one that is damaged or has a newer
        format, and "rejected" for one that is invalid.
        """
        digest, header = None, None
        try:
            digest = check_digest(payload)
            if (device, digest) in self._waiting:
                return None
            batch = open_batch(payload)
            header = batch.header
            if self._indexes[header.table].holds(device, header.epoch, header.number, digest):
                return _receipt("stored", digest, header)
            rows = read_rows(batch)
        except (Damaged, NewerFormat) as error:
            return _receipt("retry", digest, header, error)
        except Invalid as error:
            assert digest is not None
            return self._reject(device, payload, digest, header, error)
        self._waiting[device, digest] = _PendingBatch(device, digest, header, payload, rows)
        self.waiting_bytes += rows.get_total_buffer_size() + len(payload) + 100 * len(rows)
        return None

    def commit(self) -> Receipts:
        """Check and store the batches that are waiting, in one commit for each table, and return their receipts."""
        alike = defaultdict(list)
        for each in self._waiting.values():
            alike[each.header.table, each.header.stream, *each.rows.column_names].append(each)
        self._waiting, self.waiting_bytes = {}, 0
        receipts: Receipts = []
        for name in self._store.device_tables:
            groups = (group for group in alike.values() if group[0].header.table == name)
            if checked := [pair for group in groups for pair in self._check(group, receipts)]:
                batches = [each for group, _ in checked for each in group]
                receipts += self._store_batches(name, batches, pa.concat_tables(rows for _, rows in checked))
        return receipts

    def _check(self, group: list[_PendingBatch], receipts: Receipts) -> Iterator[tuple[list[_PendingBatch], pa.Table]]:
        """Yield the valid batches of a group with their rows as stored, and add a rejection to `receipts` for the rest.

        Many batches cost little more to check than one, so a group is checked whole, and halved only if it fails.
        """
        first = group[0]
        try:
            rows = check_rows(pa.concat_tables(each.rows for each in group), first.header.table, first.header.stream)
        except Invalid as error:
            if len(group) == 1:
                receipt = self._reject(first.device, first.payload, first.digest, first.header, error)
                receipts.append((first.device, receipt))
            else:
                yield from self._check(group[: len(group) // 2], receipts)
                yield from self._check(group[len(group) // 2 :], receipts)
            return
        senders = [
            Sender(each.device, len(each.rows), each.header.epoch, each.header.number, each.digest, len(each.payload))
            for each in group
        ]
        yield group, stored_rows(first.header.table, rows, first.header.stream, senders)

    def _store_batches(self, name: TableName, batches: list[_PendingBatch], rows: pa.Table) -> Receipts:
        """Append the rows of checked batches to a table, and return a receipt for each batch."""
        table, index = self._store.device_tables[name], self._indexes[name]

        def revise(rows: pa.Table) -> pa.Table:
            """Drop the batches that another worker has stored meanwhile, and the rows of anyone who has been erased."""
            index.catch_up()
            self.erasures.refresh()
            held = [f"{each.device}/{each.digest}" for each in batches if index.is_recent(each.device, each.digest)]
            if held:
                keys = pc.binary_join_element_wise(rows["device"], rows["digest"], "/")
                rows = rows.filter(pc.invert(pc.is_in(keys, pa.array(held))))
            return self.erasures.without(rows)

        try:
            table.append(rows, revise)
            index.catch_up()
        except (OSError, MixresError) as error:
            if self.problem is None:
                _log.warning("cannot write the store, so devices keep their batches: %s", error)
            self.problem = _CANNOT_WRITE
            return [(each.device, _receipt("retry", each.digest, each.header, _CANNOT_WRITE)) for each in batches]
        self.problem = None
        return [(each.device, self._outcome(each, index)) for each in batches]

    def _outcome(self, batch: _PendingBatch, index: BatchIndex) -> Receipt:
        """Return a batch's receipt after a commit. It counts as stored only if it was read back from the table."""
        if index.is_recent(batch.device, batch.digest):
            return _receipt("stored", batch.digest, batch.header)
        if holds_erased_data(self.erasures, batch.device, batch.payload):
            return _receipt("rejected", batch.digest, batch.header, "its device or its subject has been erased")
        return _receipt("retry", batch.digest, batch.header, _CANNOT_WRITE)

    def _reject(self, device: str, payload: bytes, digest: str, header: BatchHeader | None, why: Invalid) -> Receipt:
        """Quarantine an invalid batch and return its receipt. One that holds an erased person's data is not kept."""
        try:
            self.erasures.refresh()
            if not holds_erased_data(self.erasures, device, payload):
                self._quarantine.keep(device, digest, payload, str(why))
        except (OSError, MixresError):
            return _receipt("retry", digest, header, "ingest cannot write its quarantine")
        return _receipt("rejected", digest, header, why)


def holds_erased_data(erasures: Erasures, device: str, payload: bytes) -> bool:
    """Return whether a batch is from an erased device or has a row of an erased subject, as far as it can be read."""
    if erasures.has("device", device) or erasures.has("subject", device):
        return True
    with suppress(MixresError, pa.ArrowException, UnicodeDecodeError):
        found = read_rows(open_batch(payload))
        devices = pa.repeat(device, len(found))
        subjects = pc.coalesce(found["subject"], devices) if "subject" in found.column_names else devices
        times = found["time"] if "time" in found.column_names else pa.nulls(len(found), pa.timestamp("us", "UTC"))
        whose = pa.table({"device": devices, "subject": subjects, "time": times})
        return erasures.without(whose) is not whose
    return False


def _receipt(status: _Status, digest: str | None, header: BatchHeader | None, reason: object = None) -> Receipt:
    return Receipt(
        status=status,
        batch=digest,
        epoch=header.epoch if header else None,
        number=header.number if header else None,
        reason=str(reason)[:500].encode(errors="replace").decode() if reason else None,
    )
