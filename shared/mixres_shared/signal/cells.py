"""Moving values between grids. A value stands at the centre of its cell, and cells span the window."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples


def cell_counts(shape: tuple[int, ...], width: int) -> tuple[int, ...]:
    """How many cells of `width` samples cover each axis. The last may reach past the end."""
    return tuple(-(-size // width) for size in shape)


@lru_cache(maxsize=64)
def mirrored(size: int, start: int, stop: int) -> NDArray[np.intp]:
    """Indices `start` to `stop` into an axis of `size` that is mirrored at both ends, as often as needed."""
    position = np.arange(start, stop) % (2 * size)
    return np.minimum(position, 2 * size - 1 - position)


def interpolate(values: Samples, positions: Samples, axis: int) -> Samples:
    """Linear interpolation at fractional indices along one axis, holding the end values."""
    last = values.shape[axis] - 1
    positions = np.clip(positions, 0, last)
    below = positions.astype(np.intp)
    weight = (positions - below).reshape(-1, *[1] * (values.ndim - 1 - axis))
    low, high = values.take(below, axis), values.take(np.minimum(below + 1, last), axis)
    result: Samples = low + weight * (high - low)
    return result


def spread_cells(values: Samples, shape: tuple[int, ...], width: float) -> Samples:
    """Values of cells `width` samples wide, moved onto as many equal cells that span `shape` exactly."""
    for axis, size in enumerate(shape, start=1):
        count = values.shape[axis]
        if count * width != size:
            values = interpolate(values, (np.arange(count) + 0.5) * size / (count * width) - 0.5, axis)
    return values


def overlaps(fine_edges: Samples, coarse_edges: Samples) -> Samples:
    """[fine, coarse]: the length that each pair of cells shares."""
    start = np.maximum(fine_edges[:-1, None], coarse_edges[None, :-1])
    stop = np.minimum(fine_edges[1:, None], coarse_edges[None, 1:])
    shared: Samples = np.maximum(stop - start, 0.0)
    return shared
