"""Whether a summary is no finer than a limit, and how one that is finer can be brought within it."""

from enum import IntEnum

import numpy as np

from mixres_shared.signal.interpolation import resample
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.methods.method import Full, Method
from mixres_shared.signal.methods.pool import Pool
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.signal.quantisers.uniform import Exact
from mixres_shared.signal.resolution import FULL, Resolution, Summary
from mixres_shared.stream import Samples, Stream


class Route(IntEnum):
    """The ways to bring a summary within a limit, from the most faithful to the least."""

    KEEP = 0
    FROM_SAMPLES = 1
    """It has every sample, so it is reduced as a device would."""
    REQUANTISE = 2
    """Its method is within the limit's, and its quantiser may be finer."""
    FROM_SUMMARY = 3
    """The limit's values follow from its own."""


def is_within(method: Method, limit: Method, stream: Stream) -> bool:
    """Return whether a method keeps no more than the limit does. Methods of two families cannot be compared."""
    if isinstance(limit, Full):
        return True
    sizes = zip(method.shape(stream), limit.shape(stream), strict=True)
    return method.family == limit.family and all(size <= most for size, most in sizes)


def find_route(resolution: Resolution, limit: Resolution, stream: Stream) -> Route | None:
    """Return how summaries at a resolution can be brought within a limit, or None if they cannot."""
    own, most = resolution.quantiser, limit.quantiser
    is_alike = type(own) is type(most) and getattr(own, "codebook", None) == getattr(most, "codebook", None)
    is_coarser = most == Exact() or (is_alike and own.precision() <= most.precision())
    if (fits := is_within(resolution.method, limit.method, stream)) and is_coarser:
        return Route.KEEP
    if fits and resolution != FULL:
        return Route.REQUANTISE
    if isinstance(resolution.method, Full):
        return Route.FROM_SAMPLES
    return Route.FROM_SUMMARY if _follows(limit.method, resolution.method, stream) else None


def coarsen(summary: Summary, route: Route, limit: Resolution, stream: Stream) -> Summary:
    """Bring a summary within a limit, by the route that `find_route` has given."""
    if route is Route.KEEP:
        return summary
    values, method = summary.values(stream), summary.resolution.method
    if route is Route.REQUANTISE:
        limit = Resolution(method, limit.quantiser)
    else:
        values = _reduce(values, method, limit.method, stream)
    (quantised,) = limit.encode(values, len(stream.channels))
    # Quantisers of two kinds can be compared only by the steps that they take in this very window.
    own, most = (each.quantiser.least_step(each.shape(stream)) for each in (summary.resolution, limit))
    if route is Route.REQUANTISE and (own * summary.quantised.steps >= most * quantised.steps).all():
        return summary
    return Summary(summary.origin, limit, quantised)


def _follows(coarse: Method, fine: Method, stream: Stream) -> bool:
    """Return whether one method's values can be computed from those of a finer one."""
    if not is_within(coarse, fine, stream):
        return False
    if isinstance(fine, Pool) and isinstance(coarse, Pool):
        return fine.statistic != "minmax" and coarse.width % fine.width == 0
    if isinstance(fine, Bands) and isinstance(coarse, Bands):
        return fine.bands % coarse.bands == fine.frames % coarse.frames == 0
    return isinstance(fine, Wavelet | Lowpass)


def _reduce(values: Samples, fine: Method, coarse: Method, stream: Stream) -> Samples:
    """Compute one method's values from the samples, or from those of a finer method from which they follow."""
    if isinstance(fine, Bands) and isinstance(coarse, Bands):
        cells = values.reshape(len(values), coarse.bands, fine.bands // coarse.bands, coarse.frames, -1)
        decibels: Samples = 10 * np.log10((10 ** (cells / 10)).mean(axis=(2, 4)))
        return decibels
    if isinstance(fine, Pool):
        for axis, size in enumerate(stream.shape, start=1):
            values = values.take(np.arange(size) // fine.width, axis)
    elif not isinstance(fine, Full):
        values = resample(fine.spread(values, stream), stream.shape)
    return coarse.reduce(values, stream)
