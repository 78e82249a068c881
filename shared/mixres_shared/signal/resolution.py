"""A resolution, `method[:size][@quantiser]`, and the summaries that it makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from mixres_shared.errors import MixresError
from mixres_shared.signal.methods import METHODS
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.methods.method import Full, Method
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.signal.quantisers import parse_quantiser
from mixres_shared.signal.quantisers.cosine import Cosine
from mixres_shared.signal.quantisers.quantiser import Quantised, Quantiser
from mixres_shared.signal.quantisers.uniform import Bits, Exact
from mixres_shared.stream import MAX_WINDOW_VALUES, Origin, Samples, Stream, Window

_GROUP_VALUES = 2**15
"""Enough to spread the cost of a call, and few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Resolution:
    method: Method
    quantiser: Quantiser

    def __str__(self) -> str:
        """The filled-in form, whose meaning never changes."""
        return self._text

    @cached_property
    def _text(self) -> str:
        return "full" if self == FULL else f"{self.method}@{self.quantiser}"

    def shape(self, stream: Stream) -> tuple[int, ...]:
        """One channel's shape in a summary. Raises MixresError if the resolution does not suit the stream."""
        try:
            shape = self.method.shape(stream)
            if len(stream.channels) * math.prod(shape) > MAX_WINDOW_VALUES:
                raise MixresError(f"a summary may hold {MAX_WINDOW_VALUES:,} values at most")
        except MixresError as error:
            raise MixresError(f"{self.method} does not suit the stream '{stream.name}': {error}.") from None
        return shape

    def fineness(self, stream: Stream) -> tuple[bool, int]:
        """A key that sorts resolutions from the coarsest to the finest."""
        return (self == FULL, math.prod(self.shape(stream)))

    def summarise(self, windows: Sequence[Window], stream: Stream) -> list["Summary"]:
        """Each window at this resolution, or at its sensor's own rate if that is lower."""
        summaries = []
        channels = len(stream.channels)
        most = max(1, _GROUP_VALUES // (channels * math.prod(stream.shape)))
        for rate_hz, alike in groupby(windows, lambda window: window.source_rate_hz):
            resolution = self._no_finer_than(rate_hz, stream) if rate_hz else self
            while group := list(islice(alike, most)):
                # Channels are reduced independently, so many windows can pass as one with many channels.
                samples = np.concatenate([each.samples for each in group]) if len(group) > 1 else group[0].samples
                coded = resolution.encode(resolution.method.reduce(samples, stream), channels)
                summaries += [Summary(each.origin, resolution, own) for each, own in zip(group, coded, strict=True)]
        return summaries

    def encode(self, values: Samples, channels: int) -> list[Quantised]:
        """Quantise some windows that the method has reduced, [windows × channels, *shape], into one result each."""
        return self.quantiser.encode(values, channels, self.method.floor)

    def decode(self, quantised: Quantised, shape: Sequence[int]) -> Samples:
        """Return a window's values, [channels, *shape], where `shape` is one channel's at this resolution."""
        return self.quantiser.decode(quantised, tuple(shape), self.method.floor)

    def coarser(self, stream: Stream) -> "Resolution":
        """One with half the values or fewer, or this one if there is none."""
        if isinstance(self.method, Full):
            return default_resolution(stream)
        halved = Resolution(self.method.halved(), self.quantiser)
        try:
            return halved if halved.shape(stream) != self.shape(stream) else self
        except MixresError:
            return self

    def _no_finer_than(self, rate_hz: float, stream: Stream) -> "Resolution":
        slower = Lowpass(round(rate_hz, 6))
        if self.method.views(stream)[0] == "waveform" and slower.shape(stream) < self.method.shape(stream):
            return Resolution(slower, Bits(16) if self.quantiser == Exact() else self.quantiser)
        return self


@dataclass(frozen=True, slots=True)
class Summary:
    origin: Origin
    resolution: Resolution
    quantised: Quantised

    def values(self, stream: Stream) -> Samples:
        """[channels, *resolution.shape(stream)]"""
        return self.resolution.decode(self.quantised, self.resolution.shape(stream))


FULL = Resolution(Full(), Exact())


@lru_cache(maxsize=256)
def parse_resolution(text: str) -> Resolution:
    """Read a resolution and fill in its defaults."""
    body, at, quantiser = text.strip().lower().partition("@")
    name, _, size = body.partition(":")
    known = next((method for method in METHODS if method.name == name), None)
    method = known.parse(size) if known else None
    if method is None:
        examples = ", ".join(method.example for method in ([known] if known else METHODS))
        raise MixresError(f"Unknown resolution {text[:80]!r}. Write it like {examples}.")
    try:
        return Resolution(method, parse_quantiser(quantiser) if at else method.default_quantiser)
    except MixresError as error:
        raise MixresError(f"The resolution {text[:80]!r} has an {error}.") from None


ResolutionText = Annotated[str, AfterValidator(lambda text: str(parse_resolution(text)))]
"""Any spelling, held in its filled-in form."""


def default_resolution(stream: Stream) -> Resolution:
    """A resolution that suits the stream, for users who name none."""
    if stream.kind != "audio" and min(stream.shape) < 16:
        return FULL
    if stream.kind == "image":
        return parse_resolution("wavelet:db2/1")
    method: Method = Bands.of_view(stream) if stream.kind == "audio" else Wavelet("db2", 2)
    deviations, values = (2.4, 1024) if stream.kind == "audio" else (3.2, 32)
    # Among fewer values a coefficient cannot stand as far out, so the step shrinks with them.
    shrinking = math.sqrt(min(1, math.prod(method.shape(stream)) / values))
    return Resolution(method, Cosine(round(deviations * shrinking, 2)))
