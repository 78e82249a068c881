"""The policy that a fleet has already. What a plan's file does not name stays as it is."""

from dataclasses import dataclass
from typing import Self

from mixres_ingest import Fleet
from mixres_shared.amounts import parse_seconds
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_trainer.runs.origin import Data


@dataclass(frozen=True)
class InForce:
    budget: str | None
    batch_delay_seconds: float
    duty_share: float
    """The share of the time that the stream's duty cycle keeps; 1 without one."""
    names_stream: bool
    """Whether the stream has settings of its own, which would outrank any for all streams."""
    own_devices: int
    """Those with settings of their own."""

    @classmethod
    def of(cls, data: Data, stream: str) -> Self:
        policies = data.policies() if isinstance(data, Fleet) else []
        common = {each["stream"]: each for each in policies if each["device"] is None}
        budget, delay = (common.get(None, {}).get(key) for key in ("budget", "batch_delay"))
        devices = {each["device"] for each in policies} - {None}
        on, period = map(
            parse_seconds, (common.get(stream, common.get(None, {})).get("duty_cycle") or "1/1").split("/")
        )
        delay_seconds = parse_seconds(delay) if delay else BATCH_DELAY_SECONDS
        return cls(budget, delay_seconds, on / period, stream in common, len(devices))

    def caveats(self) -> list[str]:
        if not self.own_devices:
            return []
        return [f"Settings for single devices outrank the plan; `ingest policy` lists the {self.own_devices}."]
