"""Keeping a table quick while it grows: merging small files, shortening the log, and deleting what no longer counts."""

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
    def __init__(self, table: Table) -> None:
        self._table = table
        self._checkpointed = 0
        self._stray_since: dict[str, float] = {}
        self._next_sweep = 0.0

    def run(self) -> bool:
        """Do what is due. Returns whether files were merged."""
        log = self._table.log
        if log.refresh() >= self._checkpointed + _CHECKPOINT_VERSIONS:
            log.shorten()
            self._checkpointed = log.version
        if time.monotonic() >= self._next_sweep:
            self._sweep()
            self._next_sweep = time.monotonic() + KEEP_SECONDS / 10
        files = files_to_merge(log.files())
        return bool(files) and self._table.rewrite(files)

    def _sweep(self) -> None:
        """Files that were replaced and files that a dead writer left look alike, and go once they have lain a while."""
        now = time.monotonic()
        self._stray_since = {name: self._stray_since.get(name, now) for name in stray_files(self._table)}
        self._table.delete_strays([name for name, since in self._stray_since.items() if now - since >= KEEP_SECONDS])


def stray_files(table: Table) -> list[str]:
    """Data files that the log does not name. Some may be about to be committed."""
    listed = [each.base_name for each in table.storage.listing(table.name) if each.base_name.startswith("part-")]
    table.log.refresh()
    live = {each.name for each in table.log.files()}
    return [name for name in listed if name not in live]


def files_to_merge(files: Sequence[DataFile]) -> list[DataFile]:
    """Adjacent small files, the first no larger than the others together, so that a row is seldom rewritten."""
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
