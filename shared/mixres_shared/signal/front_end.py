"""From a window or a summary to what a model reads. The device and the trainer both come through here."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from mixres_shared.signal.interpolation import resample
from mixres_shared.signal.methods import bands
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.resolution import FULL, Resolution
from mixres_shared.stream import Origin, Samples, Stream, View, Window


class Spectrum(BaseModel):
    """Every parameter of the spectrum view. Only the grid is a choice; the rest is for other clients to read."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bands: int = Field(ge=1)
    frames: int = Field(ge=1)
    fft_size: int
    hop: int
    floor_db: float
    silence_db: float
    taper: Literal["hann"] = "hann"
    scale: Literal["mel"] = "mel"


class FrontEnd(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    stream: Stream
    spectrum: Spectrum | None = None

    @classmethod
    def of(cls, stream: Stream, view: View) -> Self:
        if view == "waveform":
            return cls(stream=stream)
        size, grid = bands.fft_size(stream), bands.Bands.of_view(stream)
        spectrum = Spectrum(
            bands=grid.bands,
            frames=grid.frames,
            fft_size=size,
            hop=size // bands.HOPS_PER_FFT,
            floor_db=bands.FLOOR_DB,
            silence_db=bands.SILENCE_DB,
        )
        return cls(stream=stream, spectrum=spectrum)

    @property
    def view(self) -> View:
        return "spectrum" if self.spectrum else "waveform"

    @property
    def shape(self) -> tuple[int, ...]:
        """One channel's shape in this view, at full resolution."""
        return (self.spectrum.bands, self.spectrum.frames) if self.spectrum else self.stream.shape

    def size(self, resolution: Resolution) -> tuple[int, ...]:
        """One channel's shape in this view, at a resolution that can feed it."""
        is_in_view = resolution.method.views(self.stream)[0] == self.view
        return resolution.shape(self.stream) if is_in_view else self.shape

    def at(self, resolution: Resolution, samples: Samples) -> NDArray[np.float32]:
        """One model input from a whole window, with all that a summary at that resolution would lose."""
        if resolution != FULL:
            (summary,) = resolution.summarise([Window(Origin(0, 0, 1), samples)], self.stream)
            samples = summary.values(self.stream)
        return self(samples, resolution.method)

    def __call__(self, values: Samples, method: Method) -> NDArray[np.float32]:
        """One model input, [channels, ...], from values reduced by a method that can feed this view."""
        values = method.spread(values, self.stream)
        if self.spectrum and method.views(self.stream)[0] == "waveform":
            grid = bands.Bands(self.spectrum.bands, self.spectrum.frames)
            values = grid.reduce(resample(values, self.stream.shape), self.stream)
        return values.astype(np.float32)
