"""Forget is the message by which ingest tells one device to remove what it holds of someone who has been erased."""

import functools
import hashlib
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mixres_shared.errors import explain
from mixres_shared.wire.message import Invalid, Message

Kind = Literal["subject", "device"]
MAX_CONFIRMED = 64
"""A device confirms this many of its latest erasures."""
_SLACK_US = 1000
"""A row's time is taken this much later, since times are rounded, and a diary's span may begin with the window."""


@functools.lru_cache(maxsize=256)
def name_digest(kind: Kind, name: str) -> str:
    """Return the digest that stands for the name of an erased subject or device."""
    text = f"mixres erased {kind}\n{unicodedata.normalize('NFC', name)}"
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def short_digest(digest: str) -> str:
    """Return the part of a name's digest by which a heartbeat confirms its erasure."""
    return digest[:8]


@functools.lru_cache(maxsize=256)
def recording_key(device: str, recording: int) -> str:
    """Return what stands for a recording in a message to this device, which so learns of none that it lacks."""
    return hashlib.sha256(f"{device}\n{recording}".encode()).hexdigest()[:16]


class Scope(BaseModel):
    """Which of a device's rows are an erased subject's, whatever name they carry. Times are in µs since 1970."""

    model_config = ConfigDict(frozen=True)

    spans: list[tuple[int, int]] = Field(default=[])
    """When a diary gives the device to someone who is erased, each as since and until."""
    spared: list[tuple[int, int]] = Field(default=[])
    """When a diary gives the device to someone else. No row of those times is removed."""
    recordings: dict[str, list[tuple[int, int]]] = Field(default={})
    """For each `recording_key` of the subject's, the first and the last start of their windows in it."""


class Forget(Message):
    """An erasure as one device needs to know it. Its scope travels as the payload's body, since it can be long."""

    number: int = Field(ge=1, lt=2**63)
    kind: Kind
    who: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The `name_digest` of the subject or the device."""
    scope: Scope = Field(default=Scope(), exclude=True)

    def payload(self) -> bytes:
        """Return the whole message."""
        return self.encode(self.scope.model_dump_json(exclude_defaults=True).encode())

    @classmethod
    def from_payload(cls, payload: bytes) -> Self:
        """Read what `payload` wrote. Raises Damaged, NewerFormat or Invalid."""
        header, body = cls.decode_with_body(payload)
        try:
            return header.model_copy(update={"scope": Scope.model_validate_json(body)})
        except ValidationError as error:
            raise Invalid(f"its scope is wrong: {explain(error)}") from None

    def covers(self, device: str, subject: str | None, time_us: int | None, recording: int, start: int) -> bool:
        """Return whether a row that this device made must be removed."""
        if self.kind == "device":
            return name_digest("device", device) == self.who
        if _is_within(time_us, self.scope.spared):
            return False
        runs = self.scope.recordings.get(recording_key(device, recording), ())
        return (
            name_digest("subject", subject or device) == self.who
            or _is_within(time_us, self.scope.spans)
            or any(first <= start <= last for first, last in runs)
        )


def _is_within(time_us: int | None, spans: list[tuple[int, int]]) -> bool:
    return time_us is not None and any(since <= time_us + _SLACK_US < until for since, until in spans)
