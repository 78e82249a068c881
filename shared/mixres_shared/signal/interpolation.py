"""Anti-aliased resampling of a whole window, to more samples or to fewer."""

import math

import numpy as np
import soxr

from mixres_shared.signal.cells import mirrored
from mixres_shared.stream import Samples

_MARGIN_CELLS = 32
"""Mirrored cells of the coarser grid at each end, so that the filter does not see the window as a step."""


def resample(values: Samples, shape: tuple[int, ...]) -> Samples:
    """[channels, *any shape] to [channels, *shape], over the same span and with no delay."""
    for axis, count in enumerate(shape, start=1):
        if values.shape[axis] != count:
            lines = np.moveaxis(values, axis, 0)
            resampled = _resample_columns(lines.reshape(len(lines), -1), count)
            values = np.moveaxis(resampled.reshape(count, *lines.shape[1:]), 0, axis)
    return values


def _resample_columns(columns: Samples, count: int) -> Samples:
    size = len(columns)
    ratio = size / count
    # soxr puts output k at input position k × ratio, while the centre of cell k is at (k + ½) × ratio − ½.
    # So choose margins, before the input and before the output, whose mismatch makes up the difference.
    skips = math.ceil(_MARGIN_CELLS * max(1.0, 1 / ratio)) + np.arange(math.ceil(4 * max(1.0, 1 / ratio)))
    margins = (skips - 0.5) * ratio + 0.5
    # Up to half a sample is left. Ties go early one way and late the other, so that a round trip cancels it.
    best = np.abs(margins - np.rint(margins) + math.copysign(1e-6, ratio - 1)).argmin()
    skip, margin = int(skips[best]), round(margins[best])
    extended = columns[mirrored(size, -margin, size + margin + math.ceil(2 * ratio))]
    # soxr filters in single precision, so an offset is kept out of its way.
    offset = columns.mean(axis=0)
    resampled: Samples = soxr.resample(extended - offset, size, count)[skip : skip + count] + offset
    return resampled
