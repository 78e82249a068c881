"""What a file holds, as noted while its samples are read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.formats import open_recording
from mixres_shared.recordings.label_file import Interval
from mixres_shared.recordings.recording import Block, ReadOptions, Recording

_MOST_LABEL_RUNS = 200_000

Listener = Callable[[NDArray[np.float64], NDArray[np.float64]], None]
"""A function that takes a block's times in seconds, [samples], and its values, [channels, samples]."""


@dataclass(frozen=True)
class Description:
    """What `device inspect` reports about a file."""

    kind: str
    channels: tuple[str, ...]
    units: tuple[str, ...]
    rate_hz: float | None
    samples: int
    """Of each channel, as in the file. For an image, its pixels."""
    first: tuple[float | None, ...]
    """Each channel's first sample; None where it is missing."""
    warnings: tuple[str, ...]


class Observer:
    """Takes notes on a recording while something else reads it, so that one pass over the file serves both."""

    def __init__(self, recording: Recording, listener: Listener | None = None) -> None:
        self.recording = replace(recording, blocks=self._blocks)
        """The recording to read, once, in place of the one that was given."""
        self.seconds = 0.0
        """The time from the first sample to the end of the last one that has been read."""
        self.label_runs: list[Interval] = []
        """Each run of samples to which a label column gives one label."""
        self._source, self._listener = recording, listener
        self._samples, self._own_end = 0, 0.0
        self._first: tuple[float | None, ...] = ()
        self._last_label: object = None

    def description(self) -> Description:
        """Return what has been read so far, and what was assumed in reading it."""
        it = self._source
        return Description(it.kind, it.channels, it.units, it.rate_hz, self._samples, self._first, tuple(it.warnings))

    def _blocks(self) -> Iterator[Block]:
        for block in self._source.blocks():
            values = block.samples.reshape(len(block.samples), -1)
            if values.size:
                self._first = self._first or tuple(None if math.isnan(each) else each for each in values[:, 0].tolist())
                self._samples += values.shape[1]
                if self._source.rate_hz:
                    self._note(block, 1 / self._source.rate_hz)
            yield block

    def _note(self, block: Block, period: float) -> None:
        if block.times is None:
            times = self.seconds + (block.skipped + np.arange(block.samples.shape[1])) * period
        else:  # where a clock is set back, the time runs on, as that of windows does
            steps = np.diff(block.times, prepend=self._own_end - period)
            times = self.seconds - period + np.where(steps < -period, period, steps).cumsum()
            self._own_end = float(block.times[-1]) + period
        self.seconds = float(times[-1]) + period
        if self._listener:
            self._listener(times, block.samples)
        if block.labels is not None and len(self.label_runs) < _MOST_LABEL_RUNS:
            starts = [0, *(np.flatnonzero(block.labels[1:] != block.labels[:-1]) + 1)]
            for first, stop in zip(starts, [*starts[1:], len(times)], strict=True):
                label, start, end = block.labels[first], float(times[first]), float(times[stop - 1]) + period
                if label:
                    start = self.label_runs.pop().start if label == self._last_label else start
                    self.label_runs.append(Interval(start, end, label))
                self._last_label = label


def describe(path: Path, options: ReadOptions) -> Description:
    """Read a file to its end, and return what it holds and what was assumed in reading it."""
    observer = Observer(open_recording(path, options))
    for _ in observer.recording.blocks():
        pass
    return observer.description()
