"""Signed releases in the store's control table."""

import hashlib
from datetime import UTC, datetime

import pyarrow as pa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mixres_ingest.store.table import Table
from mixres_shared.errors import MixresError
from mixres_shared.wire.signed import Document, sign

MAX_MODEL_BYTES = 60 * 2**20
_IS_RELEASE = {"kind": ["release"]}


class Releases:
    def __init__(self, control: Table) -> None:
        self._control = control
        self._version = 0
        self._added_in: dict[int, int] = {}
        self.documents: list[Document] = []
        """Oldest first."""
        self._cached: tuple[int, bytes] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was deployed since. Returns whether anything was."""
        version = self._control.log.refresh()
        rows = self._control.read(["document", "version"], _IS_RELEASE, after=self._version, version=version)
        for row in rows.to_pylist():
            self.documents.append(Document.model_validate_json(row["document"]))
            self._added_in[self.documents[-1].number] = row["version"]
        self._version = version
        return len(rows) > 0

    def latest(self, device: str, stream: str) -> Document | None:
        return next((each for each in reversed(self.documents) if each.stream == stream and each.is_for(device)), None)

    def payload(self, number: int) -> bytes:
        if self._cached is None or self._cached[0] != number:
            version = self._added_in[number]
            rows = self._control.read(["payload"], after=version - 1, version=version)
            self._cached = (number, rows["payload"][0].as_py())
        return self._cached[1]

    def add(self, model: bytes, *, fleet: str, stream: str, key: Ed25519PrivateKey) -> Document:
        if len(model) > MAX_MODEL_BYTES:
            raise MixresError(f"The model has {len(model):,} bytes; a release may have {MAX_MODEL_BYTES:,}.")
        self.refresh()
        document = Document(
            kind="release",
            fleet=fleet,
            stream=stream,
            number=max((each.number for each in self.documents), default=0) + 1,
            content_sha256=hashlib.sha256(model).hexdigest(),
        )
        row = {
            "kind": document.kind,
            "stream": stream,
            "number": document.number,
            "created": datetime.now(UTC),
            "document": document.model_dump_json(),
            "payload": sign(document, model, key),
        }
        rows = pa.Table.from_pylist([row], self._control.schema)
        if self._control.append(rows, lambda rows: rows[:0] if self.refresh() else rows):
            return document
        return self.add(model, fleet=fleet, stream=stream, key=key)  # another deploy took that number
