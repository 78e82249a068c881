"""One Delta table that only grows, and whose commits are on the disk when they return."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction

from mixres_shared.disk import locked, sync
from mixres_shared.errors import MixresError

FORMAT = 1
_DESCRIPTION = "mixres store, format "
_ROW_GROUP_BYTES = 16 * 2**20


class Table:
    """A table that does not exist yet reads as empty, and is made by its first append."""

    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self.folder = folder
        self.schema = schema
        self._log = folder / "_delta_log"
        self._delta: DeltaTable | None = None

    def version(self) -> int | None:
        """The latest version, others' commits included."""
        with self._explained():
            if self._delta is not None:
                self._delta.update_incremental()
            elif any(self._log.glob("*.json")):
                self._delta = self._open()
            return None if self._delta is None else self._delta.version()

    def append(self, rows: pa.Table) -> None:
        # deltalake never syncs, so the data file is written here and is on the disk before a commit names it.
        if self.version() is None:
            self._create()
        assert self._delta is not None
        path = self.folder / f"part-{uuid.uuid4().hex}.parquet"
        try:
            group = max(1, len(rows) * _ROW_GROUP_BYTES // max(rows.nbytes, 1))
            pq.write_table(rows, path, group, compression="zstd", store_schema=False, write_page_checksum=True)
            sync(path)
            sync(self.folder)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        stats = json.dumps({"numRecords": len(rows)})
        action = AddAction(path.name, path.stat().st_size, {}, int(time.time() * 1000), True, stats)
        before = self._delta.version()
        with self._explained():
            self._delta.create_write_transaction([action], "append", self.schema)
        for version in range(before + 1, (self.version() or 0) + 1):
            sync(self._log / f"{version:020}.json")
        sync(self._log)

    def scan(
        self, columns: Sequence[str], where: pc.Expression | None = None, *, version: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Rows in pieces of bounded size, at the latest version or at a given one."""
        with self._explained():
            latest = self.version()
            if self._delta is None:
                return
            delta = self._delta if version in (None, latest) else self._open(version)
            # Only the log says which files count: a writer that died leaves others in the folder.
            names = pa.table(delta.get_add_actions())["path"].to_pylist() if delta.file_uris() else []
            files = ds.dataset([str(self.folder / name) for name in sorted(names)], self.schema, _CHECKED_PARQUET)
            yield from files.to_batches(columns=list(columns), filter=where, batch_readahead=1, fragment_readahead=2)

    def read(
        self, columns: Sequence[str], where: pc.Expression | None = None, *, version: int | None = None
    ) -> pa.Table:
        schema = pa.schema([self.schema.field(name) for name in columns])
        return pa.Table.from_batches(list(self.scan(columns, where, version=version)), schema)

    def _create(self) -> None:
        with locked(self.folder.parent / "create.lock"), self._explained():
            if self.version() is None:
                self.folder.mkdir(exist_ok=True)
                self._delta = DeltaTable.create(self._uri, self.schema, description=f"{_DESCRIPTION}{FORMAT}")
                for path in (*self._log.iterdir(), self._log, self.folder, *self.folder.parents[:2]):
                    sync(path)

    @property
    def _uri(self) -> str:
        path = self.folder.resolve()
        if escape := re.search(r"%[0-9A-Fa-f]{2}", str(path)):  # deltalake decodes a path twice
            raise MixresError(f"A store's path cannot hold '{escape[0]}'. Choose another --fleet folder.")
        return path.as_uri()

    def _open(self, version: int | None = None) -> DeltaTable:
        delta = DeltaTable(self._uri, version=version)
        found = (delta.metadata().description or "").removeprefix(_DESCRIPTION)
        if not found.isdecimal():
            raise MixresError(f"{self.folder} is a Delta table, but not one of mixres. Use another --fleet.")
        if int(found) > FORMAT:
            raise MixresError(f"{self.folder} has format {found}, and this mixres reads {FORMAT}. Upgrade it.")
        return delta

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, pa.ArrowInvalid) as error:
            raise MixresError(f"Cannot use the table {self.folder}: {' '.join(str(error).split())}") from error


_CHECKED_PARQUET = ds.ParquetFileFormat(page_checksum_verification=True)
