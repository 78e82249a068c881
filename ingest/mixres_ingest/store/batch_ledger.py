"""The ledger of the batches that have arrived, by which a repeat is recognised.

Every stored row names the batch that brought it, so that knowledge is committed with the data and cannot disagree with
it. `record_batches` later copies it to the table `batches`, which is small, and outlives the rows.

A batch is known by its epoch, its number and its digest, whoever hands it in. So it is stored once, even if it comes
from a card and then over MQTT, or from a spool that was copied to another device.
"""

import bisect
from collections import OrderedDict, defaultdict

import pyarrow as pa

from mixres_ingest.store.sql import Sql
from mixres_ingest.store.store import Store, conform
from mixres_ingest.store.table import Table, patiently

RECENT_BATCHES = 100_000
_KEY = ["epoch", "number", "digest"]


class RangeSet:
    """A set of integers that takes memory only for each run of consecutive ones."""

    __slots__ = ("edges",)

    def __init__(self) -> None:
        self.edges: list[int] = []
        """The first number of each run and the first number after it, in rising order."""

    def __contains__(self, number: int) -> bool:
        return bisect.bisect_right(self.edges, number) % 2 == 1

    def add(self, first: int, last: int) -> None:
        """Add the numbers from `first` to `last`, joining them to any runs that they touch."""
        low, high = bisect.bisect_left(self.edges, first), bisect.bisect_right(self.edges, last + 1)
        self.edges[low:high] = [first] * (low % 2 == 0) + [last + 1] * (high % 2 == 0)


class BatchLedger:
    """The batches that one table holds or has held.

    In memory it keeps ranges of batch numbers, which grow with gaps and restarts but not with batches, and a fixed
    number of recent digests. Starting reads the table `batches`, and only the rows that are newer than that.
    """

    def __init__(self, store: Store, table: Table) -> None:
        self.ranges: defaultdict[str, RangeSet] = defaultdict(RangeSet)
        """The numbers of the stored batches, by epoch."""
        self._store, self._table = store, table
        self._recent: OrderedDict[str, None] = OrderedDict()
        self._version = patiently(self._read_ranges)
        table.log.refresh()
        self.catch_up()

    def catch_up(self) -> None:
        """Take in the commits that the table's log has seen since the last call, whichever worker made them."""
        log = self._table.log
        if (version := log.version) > self._version:
            log.sync()  # they must be on the disk before a receipt relies on them
            rows = _batches(self._table, self._version, version)
            for epoch, number, digest in zip(*(rows[name].to_pylist() for name in _KEY), strict=True):
                self.ranges[epoch].add(number, number)
                self._remember(digest)
            self._version = version

    def is_recent(self, digest: str) -> bool:
        """Return whether this batch is among the last ones that were seen in the table."""
        return digest in self._recent

    def holds(self, epoch: str, number: int, digest: str) -> bool:
        """Return whether this batch was stored. Its digest must match too, since a cloned device reuses numbers."""
        if number not in self.ranges.get(epoch, ()):
            return False
        if not self.is_recent(digest):
            where, recorded = {"epoch": [epoch], "digest": [digest]}, _recorded_until(self._store, self._table)
            # The rows come first, since they are deleted only after they have been recorded.
            in_rows = len(self._table.read(["number"], where, after=recorded))
            if in_rows or len(self._store.batches.read([_version_of(self._table)], where).drop_null()):
                self._table.log.sync()
                self._remember(digest)
        return self.is_recent(digest)

    def _read_ranges(self) -> int:
        """Read the recorded batches' numbers, and return the table's version up to which they go."""
        recorded = _recorded_until(self._store, self._table)
        scan = self._store.batches.scan(["epoch", "number", _version_of(self._table)])
        if pieces := [rows.drop_null().select(["epoch", "number"]) for rows in scan]:
            runs = Sql().read(
                """
                SELECT epoch, min(number), max(number)
                FROM (SELECT *, number - dense_rank() OVER (PARTITION BY epoch ORDER BY number) AS run FROM batches)
                GROUP BY epoch, run
                """,
                batches=pa.concat_tables(pieces),
            )
            for epoch, first, last in zip(*runs.to_pydict().values(), strict=True):
                self.ranges[epoch].add(first, last)
        return recorded

    def _remember(self, digest: str) -> None:
        self._recent[digest] = None
        if len(self._recent) > RECENT_BATCHES:
            self._recent.popitem(last=False)


def record_batches(store: Store) -> None:
    """Copy the batches that rows name to the table `batches`. Call this before any rows are deleted."""
    for table in store.device_tables:
        after, version = _recorded_until(store, table), table.log.refresh()
        table.log.sync()  # a batch must not be recorded, and then lost in a power cut
        if len(rows := _batches(table, after, version)):
            rows = rows.append_column(_version_of(table), pa.repeat(version, len(rows)))
            store.batches.append(conform(rows, store.batches.schema))


def _version_of(table: Table) -> str:
    """Return the column of `batches` that says by which version of this table a batch was in it, if it was."""
    return f"{table.name}_version"


def _recorded_until(store: Store, table: Table) -> int:
    """Return the table's version up to which its batches are recorded, or -1 if none is. The log's bounds tell."""
    store.batches.log.refresh()
    highs = (each.bounds[_version_of(table)].high for each in store.batches.log.files())
    return max((each for each in highs if each is not None), default=-1)


def _batches(table: Table, after: int, version: int) -> pa.Table:
    """Return the batches of the rows that were added after one version and up to another."""

    def read() -> list[pa.Table]:
        files = [each for each in table.log.files() if each.last > after and each.bounds["epoch"].low is not None]
        return list(map(_distinct, table.scan(_KEY, after=after, version=version, files=files)))

    return _distinct(pa.concat_tables([table.schema.empty_table().select(_KEY), *patiently(read)])).drop_null()


def _distinct(rows: pa.Table) -> pa.Table:
    return rows.group_by(_KEY, use_threads=False).aggregate([])
