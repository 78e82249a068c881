"""Turns a window or a summary into a model's input. The device and the trainer both use it, so they cannot differ."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from mixres_shared.signal.interpolation import resample
from mixres_shared.signal.methods.bands import FLOOR_DB, HOPS_PER_FFT, SILENCE_DB, Bands, fft_size
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.resolution import FULL, Resolution
from mixres_shared.stream import Origin, Samples, Stream, View, Window


class Spectrum(BaseModel):
    """The parameters of the spectrum view, as a model's card records them.

    Only `bands` and `frames` can be chosen. The others are recorded so that other programs can compute the same view.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    bands: int = Field(ge=1)
    frames: int = Field(ge=1)
    fft_size: int
    hop: int
    floor_db: float = FLOOR_DB
    silence_db: float = SILENCE_DB
    taper: Literal["hann"] = "hann"
    scale: Literal["mel"] = "mel"


class FrontEnd(BaseModel):
    """The steps from a stream's values to a model's input. Without a `spectrum`, the model reads the waveform."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    stream: Stream
    spectrum: Spectrum | None = None

    @classmethod
    def of(cls, stream: Stream, view: View, most: tuple[int, int] | None = None) -> Self:
        """Return the front end for this view of the stream. A spectrum has at `most` so many bands and frames."""
        if view == "waveform":
            return cls(stream=stream)
        size, grid = fft_size(stream), Bands.up_to(*most, stream) if most else Bands.usual(stream)
        spectrum = Spectrum(bands=grid.bands, frames=grid.frames, fft_size=size, hop=size // HOPS_PER_FFT)
        return cls(stream=stream, spectrum=spectrum)

    @property
    def view(self) -> View:
        """The view that this front end produces."""
        return "spectrum" if self.spectrum else "waveform"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one channel of the model's input at full resolution."""
        return (self.spectrum.bands, self.spectrum.frames) if self.spectrum else self.stream.shape

    def size(self, resolution: Resolution) -> tuple[int, ...]:
        """Return the shape of one channel of the model's input at a resolution that can feed this view."""
        is_in_view = resolution.method.views(self.stream)[0] == self.view
        return resolution.shape(self.stream) if is_in_view else self.shape

    def at(self, resolution: Resolution, samples: Samples) -> NDArray[np.float32]:
        """Summarise a window's samples at the resolution, and return the model's input for that summary."""
        if resolution != FULL:
            (summary,) = resolution.summarise([Window(Origin(0, 0, 1), samples)], self.stream)
            samples = summary.values(self.stream)
        return self(samples, resolution.method)

    def __call__(self, values: Samples, method: Method) -> NDArray[np.float32]:
        """Return the model's input, [channels, ...], for one window's values as the method has reduced them."""
        values = method.spread(values, self.stream)
        if self.spectrum and method.views(self.stream)[0] == "waveform":
            grid = Bands(self.spectrum.bands, self.spectrum.frames)
            values = grid.reduce(resample(values, self.stream.shape), self.stream)
        return values.astype(np.float32)
