"""From batches to receipts: validate, drop repeats, commit, and only then answer. No socket is involved.

Every stored row names its batch, so this knowledge is committed with the data and cannot disagree with it. In memory
it is ranges of numbers, which grow with gaps and restarts but not with batches, and a fixed number of recent digests.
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

from mixres_ingest.receive.decode import open_batch, read_rows
from mixres_ingest.receive.validation import check_rows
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
Answers = list[tuple[str, Receipt]]


class Ranges:
    """A set of integers, held as the edges of its runs."""

    __slots__ = ("edges",)

    def __init__(self) -> None:
        self.edges: list[int] = []

    def __contains__(self, number: int) -> bool:
        return bisect.bisect_right(self.edges, number) % 2 == 1

    def add(self, number: int) -> None:
        if number in self:
            return
        for edge in (number, number + 1):  # an edge that is there already is where two runs now meet
            at = bisect.bisect_left(self.edges, edge)
            if self.edges[at : at + 1] == [edge]:
                del self.edges[at]
            else:
                self.edges.insert(at, edge)


class Arrivals:
    def __init__(self, table: Table) -> None:
        self.ranges: defaultdict[tuple[str, str], Ranges] = defaultdict(Ranges)
        self._table = table
        self._version = 0
        self._recent: OrderedDict[str, None] = OrderedDict()
        table.log.refresh()
        self.catch_up()

    def catch_up(self) -> None:
        """Take in the commits that the table has seen since, whoever made them."""
        log = self._table.log
        if (version := log.version) != self._version:
            log.sync()  # a receipt may rest on them
            for rows in self._table.scan(_KEY, after=self._version, version=version):
                batches = rows.filter(pc.is_valid(rows["epoch"])).group_by(_KEY, use_threads=False).aggregate([])
                for device, epoch, number, digest in zip(*(batches[name].to_pylist() for name in _KEY), strict=True):
                    self.ranges[device, epoch].add(number)
                    self._remember(device, digest)
            self._version = version

    def has_lately(self, device: str, digest: str) -> bool:
        return f"{device}/{digest}" in self._recent

    def holds(self, device: str, epoch: str, number: int, digest: str) -> bool:
        """A number alone proves nothing, as a cloned device reuses them: the content must match too."""
        if number not in self.ranges.get((device, epoch), ()):
            return False
        if self.has_lately(device, digest):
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
class _Waiting:
    device: str
    digest: str
    header: BatchHeader
    payload: bytes
    rows: pa.Table


class Intake:
    def __init__(self, store: Store) -> None:
        self.erasures = Erasures(store)
        self.waiting_bytes = 0
        self.problem: str | None = None
        """Why the last commit failed, if it did."""
        self._store = store
        self._quarantine = Quarantine(store.storage)
        self._arrivals = {name: Arrivals(table) for name, table in store.from_devices.items()}
        self._waiting: dict[tuple[str, str], _Waiting] = {}

    def offer(self, device: str, payload: bytes) -> Receipt | None:
        """The receipt, or None for a new batch that can be read: `commit` answers those."""
        digest, header = None, None
        try:
            digest = check_digest(payload)
            if (device, digest) in self._waiting:
                return None
            batch = open_batch(payload)
            header = batch.header
            if self._arrivals[header.table].holds(device, header.epoch, header.number, digest):
                return _receipt("stored", digest, header)
            rows = read_rows(batch)
        except (Damaged, NewerFormat) as error:
            return _receipt("retry", digest, header, error)
        except Invalid as error:
            assert digest is not None
            return self._reject(device, payload, digest, header, error)
        self._waiting[device, digest] = _Waiting(device, digest, header, payload, rows)
        self.waiting_bytes += rows.get_total_buffer_size() + len(payload) + 100 * len(rows)
        return None

    def commit(self) -> Answers:
        """Store all that waits, in one commit a table. Returns each device's receipts."""
        alike = defaultdict(list)
        for each in self._waiting.values():
            alike[each.header.table, each.header.stream, *each.rows.column_names].append(each)
        self._waiting, self.waiting_bytes = {}, 0
        answers: Answers = []
        for name in self._store.from_devices:
            groups = (group for group in alike.values() if group[0].header.table == name)
            if checked := [pair for group in groups for pair in self._check(group, answers)]:
                batches = [each for group, _ in checked for each in group]
                answers += self._store_batches(name, batches, pa.concat_tables(rows for _, rows in checked))
        return answers

    def _check(self, group: list[_Waiting], answers: Answers) -> Iterator[tuple[list[_Waiting], pa.Table]]:
        """Many batches cost little more to check than one. A group that fails is halved until the fault is found."""
        first = group[0]
        try:
            rows = check_rows(pa.concat_tables(each.rows for each in group), first.header.table, first.header.stream)
        except Invalid as error:
            if len(group) == 1:
                answers.append(
                    (first.device, self._reject(first.device, first.payload, first.digest, first.header, error))
                )
            else:
                yield from self._check(group[: len(group) // 2], answers)
                yield from self._check(group[len(group) // 2 :], answers)
            return
        senders = [
            Sender(each.device, len(each.rows), each.header.epoch, each.header.number, each.digest, len(each.payload))
            for each in group
        ]
        yield group, stored_rows(first.header.table, rows, first.header.stream, senders)

    def _store_batches(self, name: TableName, batches: list[_Waiting], rows: pa.Table) -> Answers:
        table, arrivals = self._store.from_devices[name], self._arrivals[name]

        def revise(rows: pa.Table) -> pa.Table:
            """Another worker may have stored some of them meanwhile, or their subject may have been erased."""
            arrivals.catch_up()
            self.erasures.refresh()
            if held := [
                f"{each.device}/{each.digest}" for each in batches if arrivals.has_lately(each.device, each.digest)
            ]:
                keys = pc.binary_join_element_wise(rows["device"], rows["digest"], "/")
                rows = rows.filter(pc.invert(pc.is_in(keys, pa.array(held))))
            return self.erasures.without(rows)

        try:
            table.append(rows, revise)
            arrivals.catch_up()
        except (OSError, MixresError) as error:
            if self.problem is None:
                _log.warning("cannot write the store, so devices keep their batches: %s", error)
            self.problem = _CANNOT_WRITE
            return [(each.device, _receipt("retry", each.digest, each.header, _CANNOT_WRITE)) for each in batches]
        self.problem = None
        return [(each.device, self._outcome(each, arrivals)) for each in batches]

    def _outcome(self, batch: _Waiting, arrivals: Arrivals) -> Receipt:
        """Only what was read back from the table is called stored."""
        if arrivals.has_lately(batch.device, batch.digest):
            return _receipt("stored", batch.digest, batch.header)
        if is_of_erased(self.erasures, batch.device, batch.payload):
            return _receipt("rejected", batch.digest, batch.header, "its device or its subject has been erased")
        return _receipt("retry", batch.digest, batch.header, _CANNOT_WRITE)

    def _reject(self, device: str, payload: bytes, digest: str, header: BatchHeader | None, why: Invalid) -> Receipt:
        try:
            self.erasures.refresh()
            if not is_of_erased(self.erasures, device, payload):
                self._quarantine.keep(device, digest, payload, str(why))
        except (OSError, MixresError):
            return _receipt("retry", digest, header, "ingest cannot write its quarantine")
        return _receipt("rejected", digest, header, why)


def is_of_erased(erasures: Erasures, device: str, payload: bytes) -> bool:
    """Whether a rejected batch holds a row of someone who is erased, as far as it can be read."""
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


def _receipt(
    status: Literal["stored", "retry", "rejected"],
    digest: str | None,
    header: BatchHeader | None,
    reason: object = None,
) -> Receipt:
    return Receipt(
        status=status,
        batch=digest,
        epoch=header.epoch if header else None,
        number=header.number if header else None,
        reason=str(reason)[:500].encode(errors="replace").decode() if reason else None,
    )
