"""A Delta table whose rows record the version that added them.

Any earlier version can therefore be read from today's files. Merging and clean-up never take a version away, and a row
that is erased is gone from every version.
"""

import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mixres_ingest.store.log import KEEP_SECONDS, DataFile, DeltaLog
from mixres_ingest.store.storage import Storage
from mixres_shared.errors import MixresError

Where = Mapping[str, Collection[Any]]
"""A filter on rows: for each of some columns, the values to keep."""

_ROW_GROUP_BYTES = 8 * 2**20
_VERSION = pa.field("version", pa.int64())


class Table:
    """One table of the store. Use the object from one thread; any number of processes may write to the table."""

    def __init__(self, storage: Storage, name: str, schema: pa.Schema) -> None:
        self.storage = storage
        self.name = name
        self.schema = schema
        self.columns = [*schema.names, _VERSION.name]
        self._dictionaries = [each.name for each in schema if pa.types.is_dictionary(each.type)]
        plain = [each.with_type(pa.string()) if each.name in self._dictionaries else each for each in schema]
        self.log = DeltaLog(storage, name, pa.schema([*plain, _VERSION]))

    def append(self, rows: pa.Table, revise: Callable[[pa.Table], pa.Table] = lambda rows: rows) -> pa.Table:
        """Add rows in one durable commit, and return the rows that were added.

        `revise` is called just before the commit, and may return other rows in view of what the table holds by then. If
        another writer commits first, it is called again, so what it saw is still true when the rows go in.
        """
        self.log.create()
        file = self._write([rows])  # before the lock, so that writers do the slow part side by side
        written = time.time()
        for _ in self._attempts():
            with self.storage.lock(self.name):
                self.log.refresh()
                if (revised := revise(rows)) is not rows or not self._can_commit(file, written):
                    self._discard(file)
                    rows, file, written = revised, self._write([revised]), time.time()
                # S3 may make a commit and lose its answer, after which it looks like another writer's.
                if file is None or self.log.commit(file) or any(each.name == file.name for each in self.log.files()):
                    break
        return rows

    def rewrite(self, files: Sequence[DataFile], keep: Callable[[pa.Table], pa.Table] = lambda rows: rows) -> bool:
        """Replace files of adjacent versions by one file with the rows that `keep` returns.

        Returns False, and changes nothing, if another writer has replaced any of them meanwhile.
        """
        began = time.time()
        try:
            pieces = (keep(piece) for each in files for piece in self.read_file(each, self.columns))
            written = self._write(pieces, files[0].first, files[-1].last)
        except FileNotFoundError:
            self.log.refresh()
            if set(files) <= set(self.log.files()):
                raise
            return False
        for _ in self._attempts():
            with self.storage.lock(self.name):
                self.log.refresh()
                if not set(files) <= set(self.log.files()) or not self._can_commit(written, began):
                    if written not in self.log.files():
                        self._discard(written)
                    return False
                if self.log.commit(written, files, is_new=False):
                    break
        return True

    def has_file(self, file: DataFile) -> bool:
        """Return whether the file is in the storage, whether or not the log names it."""
        return bool(self.storage.files.get_file_info(self.storage.path(f"{self.name}/{file.name}")).is_file)

    def delete_strays(self, names: Collection[str]) -> None:
        """Delete those of the named files that are not in the log. A writer about to commit one will write it again."""
        if names:
            self.log.refresh()
            with self.storage.lock(self.name):
                self.log.refresh()
                self.log.sync()
                for name in set(names) - {each.name for each in self.log.files()}:
                    self.storage.delete(f"{self.name}/{name}")
                self.storage.sync(self.name)

    def interrupt(self) -> None:
        """Make an empty commit, which forces every writer that has not committed yet to revise its rows again."""
        self.log.create()
        for _ in self._attempts():
            with self.storage.lock(self.name):
                self.log.refresh()
                if self.log.commit(None):
                    return

    def scan(
        self, columns: Sequence[str], where: Where | None = None, *, after: int = 0, version: int | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows that were added after the version `after` and up to `version`, which is by default the latest.

        They come oldest first, in pieces of bounded size. Merging files meanwhile does not disturb a scan.
        """
        if version is None or version > self.log.version:
            latest = self.log.refresh()
            version = latest if version is None else version
        files = self.log.files()
        while file := next((each for each in files if each.last > after and each.first <= version), None):
            try:
                for piece in self.read_file(file, [*columns, *{"version"} - {*columns}], where):
                    if file.first <= after or file.last > version:
                        piece = piece.filter((pc.field("version") > after) & (pc.field("version") <= version))
                    if len(piece):
                        yield piece.select(columns)
                after, files = file.last, files[files.index(file) + 1 :]
            except FileNotFoundError:  # compaction has moved its rows
                self.log.refresh()
                if file in (files := self.log.files()):
                    raise MixresError(f"The table {self.log} has lost its file {file.name}. Restore it.") from None

    def read(self, columns: Sequence[str], where: Where | None = None, **versions: Any) -> pa.Table:
        """Return the rows of a `scan` with the same arguments as one table."""
        empty = self.schema.append(_VERSION).empty_table().select(columns)
        return pa.concat_tables([empty, *self.scan(columns, where, **versions)])

    def read_file(self, file: DataFile, columns: Sequence[str], where: Where | None = None) -> Iterator[pa.Table]:
        """Yield one file's matching rows, a row group at a time. A group with no match is not read in full."""
        with (
            self.log.explain_errors(file.name),
            self.storage.files.open_input_file(self.storage.path(f"{self.name}/{file.name}")) as opened,
        ):
            parquet = pq.ParquetFile(opened, read_dictionary=self._dictionaries, page_checksum_verification=True)
            schema = pa.schema([self.schema.append(_VERSION).field(name) for name in columns])
            for group in range(parquet.num_row_groups):
                mask = None
                for name, values in (where or {}).items():
                    column = parquet.read_row_group(group, [name], use_threads=False)[name]
                    matches = pc.is_in(column, pa.array(list(values), getattr(column.type, "value_type", column.type)))
                    mask = matches if mask is None else pc.and_(mask, matches)
                if mask is None or pc.any(mask).as_py():
                    found = parquet.read_row_group(group, list(columns), use_threads=False)
                    if "version" in columns and "version" not in found.column_names:
                        found = found.append_column(_VERSION, pa.array(np.full(len(found), file.first)))
                    found = found.select(columns).cast(schema)
                    yield found if mask is None else found.filter(mask)

    def _write(self, pieces: Iterable[pa.Table], first: int = 0, last: int = 0) -> DataFile | None:
        """Write and sync a file that no commit names yet. Return None if there are no rows.

        New rows cannot know their version, as another writer may commit first. So their file has no `version` column,
        and the log's statistics give it until the file is rewritten.
        """
        name, count = f"part-{uuid.uuid4().hex}.parquet", 0
        path = self.storage.path(f"{self.name}/{name}")
        options = {"compression": "zstd", "store_schema": False, "write_statistics": False, "write_page_checksum": True}
        schema = self.schema.append(_VERSION) if first else self.schema
        try:
            with self.storage.files.open_output_stream(path) as sink:
                with pq.ParquetWriter(sink, schema, **options) as writer:
                    for group in _row_groups(pieces):
                        writer.write_table(group)
                        count += len(group)
                size = sink.tell()
            self.storage.sync(f"{self.name}/{name}", self.name)
        except BaseException:
            self._discard(DataFile(0, 0, name, 0, 0))
            raise
        file = DataFile(first, last, name, size, count)
        if count == 0:
            self._discard(file)
        return file if count else None

    def _can_commit(self, file: DataFile | None, written: float) -> bool:
        """Return whether a file that was written at that time is still safe to commit.

        Clean-up deletes an uncommitted file once it looks abandoned, and an erasure deletes one at once.
        """
        return file is None or (self.has_file(file) and time.time() - written < KEEP_SECONDS / 2)

    def _discard(self, file: DataFile | None) -> None:
        if file:
            with suppress(OSError):  # clean-up will find it
                self.storage.delete(f"{self.name}/{file.name}")

    def _attempts(self) -> Iterator[None]:
        """Yield once for each attempt at a commit, with growing random pauses between, and give up after a minute."""
        deadline, longest = time.monotonic() + 60, 0.02
        while time.monotonic() < deadline:
            yield
            time.sleep(random.uniform(0, longest))
            longest = min(2 * longest, 0.5)
        raise MixresError(f"Other writers kept {self.log} busy for a minute. Try again.")


def _row_groups(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Split and join pieces of a table into row groups of about `_ROW_GROUP_BYTES` each."""
    held: list[pa.Table] = []
    size = 0
    for piece in filter(len, pieces):
        row_bytes = piece.nbytes / len(piece)
        step = max(1, int(_ROW_GROUP_BYTES / row_bytes))
        for start in range(0, len(piece), step):
            held.append(piece.slice(start, step))
            size += int(len(held[-1]) * row_bytes)
            if size >= _ROW_GROUP_BYTES * 0.9:
                yield pa.concat_tables(held).unify_dictionaries()
                held, size = [], 0
    if held:
        yield pa.concat_tables(held).unify_dictionaries()
