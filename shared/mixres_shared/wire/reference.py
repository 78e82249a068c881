"""A stream's definition by reference, which spares each batch on the link some 130 bytes.

A sealed batch always spells its stream out, so a spool can be imported anywhere. Once ingest has offered a reference,
the device swaps it in as it sends, and ingest swaps it back before it checks the batch's digest.
"""

import hashlib
import json
import re
from collections.abc import Container, Mapping
from typing import Any

from mixres_shared.stream import Stream
from mixres_shared.wire.message import Damaged
from mixres_shared.wire.transport import footer_start

Definition = dict[str, Any]
"""A stream as a batch's header has it."""
_HEADER = re.compile(rb'\x18\x06mixres\x18([\x80-\xff]{0,2}[\0-\x7f])(?=\{"format":)')
"""In Thrift's compact encoding, the header's key in a Parquet footer, and then the header's length."""
_REFERENCE = re.compile(rb'"stream":"([0-9a-f]{12})"')
_DIGEST = re.compile(rb'"digest":"([0-9a-f]{32})"')


class UnknownStream(Damaged):
    """A batch refers to a definition that this store lacks. `digest` is the one that the batch claims to have."""

    def __init__(self, digest: str | None) -> None:
        super().__init__("it refers to a stream that ingest does not know, and must spell that out")
        self.digest = digest


def definition_of(stream: Stream) -> Definition:
    """Return a stream's keys as they stand in a header."""
    return stream.model_dump(mode="json", exclude_none=True, exclude_defaults=True)


def reference_to(definition: Definition) -> str:
    """Return the 12 hex digits that stand for a definition."""
    return hashlib.sha256(_dumps(definition)).hexdigest()[:12]


def by_reference(batch: bytes, offered: Container[str]) -> bytes:
    """Return a sealed batch with a reference for its stream, if that is one of those that ingest has offered."""
    first, start, end = _find_header(batch) or (0, 0, 0)
    header = json.loads(batch[start:end]) if end else {}
    if header and (reference := reference_to(header["stream"])) in offered:
        return _with_header(batch, first, end, _dumps(header | {"stream": reference}))
    return batch


def spelt_out(payload: bytes, known: Mapping[str, Definition]) -> bytes:
    """Return a batch as it was sealed. Raises UnknownStream if it has a reference that is not `known`."""
    first, start, end = _find_header(payload) or (0, 0, 0)
    if not (found := _REFERENCE.search(header := payload[start:end])):
        return payload
    if (definition := known.get(found[1].decode())) is None:
        claimed = _DIGEST.search(header)
        raise UnknownStream(claimed[1].decode() if claimed else None)
    return _with_header(payload, first, end, header.replace(found[0], b'"stream":' + _dumps(definition), 1))


def _dumps(fields: Definition) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _find_header(parquet: bytes) -> tuple[int, int, int] | None:
    """Return where the header's length begins, and where the header itself begins and ends."""
    if (footer := footer_start(parquet)) < 0 or not (found := _HEADER.search(parquet, footer)):
        return None
    end = found.end() + sum((byte & 127) << 7 * place for place, byte in enumerate(found[1]))
    return (found.start(1), found.end(), end) if end <= len(parquet) - 8 else None


def _with_header(parquet: bytes, first: int, end: int, header: bytes) -> bytes:
    """Replace the header and its length, which lie from `first` to `end`, and correct the footer's own length."""
    *lower, top = (len(header) >> shift & 127 for shift in range(0, len(header).bit_length(), 7))
    whole = parquet[:first] + bytes([*(128 | each for each in lower), top]) + header + parquet[end:-8]
    return whole + (len(whole) - footer_start(parquet)).to_bytes(4, "little") + parquet[-4:]
