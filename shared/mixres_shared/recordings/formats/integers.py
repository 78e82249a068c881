"""Integers of three bytes, which BDF and WFDB store and numpy has no type for."""

import numpy as np
from numpy.typing import NDArray


def int24(octets: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return the signed little-endian integers in these bytes, as a flat array. Spare bytes at the end are dropped."""
    triples = octets.ravel()[: octets.size // 3 * 3].reshape(-1, 3)
    numbers: NDArray[np.int32] = np.pad(triples, ((0, 0), (1, 0))).view("<i4").ravel() >> 8
    return numbers
