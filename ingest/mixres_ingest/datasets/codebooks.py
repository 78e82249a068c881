"""Fitting a codebook to what the store holds of a stream, which needs no labels and no model."""

import math

import numpy as np

from mixres_ingest.datasets.dataset import Dataset
from mixres_shared.signal.methods.method import Full
from mixres_shared.signal.resolution import Resolution, parse_resolution

_MOST_WINDOWS, _MOST_VALUES, _FEWEST_WINDOWS = 1000, 2**23, 10


def fitted_to(dataset: Dataset, resolution: Resolution) -> Resolution | None:
    """Return a resolution with a codebook for the dataset's windows, or None if too few of them can teach one.

    A window can if it has every sample, however those are rounded, or if it is stored by the resolution's own method.
    """
    stream, method = dataset.stream, resolution.method
    sample = dataset.sample(_MOST_WINDOWS)
    stored = [parse_resolution(text).method for text in sample.table["resolution"].to_pylist()]
    rows = np.flatnonzero([each in (method, Full()) for each in stored])
    if len(rows) < _FEWEST_WINDOWS:
        return None
    most = max(_FEWEST_WINDOWS, _MOST_VALUES // (len(stream.channels) * math.prod(resolution.shape(stream))))
    values = {
        row: own if stored[row] == method else method.reduce(own, stream)
        for row, own in sample.values(rows[:: math.ceil(len(rows) / most)])
    }
    return resolution.fitted_to(np.stack([values[row] for row in sorted(values)]))
