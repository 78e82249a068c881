"""One Delta table whose rows remember the version that added them.

So any earlier version can be read from today's files. Compaction and clean-up can never take one away, and what is
erased is gone from all of them.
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

from mixres_ingest.store.log import KEEP_SECONDS, DataFile, Log
from mixres_ingest.store.storage import Storage
from mixres_shared.errors import MixresError

Where = Mapping[str, Collection[Any]]
"""For each of some columns, the values to keep."""

_ROW_GROUP_BYTES = 8 * 2**20
_VERSION = pa.field("version", pa.int64())


class Table:
    """Use from one thread. Any number of processes may write to it."""

    def __init__(self, storage: Storage, name: str, schema: pa.Schema) -> None:
        self.storage = storage
        self.name = name
        self.schema = schema
        self.columns = [*schema.names, _VERSION.name]
        self._dictionaries = [each.name for each in schema if pa.types.is_dictionary(each.type)]
        plain = [each.with_type(pa.string()) if each.name in self._dictionaries else each for each in schema]
        self.log = Log(storage, name, pa.schema([*plain, _VERSION]))

    def append(self, rows: pa.Table, revise: Callable[[pa.Table], pa.Table] = lambda rows: rows) -> pa.Table:
        """Returns the rows that were added.

        `revise` may give others, in view of all that the table holds now. If another writer then commits first, it is
        asked again, so what it saw is still true when the rows go in.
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
        """Replace adjacent files by one. False if another writer has replaced any of them meanwhile."""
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
        return bool(self.storage.files.get_file_info(self.storage.path(f"{self.name}/{file.name}")).is_file)

    def delete_strays(self, names: Collection[str]) -> None:
        """Delete those of these files that the log does not name. A writer that was about to commit one will notice."""
        if names:
            self.log.refresh()
            with self.storage.lock(self.name):
                self.log.refresh()
                self.log.sync()
                for name in set(names) - {each.name for each in self.log.files()}:
                    self.storage.delete(f"{self.name}/{name}")
                self.storage.sync(self.name)

    def interrupt(self) -> None:
        """An empty commit. Every writer that has not committed yet must then look again, and `revise`."""
        self.log.create()
        for _ in self._attempts():
            with self.storage.lock(self.name):
                self.log.refresh()
                if self.log.commit(None):
                    return

    def scan(
        self, columns: Sequence[str], where: Where | None = None, *, after: int = 0, version: int | None = None
    ) -> Iterator[pa.Table]:
        """The rows that were added after one version and up to another, oldest first, in pieces of bounded size."""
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
        empty = self.schema.append(_VERSION).empty_table().select(columns)
        return pa.concat_tables([empty, *self.scan(columns, where, **versions)])

    def read_file(self, file: DataFile, columns: Sequence[str], where: Where | None = None) -> Iterator[pa.Table]:
        with (
            self.log.explained(file.name),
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
        """A file that is on the disk, and that no commit names yet. None if there are no rows.

        New rows cannot know their version, as another writer may commit first. Theirs is in the log's statistics
        of the file, until it is rewritten.
        """
        name, count = f"part-{uuid.uuid4().hex}.parquet", 0
        path = self.storage.path(f"{self.name}/{name}")
        options = {"compression": "zstd", "store_schema": False, "write_statistics": False, "write_page_checksum": True}
        try:
            with self.storage.files.open_output_stream(path) as sink:
                with pq.ParquetWriter(
                    sink, self.schema.append(_VERSION) if first else self.schema, **options
                ) as writer:
                    for group in _regroup(pieces):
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
        """Clean-up takes an uncommitted file for an abandoned one once it has lain a while, and an erasure at once."""
        return file is None or (self.has_file(file) and time.time() - written < KEEP_SECONDS / 2)

    def _discard(self, file: DataFile | None) -> None:
        if file:
            with suppress(OSError):  # clean-up will find it
                self.storage.delete(f"{self.name}/{file.name}")

    def _attempts(self) -> Iterator[None]:
        deadline, longest = time.monotonic() + 60, 0.02
        while time.monotonic() < deadline:
            yield
            time.sleep(random.uniform(0, longest))
            longest = min(2 * longest, 0.5)
        raise MixresError(f"Other writers kept {self.log} busy for a minute. Try again.")


def _regroup(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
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
