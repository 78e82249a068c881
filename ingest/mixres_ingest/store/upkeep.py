"""The upkeep that keeps a growing table quick: merging small files, checkpointing the log and deleting old files."""

import time
from collections.abc import Sequence
from itertools import groupby

from mixres_ingest.store.log import KEEP_SECONDS, DataFile
from mixres_ingest.store.table import Table

MERGE_FILES = 32
_LARGE_BYTES = 8 * 2**20
_MOST_MERGED_BYTES = 32 * 2**20
_CHECKPOINT_VERSIONS = 30


class Upkeep:
    """Maintains one table while others read and write it. Call `run` every few seconds."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._checkpointed = 0
        self._stray_since: dict[str, float] = {}
        self._next_sweep = 0.0

    def run(self) -> bool:
        """Checkpoint, delete and merge, as far as each is due. Return whether files were merged."""
        log = self._table.log
        if log.refresh() >= self._checkpointed + _CHECKPOINT_VERSIONS:
            log.checkpoint()
            self._checkpointed = log.version
        if time.monotonic() >= self._next_sweep:
            self._sweep()
            self._next_sweep = time.monotonic() + KEEP_SECONDS / 10
        files = files_to_merge(log.files())
        return bool(files) and self._table.rewrite(files)

    def _sweep(self) -> None:
        """Delete files that have been stray for `KEEP_SECONDS`: those that were merged, or that a dead writer left."""
        now = time.monotonic()
        self._stray_since = {name: self._stray_since.get(name, now) for name in stray_files(self._table)}
        self._table.delete_strays([name for name, since in self._stray_since.items() if now - since >= KEEP_SECONDS])


def stray_files(table: Table) -> list[str]:
    """Return the names of the data files that are not in the log. A writer may be about to commit some of them."""
    listed = [each.base_name for each in table.storage.listing(table.name) if each.base_name.startswith("part-")]
    table.log.refresh()
    live = {each.name for each in table.log.files()}
    return [name for name in listed if name not in live]


def files_to_merge(files: Sequence[DataFile]) -> list[DataFile]:
    """Choose a run of adjacent small files that is worth merging, or none.

    Unless the run is large already, its first file must be no larger than the rest together, so that each row is
    rewritten only a few times.
    """
    for is_small, group in groupby(files, lambda file: file.size < _LARGE_BYTES):
        run, size = list[DataFile](), 0
        for file in group if is_small else ():
            run.append(file)
            if (size := size + file.size) >= _MOST_MERGED_BYTES:
                return run
        while len(run) >= MERGE_FILES and 2 * run[0].size > size:
            size -= run.pop(0).size
        if len(run) >= MERGE_FILES:
            return run
    return []
