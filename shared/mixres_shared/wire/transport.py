"""How payloads travel over MQTT: their topics, and the parts into which a large one is split."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field

from mixres_shared.names import NAME_PATTERN, Name
from mixres_shared.wire.message import Digest, Invalid, Message, check_digest

Direction = Literal["up", "down"]
MAX_PAYLOAD_BYTES = 120_000
MAX_WHOLE_BYTES = 64 * 2**20
PART_BYTES = MAX_PAYLOAD_BYTES - 500
_MAX_PARTS = MAX_WHOLE_BYTES // PART_BYTES + 1
_LEAST_COUNTED_BYTES = 10_000
"""So that the cap on bytes also bounds the number of parts."""


class Topic(NamedTuple):
    fleet: str
    direction: Direction
    device: str
    kind: str

    def __str__(self) -> str:
        return "/".join(("mixres", *self))


def parse_topic(text: str) -> Topic | None:
    match text.split("/"):
        case ["mixres", fleet, "up" | "down" as direction, device, kind]:
            if all(NAME_PATTERN.fullmatch(name) for name in (fleet, device, kind)):
                return Topic(fleet, "up" if direction == "up" else "down", device, kind)
    return None


class Part(Message):
    kind: Name
    whole: Digest
    index: int = Field(ge=0)
    count: int = Field(ge=1, le=_MAX_PARTS)


def split(kind: str, payload: bytes, part_bytes: int = PART_BYTES) -> Iterator[tuple[str, bytes]]:
    """The kinds and payloads to publish: the payload itself, or its parts."""
    part_bytes = min(max(part_bytes, len(payload) // _MAX_PARTS + 1), PART_BYTES)
    if len(payload) <= part_bytes + MAX_PAYLOAD_BYTES - PART_BYTES:
        yield kind, payload
        return
    whole, starts = check_digest(payload), range(0, len(payload), part_bytes)
    for index, start in enumerate(starts):
        part = Part(kind=kind, whole=whole, index=index, count=len(starts))
        yield "part", part.encode(payload[start : start + part_bytes])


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
            size = max(len(payload), _LEAST_COUNTED_BYTES)
            entry.size += size
            self._size += size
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
