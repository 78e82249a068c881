"""Which batches a table holds already.

Every stored row names its batch, so this knowledge is committed with the data and cannot disagree with it. In memory
it is ranges of numbers, which grow with gaps and restarts but not with batches, and a fixed number of recent digests.
"""

import bisect
from collections import OrderedDict, defaultdict

import pyarrow.compute as pc

from mixres_ingest.store.table import Table

RECENT_BATCHES = 100_000
_KEY = ["device", "epoch", "number", "digest"]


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
