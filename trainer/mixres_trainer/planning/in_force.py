"""The policy that a fleet has already. What a plan's file does not name stays as it is."""

from dataclasses import dataclass
from typing import Self

from mixres_ingest import Fleet
from mixres_shared.amounts import parse_budget, parse_seconds
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_trainer.data.opening import Data
from mixres_trainer.planning.figures import Candidate
from mixres_trainer.trials.traffic import DAY


@dataclass(frozen=True)
class InForce:
    budget: str | None
    batch_delay_seconds: float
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
        return cls(budget, parse_seconds(delay) if delay else BATCH_DELAY_SECONDS, stream in common, len(devices))

    def caveats(self, chosen: Candidate, *, sets_budget: bool) -> list[str]:
        found = []
        if self.budget and not sets_budget:
            budget = parse_budget(self.budget)
            if chosen.bytes_per_day > budget["bytes"] * DAY / budget["seconds"]:
                found.append(
                    f"That is more than the budget in force, which stays. Plan with --budget {self.budget}, "
                    "or lift it: ingest policy --budget none"
                )
        if self.own_devices:
            found.append(f"Settings for single devices outrank the plan; `ingest policy` lists the {self.own_devices}.")
        return found
