"""The ways to send a stream that a plan chooses among."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.methods.pool import Pool
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.signal.quantisers.cosine import Cosine
from mixres_shared.signal.quantisers.uniform import Bits, Quantiser, Step
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution
from mixres_shared.stream import Stream

SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_GRID_SIDES = (32, 24, 16, 12, 8, 6, 4)
_MOST_SIZES = 6
_FEWEST_VALUES = 4
_BITS = tuple(map(Bits, (3, 2, 4, 5)))
_STEP_FACTORS = (2, 1.4, 1, 0.7, 0.45, 0.2)
_DECIBELS = tuple(map(Step, (5.0, 3.0, 8.0, 12.0)))

Ladder = list[Resolution]
"""One method with one quantiser at each size, or at one size with each step of `dct`."""
Family = list[Ladder]
"""One method with each quantiser, the usual one first."""


class Option(NamedTuple):
    resolution: Resolution
    full_share: float = 0.0


WHOLE = Option(FULL)


def as_options(resolutions: Iterable[Resolution], full_share: float | None) -> list[Option]:
    return [WHOLE if each == FULL else Option(each, full_share or 0.0) for each in resolutions]


def families(stream: Stream) -> list[Family]:
    """The usual method for such a stream comes first."""
    deepest = int(math.log2(max(1, min(stream.shape) / _FEWEST_VALUES)))
    levels = range(deepest, 0, -max(1, math.ceil(deepest / _MOST_SIZES)))
    rate, statistic = stream.rate_hz or max(stream.shape), "rms" if stream.kind == "audio" else "mean"
    found = [
        _family((Wavelet("db2", level) for level in levels), _BITS),
        _family((Lowpass(round(rate / 2**level, 6)) for level in levels if rate / 2**level > 1e-4), _BITS),
        _family((Pool(statistic, 2**level) for level in levels), _BITS),
    ]
    if stream.rate_hz:
        bands, frames = FrontEnd.of(stream, "spectrum").shape
        grids = (Bands(min(side, bands), min(side, frames)) for side in _GRID_SIDES)
        smaller = (each for each in grids if 2 * each.bands * each.frames <= stream.shape[0])
        found.insert(0 if stream.kind == "audio" else len(found), _family(smaller, _DECIBELS))
    usual = default_resolution(stream)
    if isinstance(usual.quantiser, Cosine) and math.prod(usual.shape(stream)) < stream.shape[0]:
        steps = [Cosine(round(usual.quantiser.deviations * factor, 2)) for factor in _STEP_FACTORS]
        found.insert(
            0, [[Resolution(method, step) for step in steps] for method in (usual.method, usual.method.halved())]
        )
    # A window may be too short for all of those, and then only its precision can go.
    return [each for each in found if each[0]] or [_family([FULL.method], _BITS)]


def _family(methods: Iterable[Method], quantisers: Sequence[Quantiser]) -> Family:
    sizes = list(dict.fromkeys(methods))
    return [[Resolution(method, quantiser) for method in sizes] for quantiser in quantisers]
