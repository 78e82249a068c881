"""The record of who has been erased, which keeps their data from being stored again."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines

Kind = Literal["subject", "device"]
ERASED = "(erased)"
"""Replaces an erased subject's name in the record of who had a device, so that late windows are still refused."""


class Erasures:
    """The subjects and devices that have been erased. The control table keeps only a digest of each name."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._version = 0
        self._digests: set[str] = set()
        self._timelines: Timelines | None = None
        self.refresh()

    def refresh(self) -> None:
        """Read the erasures that were added since the last call and, if anyone is erased, the latest diaries."""
        control, labels = self._store.control, self._store.labels
        if (version := control.log.refresh()) != self._version:
            rows = control.read(["document"], {"kind": ["erasure"]}, after=self._version, version=version)
            self._digests.update(rows["document"].to_pylist())
            self._version = version
        if self._digests and (self._timelines is None or self._timelines.version != labels.log.refresh()):
            self._timelines = Timelines(labels)

    def add(self, kind: Kind, name: str) -> None:
        """Record that a subject or a device is erased. This does not remove their rows."""
        if not self.has(kind, name):
            row = {"kind": "erasure", "created": datetime.now(UTC), "document": _digest(kind, name)}
            self._store.control.append(pa.Table.from_pylist([row], self._store.control.schema))
            self.refresh()

    def has(self, kind: Kind, name: str) -> bool:
        """Return whether this subject or device was erased, as of the last refresh."""
        return bool(self._digests) and (name == ERASED or _digest(kind, name) in self._digests)

    def without(self, rows: pa.Table) -> pa.Table:
        """Drop the rows of anyone who is erased. `rows` needs the columns `device`, `subject` and `time`.

        If nothing has to change, the same table object is returned, and callers rely on that.
        """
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
        """Return a mask that is true for each name that has been erased."""
        erased = [name for name in names.unique().drop_null().to_pylist() if self.has(kind, name)]
        return pc.is_in(names, pa.array(erased, pa.string()))


def _digest(kind: Kind, name: str) -> str:
    return hashlib.sha256(f"mixres erased {kind}\n{name}".encode(errors="replace")).hexdigest()
