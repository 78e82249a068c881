"""The levels of a cosine quantiser, and the run-length codes in which a summary holds them.

Most levels are zero, so a code stands for a run of zeros and the level after it. docs/protocol.md has the layout.
"""

import math
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.entropy import Integers, bit_lengths, unzigzag, zigzag

Codes = NDArray[np.int32]
_RUN_LIMIT = 16
_NEXT_CHANNEL, _CORRECTIONS = 0, 1


class Layout(NamedTuple):
    """What the codes of a stream's windows describe at one resolution."""

    channels: int
    shape: tuple[int, ...]
    has_frames: bool
    """Whether each channel says how much of its last axis is coded. Otherwise all of it is."""


class Levels(NamedTuple):
    """Some windows' rounded values, with one row for each channel of each window."""

    frames: Integers
    """How much of the last axis each row covers. It has no levels for the rest."""
    coefficients: Codes
    """[rows, values], in scan order. The first of each row is zero, since a summary keeps that as its offset."""
    corrections: Codes
    """[rows, values], in row-major order."""

    @classmethod
    def from_codes(cls, codes: Codes, counts: Integers, layout: Layout) -> Self:
        """Read the codes of some windows, end to end, which `codes_fit` accepts. `counts` has each one's number."""
        frames, rows, parts, places, codes = _entries(codes, counts, layout)
        levels, is_level = np.zeros((2, len(frames), math.prod(layout.shape)), np.int32), codes >= _RUN_LIMIT
        levels[parts[is_level], rows[is_level], places[is_level]] = unzigzag(codes[is_level] // _RUN_LIMIT)
        return cls(frames, *levels)

    def to_codes(self, layout: Layout) -> tuple[Codes, Integers]:
        """Return the windows' codes end to end, and each window's number of them."""
        levels = np.stack([self.coefficients, self.corrections], axis=1)
        found = np.flatnonzero(levels != 0)
        sections, places = np.divmod(found, levels.shape[2])  # two sections to a row
        runs = places - 1 + sections % 2
        runs[1:] = np.where(sections[1:] == sections[:-1], places[1:] - places[:-1] - 1, runs[1:])
        spans = runs // _RUN_LIMIT + 1  # a long run is broken by codes of level 0, each standing for 16 zeros
        bodies = np.bincount(sections, spans, 2 * len(levels)).astype(np.int64)
        has_edge, heads = np.arange(len(levels)) % layout.channels > 0, np.minimum(bodies, 1)
        heads[::2] = has_edge + int(layout.has_frames)
        ends = (heads + bodies).cumsum()
        codes, firsts = np.full(ends[-1], _RUN_LIMIT - 1, np.int32), ends - bodies
        codes[spans.cumsum() + heads.cumsum()[sections] - 1] = (
            _RUN_LIMIT * zigzag(levels.take(found)) + runs % _RUN_LIMIT
        )
        codes[(firsts - heads)[::2][has_edge]] = _NEXT_CHANNEL
        codes[firsts[1::2][bodies[1::2] > 0] - 1] = _CORRECTIONS
        if layout.has_frames:
            codes[firsts[::2] - 1] = self.frames + 1
        return codes, (heads + bodies).reshape(-1, 2 * layout.channels).sum(axis=1)


def codes_fit(codes: Codes, counts: Integers, layout: Layout) -> bool:
    """Return whether the codes of some windows, end to end, describe the right channels and stay inside them."""
    edges = np.bincount(np.arange(len(counts)).repeat(counts)[codes == _NEXT_CHANNEL], minlength=len(counts))
    if (codes < 0).any() or (edges != layout.channels - 1).any():
        return False
    frames, rows, parts, places, _ = _entries(codes, counts, layout)
    if len(frames) < layout.channels * len(counts) or not 1 <= frames.min() <= frames.max() <= layout.shape[-1]:
        return False
    return bool((parts <= 1).all() and (places < math.prod(layout.shape[:-1]) * frames[rows]).all())


@lru_cache(maxsize=256)
def scan_order(shape: tuple[int, ...]) -> Integers:
    """Return flat indices from the lowest frequency to the highest.

    They are sorted by the sum of the indices, each over its axis's size, and among equals in row-major order.
    """
    total = math.prod(shape)
    sums = sum(each * (total // size) for each, size in zip(np.indices(shape), shape, strict=True))
    return np.ravel(sums).argsort(kind="stable")


def octaves(indices: Integers) -> Integers:
    """Return the octave of each coefficient's index along an axis: 0 for the mean, then 1, 2, 2, 3, 3, 3, 3, 4..."""
    return bit_lengths(indices).astype(np.int64)


def _entries(codes: Codes, counts: Integers, layout: Layout) -> tuple[Integers, Integers, Integers, Integers, Codes]:
    """Return each row's frames, and for each code of a level or a mark: its row, its part, its place, and itself.

    The part is 0 among the coefficients, and 1 among the corrections.
    """
    is_edge = codes == _NEXT_CHANNEL
    rows, codes = (np.arange(len(counts)).repeat(counts) + is_edge.cumsum())[~is_edge], codes[~is_edge]
    frames = np.full(layout.channels * len(counts), layout.shape[-1])
    if layout.has_frames:
        is_first = np.diff(rows, prepend=-1) > 0
        frames, rows, codes = codes[is_first].astype(np.int64) - 1, rows[~is_first], codes[~is_first]
    is_mark = codes == _CORRECTIONS
    parts = _running_sums(is_mark, rows)
    places = _running_sums(np.where(is_mark, 0, codes % _RUN_LIMIT + 1), 2 * rows + (parts > 0)) - parts
    return frames, rows, parts, places, codes


def _running_sums(values: NDArray[np.integer | np.bool_], groups: Integers) -> Integers:
    """Return cumulative sums of values that are not negative, starting again wherever the group changes."""
    sums = values.cumsum(dtype=np.int64)
    before = sums - values
    before[1:] *= groups[1:] != groups[:-1]
    return np.asarray(sums - np.maximum.accumulate(before))
