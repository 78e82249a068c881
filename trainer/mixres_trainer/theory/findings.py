"""What `trainer influence` finds, as its JSON holds it."""

import pyarrow as pa
from pydantic import ConfigDict, Field, SkipValidation

from mixres_trainer.evaluation.metrics import Figures
from mixres_trainer.theory.influence import Influence


class Group(Figures):
    """Means over some windows, in nats. Ratios are of means, and None where infinite."""

    windows: int
    high: float
    low: float
    ratio: float | None
    variance_ratio: float | None
    ratio_lower: float | None
    ratio_upper: float | None
    difference: float
    high_loss: float
    low_loss: float


class Comparison(Group):
    """Of full resolution with another."""

    resolution: str
    window_bytes: float
    shares: dict[str, float | None]
    """Of the windows for which each bound holds."""
    per_class: dict[str, Group]
    per_subject: dict[str, Group]


class Study(Figures):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    stream: str
    store_version: str | None
    test_split: str
    draws: int
    full_window_bytes: float
    resolutions: list[Comparison]
    caveats: list[str]
    table: pa.Table = Field(exclude=True, repr=False)
    """The windows, in the order of `per_window`'s entries."""
    per_window: SkipValidation[dict[str, Influence]] = Field(exclude=True, repr=False)
    """By resolution."""
