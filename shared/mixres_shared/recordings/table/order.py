"""Puts stretches of rows that were written late, as swapped uploads are, back where their times say."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.recording import Block
from mixres_shared.recordings.table.rate import gap_samples

_HELD_VALUES = 1 << 21
"""So many values may wait behind a hole for the rows that fill it."""
_BOOKKEEPING_VALUES = 100
_SHORTEST_HOLE_SECONDS = 1.5


class _Stretch(NamedTuple):
    first: float
    last: float
    block: Block


def in_order(blocks: Iterable[Block], rate_hz: float, warnings: list[str]) -> Iterator[Block]:
    """Yield blocks that have times, with each late stretch in the hole that it fits. Any other stays where it is."""
    hole = max(_SHORTEST_HOLE_SECONDS, gap_samples(rate_hz) / rate_hz)
    held: list[_Stretch] = []
    done, values = 0.0, 0
    for new in (each for block in blocks for each in _stretches(block, hole)):
        at = len(held)
        if held and new.first < held[-1].last - hole:
            at = bisect_right(held, new.first, key=lambda each: each.first)
            if at < len(held) and (held[at - 1].last if at else done) <= new.first and new.last <= held[at].first:
                warn(warnings, "some rows come after later ones; put them in the order of their times")
            else:  # The clock was set back.
                yield from (each.block for each in held)
                held, at, values, done = [], 0, 0, new.first
        held.insert(at, new)
        values += new.block.samples.size + _BOOKKEEPING_VALUES
        is_filling = at < len(held) - 1
        while held and ((held[0].first - done <= hole and not is_filling) or values > _HELD_VALUES):
            _, done, block = held.pop(0)
            values -= block.samples.size + _BOOKKEEPING_VALUES
            yield block
    yield from (each.block for each in held)


def _stretches(block: Block, hole: float) -> Iterator[_Stretch]:
    """Split a block wherever its time leaps, in either direction."""
    assert block.times is not None
    leaps = np.flatnonzero(np.abs(np.diff(block.times)) > hole) + 1
    for start, stop in pairwise([0, *leaps, len(block.times)]):
        yield _Stretch(float(block.times[start]), float(block.times[stop - 1]), block.part(start, stop))
