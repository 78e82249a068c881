"""The codes of a summary under `dctS`, where most levels are zero. docs/protocol.md has the layout.

A code stands for a run of zeros and the level after it. That suits zstd, which spends at least a bit on each symbol.
"""

import math
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.quantisers.cosine import Cosine, Integers, Levels
from mixres_shared.signal.quantisers.uniform import Quantised
from mixres_shared.stream import Samples

_RUNS = 16
_NEXT_CHANNEL, _CORRECTIONS = 0, 1
_MARKS = np.array([[_NEXT_CHANNEL], [_CORRECTIONS]])
_ABOVE_FLOOR = 0.5
_LARGEST_VALUE = float(np.finfo(np.float32).max)


def encode(values: Samples, channels: int, method: Method, quantiser: Cosine) -> list[Quantised]:
    """Of some windows, as [windows × channels, ...]. Frames at the end that lie on the method's floor are left out."""
    frames = np.full(len(values), values.shape[-1])
    if method.has_floor:
        heard = (values - method.floor(values) > _ABOVE_FLOOR).any(axis=1)
        frames = (heard * np.arange(1, values.shape[-1] + 1)).max(axis=1).clip(1)
    steps, offsets = np.empty(len(values)), np.empty(len(values), np.int64)
    parts: list[list[Integers]] = [[] for _ in values]
    for count in set(frames.tolist()):
        rows = np.flatnonzero(frames == count)
        levels = quantiser.levels(values[rows, ..., :count])
        steps[rows], offsets[rows] = levels.steps, _numbered(levels.coefficients[:, 0])
        head = [_MARKS[_NEXT_CHANNEL], *[np.array([count + 1])] * method.has_floor]
        coded = zip(rows.tolist(), _runs(levels.coefficients[:, 1:]), _runs(levels.corrections), strict=True)
        for row, coefficients, corrections in coded:
            parts[row] = [*head, coefficients, *((_MARKS[_CORRECTIONS], corrections) if len(corrections) else ())]
    windows = (slice(first, first + channels) for first in range(0, len(values), channels))
    return [
        Quantised(steps[own], offsets[own], np.concatenate([*chain(*parts[own])], dtype=np.int32)[1:])
        for own in windows
    ]


def decode(quantised: Quantised, method: Method, shape: tuple[int, ...]) -> Samples:
    """[channels, *shape]"""
    steps, offsets, codes = quantised
    values = np.full((len(steps), *shape), -np.inf)
    coefficients, corrections = np.zeros((2, len(steps), math.prod(shape)), np.int64)
    coefficients[:, 0] = _levels(offsets)
    edges = [-1, *np.flatnonzero(codes == _NEXT_CHANNEL).tolist(), len(codes)]
    frames = codes[np.add(edges[:-1], 1)] - 1 if method.has_floor else np.full(len(steps), shape[-1])
    for channel, (edge, end) in enumerate(pairwise(edges)):
        own = codes[edge + 1 + method.has_floor : end]
        mark = int(np.append(own, _CORRECTIONS).tolist().index(_CORRECTIONS))
        for levels, part in ((coefficients[channel, 1:], own[:mark]), (corrections[channel], own[mark + 1 :])):
            levels[np.cumsum(part % _RUNS + 1) - 1] = _levels(part // _RUNS)
    for count in set(frames.tolist()):
        rows, size = frames == count, math.prod(shape[:-1]) * count
        kept = Levels(steps[rows], coefficients[rows, :size], corrections[rows, :size])
        values[rows, ..., :count] = kept.values((*shape[:-1], count))
    return values.clip(method.floor(values) if method.has_floor else -_LARGEST_VALUE, _LARGEST_VALUE)


def is_sound(
    codes: NDArray[np.int32], lengths: Integers, channels: int, method: Method, shape: tuple[int, ...]
) -> bool:
    """Whether windows' codes, which lie end to end, fit their channels."""
    windows, is_edge = np.arange(len(lengths)).repeat(lengths), codes == _NEXT_CHANNEL
    if (codes < 0).any() or (np.bincount(windows[is_edge], minlength=len(lengths)) != channels - 1).any():
        return False
    owners, codes = (windows + is_edge.cumsum())[~is_edge], codes[~is_edge]
    room, is_mark = np.full(channels * len(lengths), math.prod(shape)), codes == _CORRECTIONS
    advances = np.where(is_mark, 0, codes % _RUNS + 1)
    if method.has_floor:
        is_count = np.diff(owners, prepend=-1) > 0
        frames = codes[is_count] - 1
        if len(frames) < len(room) or not 1 <= frames.min() <= frames.max() <= shape[-1]:
            return False
        advances[is_count], room = 0, room // shape[-1] * frames
    marks = np.bincount(owners[is_mark], minlength=len(room))
    part = is_mark.cumsum() - (marks.cumsum() - marks)[owners]
    if marks.max() > 1:
        return False
    coefficients, corrections = np.bincount(2 * owners + part, advances, 2 * len(room)).reshape(-1, 2).T
    return bool((coefficients < room).all() and (corrections <= room).all())


def _runs(levels: Integers) -> list[Integers]:
    """Each row's codes. A long run is broken by codes of level 0, each of which stands for 16 zeros."""
    rows, places = np.nonzero(levels)
    if not len(rows):
        return [rows] * len(levels)
    runs = np.where(np.diff(rows, prepend=-1) > 0, places, np.diff(places, prepend=-1) - 1)
    ends = np.cumsum(np.append(0, runs // _RUNS + 1))
    codes = np.full(ends[-1], _RUNS - 1)
    codes[ends[1:] - 1] = _RUNS * _numbered(levels[rows, places]) + runs % _RUNS
    return [codes[first:last] for first, last in pairwise(ends[rows.searchsorted(np.arange(len(levels) + 1))].tolist())]


def _numbered(levels: Integers) -> Integers:
    """As 0, 1, −1, 2, −2 and so on, since a sign would fill every byte."""
    return np.asarray(2 * np.abs(levels) - (levels > 0))


def _levels(numbers: NDArray[np.integer]) -> Integers:
    return np.where(numbers % 2, numbers // 2 + 1, -(numbers // 2)).astype(np.int64)
