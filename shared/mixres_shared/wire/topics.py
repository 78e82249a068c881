"""Topics: mixres/FLEET/up|down/DEVICE/KIND."""

from typing import Literal, NamedTuple

from mixres_shared.names import NAME_PATTERN

Direction = Literal["up", "down"]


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
