"""The definition of a stream, and the windows that are cut from it."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from mixres_shared.names import Name

Samples = NDArray[np.float64]
"""An array of shape [channels, samples], or [channels, height, width] for an image."""

Kind = Literal["sensor", "audio", "image"]
View = Literal["waveform", "spectrum"]
"""What a model reads: samples or pixels (`waveform`), or log band energies (`spectrum`)."""

MAX_CHANNELS = 256
MAX_WINDOW_VALUES = 2**22
MAX_TEXT_LENGTH = 256
"""The most characters in a label, a subject, a channel's name, or a field's name or value."""
_CARRIES_SPEECH_HZ = 1000

Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


class Stream(BaseModel):
    """A named signal, and the shape of its windows."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    kind: Kind
    channels: tuple[Text, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    units: tuple[Text, ...] = ()
    """Each channel's unit, or an empty tuple if none is known."""
    rate_hz: float | None = Field(default=None, gt=0, le=1e7)
    shape: tuple[Annotated[int, Field(ge=1)], ...]
    """A window's size along each axis: (samples,), or (height, width)."""
    hop: Annotated[int, Field(ge=1, lt=2**62)] | None = Field(default=None, exclude_if=lambda hop: hop is None)
    """The samples from one window's start to the next. None means that windows follow each other without overlap."""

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
        """The duration of a window, which is zero for images."""
        return self.shape[0] / self.rate_hz if self.rate_hz else 0.0

    @property
    def hop_seconds(self) -> float:
        """The time from one window's start to the next, which is zero for images."""
        return self.hop / self.rate_hz if self.hop and self.rate_hz else self.window_seconds

    @property
    def may_hold_speech(self) -> bool:
        """Whether the stream is sound, or fast enough to carry sound, whatever its source calls it."""
        return self.kind == "audio" or (self.rate_hz or 0) >= _CARRIES_SPEECH_HZ

    @property
    def default_view(self) -> View:
        """The view that models read unless told otherwise: the spectrum for audio, else the waveform."""
        return "spectrum" if self.kind == "audio" else "waveform"

    @property
    def form(self) -> str:
        """The definition as JSON, without its units and its hop. Streams that match have the same form."""
        return self.model_dump_json(exclude={"units", "hop"})

    def matches(self, other: "Stream") -> bool:
        """Return whether windows of the two streams can be mixed.

        Their hops may differ, and units count only where both state them.
        """
        same_units = all(a == b for a, b in zip(self.units, other.units, strict=False) if a and b)
        return same_units and self.form == other.form

    def __str__(self) -> str:
        channels = ", ".join(self.channels)
        if self.rate_hz is None:
            return f"images of {self.shape[0]}×{self.shape[1]} ({channels})"
        units = f" in {', '.join(dict.fromkeys(filter(None, self.units)))}" if any(self.units) else ""
        hop = f" every {self.hop_seconds:g} s" if self.hop else ""
        return f"{channels}{units} at {self.rate_hz:g} Hz, in windows of {self.window_seconds:g} s{hop}"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a window comes from and what is known of it. Summaries and predictions carry it along."""

    recording: int
    """A signed 64-bit id: the start of a file's digest, or random for a live capture."""
    start: int
    """The index of the window's first sample in its recording."""
    length: int
    """The number of real samples in each channel, or of pixels in an image. The rest of the window is padding."""
    time_us: int | None = None
    """The first sample's time in microseconds since 1970 UTC, when known."""
    subject: str | None = None
    """The person or site that was recorded. None means that the device is the subject."""
    label: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    """The fields of the recording's path, other than the subject and the label."""
    missing: int = 0
    """How many values the source lacked. Each was filled with its channel's previous value."""
    clipped: int = 0
    """How many values lay at the limit of the sensor's range."""


@dataclass(frozen=True, slots=True)
class Window:
    """A fixed duration of a recording, or one image, at full resolution."""

    origin: Origin
    samples: Samples
    """The values, of shape [channels, *stream.shape]. All are finite, and a short window is padded."""
    source_rate_hz: float | None = None
    """The sensor's rate if it was below the stream's, in which case `samples` have been upsampled."""
