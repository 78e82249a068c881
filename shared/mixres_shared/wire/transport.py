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
BATCH_TARGET_BYTES = 110_000
"""A device seals a batch at about this size, so that it nearly always fits one message."""
MAX_WHOLE_BYTES = 64 * 2**20
PART_BYTES = MAX_PAYLOAD_BYTES - 500
_MAX_PARTS = MAX_WHOLE_BYTES // PART_BYTES + 1
_MIN_COUNTED_BYTES = 10_000
"""A part counts as at least this large, so that the cap on bytes also bounds the number of parts."""


class Topic(NamedTuple):
    """An MQTT topic, `mixres/FLEET/DIRECTION/DEVICE/KIND`. Devices publish `up`, and ingest publishes `down`."""

    fleet: str
    direction: Direction
    device: str
    kind: str

    def __str__(self) -> str:
        return "/".join(("mixres", *self))


def parse_topic(text: str) -> Topic | None:
    """Read a topic, or return None if it is not a well-formed topic of mixres."""
    match text.split("/"):
        case ["mixres", fleet, "up" | "down" as direction, device, kind]:
            if all(NAME_PATTERN.fullmatch(name) for name in (fleet, device, kind)):
                return Topic(fleet, "up" if direction == "up" else "down", device, kind)
    return None


class Part(Message):
    """The header of one slice of a payload that is too large for one message. Its body is the slice."""

    kind: Name
    whole: Digest
    """The digest of the whole payload."""
    index: int = Field(ge=0)
    count: int = Field(ge=1, le=_MAX_PARTS)


def split(kind: str, payload: bytes, part_bytes: int = PART_BYTES) -> Iterator[tuple[str, bytes]]:
    """Yield the kind and payload of each message to publish: the payload itself if it fits, or else its parts."""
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
    """The parts of one payload that have arrived so far, by index, and the bytes that they count for."""

    bodies: dict[int, bytes] = field(default_factory=dict)
    size: int = 0


class Assembler:
    """Joins parts that arrive in any order and any number of times.

    When it holds more than `max_bytes`, the sender that holds the most loses its stalest unfinished payload.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._unfinished: dict[tuple[str, str, str, int], _Unfinished] = {}

    def add(self, sender: str, kind: str, payload: bytes) -> tuple[str, bytes] | None:
        """Take one message, and return the kind and payload that it is or completes, or None if parts are missing."""
        if kind != "part":
            return kind, payload
        part, body = Part.decode_with_body(payload)
        if part.index >= part.count:
            raise Invalid(f"it is part {part.index} of {part.count}")
        key = (sender, part.kind, part.whole, part.count)
        entry = self._unfinished[key] = self._unfinished.pop(key, _Unfinished())
        if part.index not in entry.bodies:
            entry.bodies[part.index] = body
            size = max(len(payload), _MIN_COUNTED_BYTES)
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
