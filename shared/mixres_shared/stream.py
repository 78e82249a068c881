"""Streams, and the windows that are cut from them."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from mixres_shared.names import Name

Samples = NDArray[np.float64]
"""[channels, samples], or [channels, height, width]."""

Kind = Literal["sensor", "audio", "image"]
View = Literal["waveform", "spectrum"]

MAX_CHANNELS = 256
MAX_WINDOW_VALUES = 2**22
MAX_TEXT_LENGTH = 256
"""Of a label, a subject, a channel's name, and a field's name or value."""

Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


class Stream(BaseModel):
    """A named signal, and the shape of its windows."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    kind: Kind
    channels: tuple[Text, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    units: tuple[Text, ...] = ()
    """One a channel, or none at all."""
    rate_hz: float | None = Field(default=None, gt=0, le=1e7)
    shape: tuple[Annotated[int, Field(ge=1)], ...]
    """A window's size along each axis: (samples,), or (height, width)."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        is_image = self.kind == "image"
        if len(self.shape) != (2 if is_image else 1) or is_image != (self.rate_hz is None):
            raise ValueError("images have two axes and no rate; other streams have one axis and a rate")
        if len(set(self.channels)) != len(self.channels):
            raise ValueError("two channels have the same name")
        if self.units and len(self.units) != len(self.channels):
            raise ValueError("give one unit for each channel, or none")
        if len(self.channels) * math.prod(self.shape) > MAX_WINDOW_VALUES:
            raise ValueError(f"a window may hold {MAX_WINDOW_VALUES:,} values at most; use a shorter one")
        return self

    @property
    def window_seconds(self) -> float:
        """Zero for images."""
        return self.shape[0] / self.rate_hz if self.rate_hz else 0.0

    @property
    def default_view(self) -> View:
        return "spectrum" if self.kind == "audio" else "waveform"

    def matches(self, other: "Stream") -> bool:
        """Whether windows of the two can be mixed. Units count only where both state them."""
        same_units = all(a == b for a, b in zip(self.units, other.units, strict=False) if a and b)
        return same_units and self.model_dump(exclude={"units"}) == other.model_dump(exclude={"units"})

    def __str__(self) -> str:
        channels = ", ".join(self.channels)
        if self.rate_hz is None:
            return f"images of {self.shape[0]}×{self.shape[1]} ({channels})"
        units = f" in {', '.join(dict.fromkeys(filter(None, self.units)))}" if any(self.units) else ""
        return f"{channels}{units} at {self.rate_hz:g} Hz, in windows of {self.window_seconds:g} s"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a window comes from and what is known of it. Summaries and predictions carry it along."""

    recording: int
    """A signed 64-bit id: the start of a file's digest, or random for a live capture."""
    start: int
    """The index of the window's first sample in its recording."""
    length: int
    """Real samples a channel (pixels, for an image). The rest of the window is padding."""
    time_us: int | None = None
    """The first sample's time in microseconds since 1970 UTC, when known."""
    subject: str | None = None
    """None stands for the device."""
    label: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    """The other fields of the recording's path."""
    missing: int = 0
    """Values that the source lacked, and that repeat the channel's last one."""
    clipped: int = 0
    """Values at the limit of the sensor's range."""


@dataclass(frozen=True, slots=True)
class Window:
    origin: Origin
    samples: Samples
    """Finite, and padded to the stream's shape."""
    source_rate_hz: float | None = None
    """Set when the sensor was slower than the stream, so that `samples` hold less than they seem to."""
