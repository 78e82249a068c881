"""The small messages that steer delivery: receipts, heartbeats and ingest's answers to them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from mixres_shared.names import Name
from mixres_shared.wire.message import Digest, Message

MAX_STREAMS = 32
MAX_WAIT_SECONDS = 1800
Reason = Annotated[str, Field(max_length=500)]


class Receipt(Message):
    """Ingest's answer to a batch. It leaves out what it could not read of a bad one."""

    status: Literal["stored", "retry", "rejected"]
    batch: Digest | None = None
    epoch: str | None = None
    number: int | None = None
    reason: Reason | None = None


class Refusal(BaseModel):
    number: int
    reason: Reason


class Heartbeat(Message):
    probe: bool = False
    """Asks for an Answer. A device sends batches only while it knows that ingest is listening."""
    releases: dict[Name, int] = Field(default={}, max_length=MAX_STREAMS)
    """For each stream, the number of the release that the device runs; 0 for none."""
    refusals: dict[Name, Refusal] = Field(default={}, max_length=MAX_STREAMS)
    """For each stream, the last release that the device refused."""
    spooled: int = Field(default=0, ge=0)
    """Rows that await a receipt."""
    counts: dict[Name, int] = Field(default={}, max_length=64)
    """What the device has lost or given up so far, by reason."""

    def lacks(self, stream: str, number: int) -> bool:
        """Whether that release is worth sending to the device."""
        refusal = self.refusals.get(stream)
        return number > self.releases.get(stream, number) and not (refusal and refusal.number == number)


class Answer(Message):
    releases: dict[Name, int] = Field(default={}, max_length=MAX_STREAMS)
    """For each stream of the heartbeat, the number of the release that the device should run."""
    wait_seconds: float = Field(default=0, ge=0, le=MAX_WAIT_SECONDS)
    """How long to hold its batches back, so that a fleet that returns at once does not send at once."""
