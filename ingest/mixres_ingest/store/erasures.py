"""Who has been erased, so that nothing of theirs is stored again. The store keeps only a digest of each name."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines

Kind = Literal["subject", "device"]
ERASED = "(erased)"
"""Takes an erased subject's place in the record of whose a device was, so that late windows of that time are known."""


class Erasures:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._version = 0
        self._digests: set[str] = set()
        self._timelines: Timelines | None = None
        self.refresh()

    def refresh(self) -> None:
        control, labels = self._store.control, self._store.labels
        if (version := control.log.refresh()) != self._version:
            rows = control.read(["document"], {"kind": ["erasure"]}, after=self._version, version=version)
            self._digests.update(rows["document"].to_pylist())
            self._version = version
        if self._digests and (self._timelines is None or self._timelines.version != labels.log.refresh()):
            self._timelines = Timelines(labels)

    def add(self, kind: Kind, name: str) -> None:
        if not self.has(kind, name):
            row = {"kind": "erasure", "created": datetime.now(UTC), "document": _digest(kind, name)}
            self._store.control.append(pa.Table.from_pylist([row], self._store.control.schema))
            self.refresh()

    def has(self, kind: Kind, name: str) -> bool:
        return bool(self._digests) and (name == ERASED or _digest(kind, name) in self._digests)

    def without(self, rows: pa.Table) -> pa.Table:
        """The rows of others; the same object if that is all. They need a `device`, a `subject` and a `time`."""
        if self._timelines is None:
            return rows
        is_erased = pc.or_(self.among("device", rows["device"]), self.among("subject", self._timelines.subjects(rows)))
        rows = rows.filter(pc.invert(is_erased)) if pc.any(is_erased).as_py() else rows
        # A device that has changed hands may still send its earlier subject's name.
        if pc.any(is_misnamed := self.among("subject", rows["subject"])).as_py():
            subjects = pc.if_else(is_misnamed, rows["device"], rows["subject"])
            if not subjects.equals(rows["subject"]):
                return rows.set_column(rows.column_names.index("subject"), "subject", subjects)
        return rows

    def among(self, kind: Kind, names: pa.ChunkedArray) -> pa.ChunkedArray:
        erased = [name for name in names.unique().drop_null().to_pylist() if self.has(kind, name)]
        return pc.is_in(names, pa.array(erased, pa.string()))


def _digest(kind: Kind, name: str) -> str:
    return hashlib.sha256(f"mixres erased {kind}\n{name}".encode(errors="replace")).hexdigest()
