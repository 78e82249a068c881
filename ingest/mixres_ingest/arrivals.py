"""Which batches the store holds already.

Every stored row names its batch, so this knowledge is committed with the data and cannot disagree with it.
In memory it is kept as ranges of numbers, which grow with gaps and restarts but not with batches.
"""

import bisect
from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store import Store
from mixres_shared.wire.batch import BatchHeader

_RECENT = 20_000


class Ranges:
    """A set of integers, held as the edges of its runs."""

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
    def __init__(self, store: Store) -> None:
        self._store = store
        self._numbers: defaultdict[tuple[str, str], Ranges] = defaultdict(Ranges)
        self._recent: dict[tuple[str, str], None] = {}
        key = ["device", "epoch", "number"]
        for table in store.from_devices.values():
            for rows in table.scan(key, pc.field("epoch").is_valid()):
                for batch in pa.table(rows).group_by(key).aggregate([]).to_pylist():
                    self._numbers[batch["device"], batch["epoch"]].add(batch["number"])

    def holds(self, device: str, header: BatchHeader, digest: str) -> bool:
        """A number alone proves nothing, as a cloned device reuses them: the content must match too."""
        if header.number not in self._numbers.get((device, header.epoch), ()):
            return False
        if (device, digest) in self._recent:
            return True
        same = (pc.field("device") == device) & (pc.field("digest") == digest)
        return any(map(len, self._store.from_devices[header.table].scan(["number"], same)))

    def expect(self, device: str, header: BatchHeader) -> None:
        """Call before a commit. One that reports a failure may still have gone through."""
        self._numbers[device, header.epoch].add(header.number)

    def confirm(self, device: str, digest: str) -> None:
        self._recent[device, digest] = None
        if len(self._recent) > _RECENT:
            del self._recent[next(iter(self._recent))]
