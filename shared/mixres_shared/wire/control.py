"""The small messages that steer delivery: receipts, heartbeats, ingest's answers, and the fetching of models."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from mixres_shared.names import Name
from mixres_shared.wire.message import Digest, Message
from mixres_shared.wire.signed import Document, Kind
from mixres_shared.wire.transport import PART_BYTES

MAX_STREAMS = 32
MAX_WAIT_SECONDS = 1800
MAX_PIECES = 8
MAX_REPLIES = 8
HEARTBEAT_SECONDS = 300
HEARTBEAT_BUDGET_SHARE = 0.1
Reason = Annotated[str, Field(max_length=500)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Seconds = Annotated[float, Field(ge=0, le=1e11)]
_Short = Annotated[str, Field(max_length=100)]


class Receipt(Message):
    """Ingest's answer to a batch. It leaves out what it could not read of a bad one."""

    status: Literal["stored", "retry", "rejected"]
    batch: Digest | None = None
    epoch: str | None = None
    number: int | None = None
    reason: Reason | None = None


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Refusal(_Entry):
    kind: Kind
    number: _Count = 0
    """What the payload claimed, if that could be read."""
    payload: _Short
    """Its `fingerprint`. So the refusal of a forgery is never taken for that of the real one."""
    reason: Reason


def fingerprint(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[:16]


class Reply(_Entry):
    """To a request."""

    number: _Count
    sent: _Count = 0
    gone: _Count = 0
    """Of the windows that it listed."""
    reason: Reason | None = None


class StreamState(_Entry):
    idle_seconds: _Seconds | None = None
    """Since its last window."""
    stalled: bool = False
    resolution: _Short | None = None
    has_ceiling: bool = False
    release: _Count = 0
    release_seconds: _Seconds = 0
    """How long this start of the agent has run it."""
    highest: _Count = 0
    """The highest release that it has ever run, if that is not the one that it runs. It takes no older one."""
    fetching: _Count = 0
    """The release that it is fetching or trying."""
    fetched_bytes: _Count = 0
    classifies_at: _Short | None = None
    latency_ms: _Seconds | None = None


class Heartbeat(Message):
    LEAN = True

    probe: bool = False
    """Asks for an Answer. A device sends batches only while it knows that ingest is listening."""
    stopping: bool = False
    time: Annotated[float, Field(ge=-1e11, le=1e11)] | None = None
    """The device's clock, in seconds since 1970."""
    every: _Seconds = HEARTBEAT_SECONDS
    """Seconds to the next, at most."""
    has_key: bool = False
    streams: dict[Name, StreamState] = Field(default={}, max_length=MAX_STREAMS)
    policy: _Count = 0
    refusals: list[Refusal] = Field(default=[], max_length=3 * MAX_STREAMS + 3)
    replies: list[Reply] = Field(default=[], max_length=MAX_REPLIES)
    """To its last requests, oldest first."""
    answering: bool = False
    spooled: _Count = 0
    """Rows that await a receipt."""
    overdue_seconds: _Seconds = 0
    """How long its oldest sealed batch has waited."""
    counts: dict[Name, _Count] = Field(default={}, max_length=64)
    """What the device has lost or given up so far, by reason."""

    def refusal(self, payload_fingerprint: str) -> Refusal | None:
        return next((each for each in self.refusals if each.payload == payload_fingerprint), None)

    def numbers(self, kind: Kind) -> list[int]:
        """Those that it has taken."""
        if kind == "release":
            return [max(state.release, state.highest) for state in self.streams.values()]
        return [self.policy] if kind == "policy" else [reply.number for reply in self.replies]

    def lacks(self, document: Document, payload_fingerprint: str) -> bool:
        """Whether a document that is for this device is worth sending to it."""
        if not self.has_key or self.refusal(payload_fingerprint):
            return False
        if document.kind == "policy":
            return document.number > self.policy
        if document.kind == "request":
            return all(document.number > reply.number for reply in self.replies)
        state = self.streams.get(document.stream or "")
        return state is not None and max(state.release, state.fetching, state.highest - 1) < document.number


class Answer(Message):
    LEAN = True

    pending: bool = False
    """Ingest has something for the device, or wants to hear more. The device probes until that is over."""
    halted: list[int] = Field(default=[], max_length=MAX_STREAMS)
    """Releases that it should stop fetching."""
    wait_seconds: float = Field(default=0, ge=0, le=MAX_WAIT_SECONDS)
    """How long to hold its batches back, so that a fleet that returns at once does not send at once."""


class Fetch(Message):
    """Asks for some pieces of a release's model. The device sets the pace, so it can resume, and keep to a budget."""

    number: _Count
    offset: _Count
    piece_bytes: int = Field(ge=1, le=PART_BYTES)
    pieces: int = Field(ge=1, le=MAX_PIECES)


class Piece(Message):
    """Its body is the bytes of a release's model from `offset` on."""

    number: _Count
    offset: _Count
