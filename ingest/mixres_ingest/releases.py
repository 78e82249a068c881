"""Signed releases in the store's control table."""

import hashlib
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mixres_ingest.table import Table
from mixres_shared.errors import MixresError
from mixres_shared.wire.signed import Document, sign

MAX_MODEL_BYTES = 60 * 2**20
_IS_RELEASE = pc.field("kind") == "release"


class Releases:
    def __init__(self, control: Table) -> None:
        self._control = control
        self._version: int | None = None
        self.documents: list[Document] = []
        """Oldest first."""
        self._cached: tuple[int, bytes] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was deployed since. Returns whether anything was."""
        version = self._control.version()
        if version == self._version:
            return False
        texts = self._control.read(["document"], _IS_RELEASE)["document"].to_pylist()
        self.documents = sorted(map(Document.model_validate_json, texts), key=lambda document: document.number)
        self._version = version
        return True

    def latest(self, device: str, stream: str) -> Document | None:
        return next((each for each in reversed(self.documents) if each.stream == stream and each.is_for(device)), None)

    def payload(self, number: int) -> bytes:
        if self._cached is None or self._cached[0] != number:
            rows = self._control.read(["payload"], _IS_RELEASE & (pc.field("number") == number))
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
        self._control.append(pa.Table.from_pylist([row], self._control.schema))
        return document
