"""Payloads that are too large for hosted brokers travel in parts, the same way in both directions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import Field

from mixres_shared.names import Name
from mixres_shared.wire.message import Digest, Invalid, Message, check_digest

MAX_PAYLOAD_BYTES = 120_000
MAX_WHOLE_BYTES = 64 * 2**20
_BODY_BYTES = MAX_PAYLOAD_BYTES - 500


class Part(Message):
    kind: Name
    whole: Digest
    index: int = Field(ge=0)
    count: int = Field(ge=1, le=MAX_WHOLE_BYTES // _BODY_BYTES + 1)


def split(kind: str, payload: bytes) -> Iterator[tuple[str, bytes]]:
    """The kinds and payloads to publish: the payload itself, or its parts."""
    if len(payload) <= MAX_PAYLOAD_BYTES:
        yield kind, payload
        return
    whole, starts = check_digest(payload), range(0, len(payload), _BODY_BYTES)
    for index, start in enumerate(starts):
        part = Part(kind=kind, whole=whole, index=index, count=len(starts))
        yield "part", part.encode(payload[start : start + _BODY_BYTES])


@dataclass
class _Unfinished:
    bodies: dict[int, bytes] = field(default_factory=dict)
    size: int = 0


class Assembler:
    """Joins parts that come in any order, any number of times. Past its cap, whoever holds most loses their stalest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._unfinished: dict[tuple[str, str, str, int], _Unfinished] = {}

    def add(self, sender: str, kind: str, payload: bytes) -> tuple[str, bytes] | None:
        """The kind and payload that this message is or completes, if any."""
        if kind != "part":
            return kind, payload
        part, body = Part.decode_with_body(payload)
        if part.index >= part.count:
            raise Invalid(f"it is part {part.index} of {part.count}")
        key = (sender, part.kind, part.whole, part.count)
        entry = self._unfinished[key] = self._unfinished.pop(key, _Unfinished())
        if part.index not in entry.bodies:
            entry.bodies[part.index] = body
            entry.size += MAX_PAYLOAD_BYTES
            self._size += MAX_PAYLOAD_BYTES
        if len(entry.bodies) == part.count:
            self._size -= self._unfinished.pop(key).size
            return part.kind, b"".join(entry.bodies[index] for index in range(part.count))
        while self._size > self._max_bytes:
            held: Counter[str] = Counter()
            for (owner, *_), each in self._unfinished.items():
                held[owner] += each.size
            greediest = held.most_common(1)[0][0]
            self._size -= self._unfinished.pop(next(each for each in self._unfinished if each[0] == greediest)).size
        return None
