"""Puts each run's samples on a regular grid at the run's rate."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from mixres_shared.signal.interpolation import interpolate
from mixres_shared.windowing.chunk import Chunk, concatenate
from mixres_shared.windowing.runs import Piece

_SNAP = 0.1
"""A sample this close to a grid point, in periods, is taken as it is: its stamp was only rounded."""


class Grid:
    """Interpolates one recording's runs, in turn. Indices follow the time, but go on where the clock was set back."""

    def __init__(self) -> None:
        self.set_back = 0.0
        """The seconds that are added to every time, to make up for a clock that was set back."""
        self._end = 0.0
        """Where the last run's points stopped, in seconds."""

    def sample(self, pieces: Iterable[Piece], rate_hz: float) -> Iterator[Chunk]:
        """Yield the points of the grid that one run reaches. Its first sample falls on a point."""
        previous: tuple[float, Chunk] | None = None
        index, added, follows_run = 0, 0.0, self._end > 0
        for _, chunk, positions in pieces:
            if positions is None:
                yield chunk
                continue
            if previous is None:
                index, added = self._begin(float(positions[0]), rate_hz)
            positions = positions + added
            nearest = np.rint(positions)
            positions = np.where(np.abs(positions - nearest) < _SNAP, nearest, positions)
            if previous is not None:
                positions, chunk = np.append(previous[0], positions), concatenate([previous[1], chunk])
            positions = np.maximum.accumulate(positions)
            previous = (positions[-1], chunk.part(len(chunk) - 1))

            points = np.arange(index, math.floor(positions[-1]) + 1)
            if len(points):
                indices = np.interp(points, positions, np.arange(len(positions)))
                closest = (indices + 0.5 + 1e-6).astype(np.intp)
                labels = None if chunk.labels is None else chunk.labels[closest]
                flaws = None if chunk.flaws is None else chunk.flaws[:, closest]
                yield Chunk(interpolate(chunk.samples, indices, 1), None, labels, flaws, index, -added / rate_hz)
                index += len(points)
        if previous is not None:
            # A burst that is one window long must not fall short because its last stamp was a little early.
            if follows_run and previous[0] > index - 0.5:
                last = previous[1]
                yield Chunk(last.samples, None, last.labels, last.flaws, index, -added / rate_hz)
                index += 1
            self._end = index / rate_hz

    def _begin(self, position: float, rate_hz: float) -> tuple[int, float]:
        """Return the index of a run's first sample, and the periods to add to its positions."""
        free = math.ceil(self._end * rate_hz - 1e-6)
        wanted = position + self.set_back * rate_hz
        index = max(round(wanted), free)
        if wanted < free - 2:
            index = free + (free > 0)
            self.set_back = (index - position) / rate_hz
        added = index - position
        return index, 0.0 if abs(added) < _SNAP else added
