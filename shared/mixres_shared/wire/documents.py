"""A policy's content: what a device sends, and how many bytes it may spend."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from mixres_shared.errors import MixresError
from mixres_shared.names import Name
from mixres_shared.signal.resolution import ResolutionText
from mixres_shared.wire.batch import BATCH_TARGET_BYTES
from mixres_shared.wire.control import MAX_STREAMS
from mixres_shared.wire.signed import Content

LEAST_BUDGET_BYTES = 10_000
LEAST_DAILY_BYTES = 20_000
"""MQTT's pings alone take 5,760."""
_DAY = 86_400
_BATCH_SHARE = 0.1
"""Of a budget. A batch is sent again whole, so this bounds what one cut can waste."""


class Budget(Content):
    bytes: int = Field(lt=2**53)
    seconds: float

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if not 1 <= self.seconds <= 366 * _DAY:
            raise MixresError("a budget's period is between a second and a year")
        if self.bytes < LEAST_BUDGET_BYTES or self.bytes * _DAY < LEAST_DAILY_BYTES * self.seconds:
            raise MixresError(
                f"a budget is at least {LEAST_BUDGET_BYTES:,} bytes a period and {LEAST_DAILY_BYTES:,} a day, "
                "as staying connected takes some"
            )
        return self


def batch_target_bytes(budget: Budget | None) -> float:
    return min(BATCH_TARGET_BYTES, _BATCH_SHARE * budget.bytes) if budget else BATCH_TARGET_BYTES


class DutyCycle(Content):
    on_seconds: float
    period_seconds: float

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if not 0 < self.on_seconds <= self.period_seconds:
            raise MixresError("a duty cycle's time on is above zero, and no longer than its period")
        return self


class StreamPolicy(Content):
    """What is left out stays as the device's config has it."""

    resolution: ResolutionText | None = None
    full_share: Annotated[float, Field(ge=0, le=1)] | None = None
    duty_cycle: DutyCycle | None = None
    summaries: bool | None = None
    """False sends predictions alone."""


class Policy(StreamPolicy):
    """Its own keys of a stream's are for all streams, unless `streams` has others."""

    budget: Budget | None = None
    batch_delay_seconds: Annotated[float, Field(gt=0, le=7 * _DAY)] | None = None
    streams: dict[Name, StreamPolicy] = Field(default={}, max_length=MAX_STREAMS)

    def of_stream(self, name: str) -> StreamPolicy:
        own = self.streams.get(name, StreamPolicy()).model_dump(exclude_none=True)
        return StreamPolicy(**self.model_dump(include=set(StreamPolicy.model_fields)) | own)
