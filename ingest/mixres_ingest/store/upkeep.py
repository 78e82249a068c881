"""The upkeep that keeps a growing store quick: merging and sorting files, indexing them, and deleting old ones.

Rows arrive in small files, in which all devices are mixed. Those are merged, and once there are enough rows they are
sorted by stream, device and time. A sorted file holds a few devices' hours, and is then left alone.
"""

import time
from collections.abc import Sequence
from itertools import accumulate

from mixres_ingest.store.batch_ledger import record_batches
from mixres_ingest.store.index import stray_index_files
from mixres_ingest.store.log import KEEP_SECONDS, DataFile
from mixres_ingest.store.snapshot import refresh_index
from mixres_ingest.store.store import Store
from mixres_ingest.store.table import FILE_BYTES, is_sorted, memory_of

MERGE_FILES = 32
SORT_BYTES = 8 * FILE_BYTES
"""Rows are sorted once they take this much memory."""
INDEX_SECONDS = 10.0
_CHECKPOINT_VERSIONS = 30
_INDEX_SHARE = 0.2
"""Indexing takes at most this share of the time."""


class Upkeep:
    """Maintains a store while others read and write it. Call `run` every few seconds."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._checkpointed = dict.fromkeys(store.tables, 0)
        self._stray_since: dict[str, float] = {}
        self._next_sweep = self._next_index = 0.0

    def run(self) -> int:
        """Checkpoint, delete, merge and index, as far as each is due. Return how many times files were merged."""
        merges = 0
        for table in self._store.tables:
            if table.log.refresh() >= self._checkpointed[table] + _CHECKPOINT_VERSIONS:
                self._checkpointed[table] = table.log.checkpoint()
            if table.order and (files := files_to_sort(table.log.files())):
                merges += table.rewrite(files, sort=True)
            elif table.order and (files := files_to_merge(table.log.files())):
                merges += table.rewrite(files)
        if time.monotonic() >= self._next_sweep:
            self._sweep()
            self._next_sweep = time.monotonic() + KEEP_SECONDS / 10
        if (began := time.monotonic()) >= self._next_index:
            record_batches(self._store)
            refresh_index(self._store)
            self._next_index = began + max(INDEX_SECONDS, (time.monotonic() - began) / _INDEX_SHARE)
        return merges

    def finish(self) -> None:
        """Do all that is due now, as a command does after it has written much."""
        self._next_index = float("inf")
        while self.run():
            pass
        record_batches(self._store)
        refresh_index(self._store)

    def _sweep(self) -> None:
        """Delete files that have been stray for `KEEP_SECONDS`: replaced ones, and those that a dead writer left."""
        now, strays = time.monotonic(), {table: table.stray_files() for table in self._store.tables}
        unused = stray_index_files(self._store.storage)
        names = (*unused, *(name for own in strays.values() for name in own))
        self._stray_since = {name: self._stray_since.get(name, now) for name in names}
        due = {name for name, since in self._stray_since.items() if now - since >= KEEP_SECONDS}
        for table, own in strays.items():
            table.delete_strays(due.intersection(own))
        for name in due.intersection(unused):
            self._store.storage.delete(name)


def files_to_sort(files: Sequence[DataFile]) -> list[DataFile]:
    """Choose the oldest files that are not sorted yet, if together they reach `SORT_BYTES`."""
    unsorted = [each for each in files if not is_sorted(each)]
    totals = accumulate(map(memory_of, unsorted))
    return unsorted[: next((count for count, total in enumerate(totals, start=1) if total >= SORT_BYTES), 0)]


def files_to_merge(files: Sequence[DataFile]) -> list[DataFile]:
    """Choose small files that are worth merging, or none.

    The largest must be no larger than the rest together, so that each row is rewritten only a few times.
    """
    small = sorted((each for each in files if not is_sorted(each) and 4 * memory_of(each) < FILE_BYTES), key=memory_of)
    total = sum(map(memory_of, small))
    while len(small) >= MERGE_FILES and 2 * memory_of(small[-1]) > total:
        total -= memory_of(small.pop())
    return sorted(small) if len(small) >= MERGE_FILES else []
