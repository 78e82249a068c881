"""Cutting a grid of samples into windows, none of which spans a gap."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from mixres_shared.signal.chunk import MISSING, Chunk, join


def cut(
    chunks: Iterable[Chunk], *, size: int, hop: int, gap: float, pad: bool, counts: Counter[str]
) -> Iterator[list[Chunk]]:
    """For each chunk, the windows that it completes. Adds the gaps that it meets to `counts`.

    More than `gap` samples in a row that lack every channel drop their window. With `pad`, a recording too
    short for any window gives its longest unbroken run instead.
    """
    held: list[Chunk] = []
    longest: Chunk | None = None
    start, stop = 0, None
    is_short = pad

    def end_run() -> None:
        nonlocal longest
        if is_short and held and (longest is None or sum(map(len, held)) > len(longest)):
            longest = join(held)
        held.clear()

    for chunk in chunks:
        if chunk.start != stop:
            counts["gaps"] += stop is not None
            end_run()
            start = chunk.start
        stop = chunk.stop
        if stop > start:
            held.append(chunk)
        windows = []
        if stop >= start + size:
            run = join(held)
            starts = range(start, stop - size + 1, hop)
            windows = [run.part(each - run.start, each - run.start + size) for each in starts]
            start, is_short = starts[-1] + hop, False
            held[:] = [run.part(start - run.start)] if start < stop else []
        whole = [window for window in windows if not _has_hole(window, gap)]
        counts["dropped_missing"] += len(windows) - len(whole)
        yield whole
    end_run()
    if is_short and longest is not None and not _has_hole(longest, min(gap, len(longest) - 1)):
        yield [longest]


def _has_hole(window: Chunk, gap: float) -> bool:
    if window.flaws is None:
        return False
    present = np.flatnonzero(window.flaws[MISSING] < len(window.samples))
    return bool(np.diff(present, prepend=-1, append=len(window)).max() - 1 > gap)
