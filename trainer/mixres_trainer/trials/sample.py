"""A sample of windows held in memory, and the inputs that a model would get from them at any resolution."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, Resolution
from mixres_shared.stream import Origin, Samples, Stream, Window
from mixres_trainer.data.examples import check_values
from mixres_trainer.data.windows import Integers, Mask, Windows

_GROUP_WINDOWS = 256


class Inputs(NamedTuple):
    """A model's inputs at one resolution, for those of a sample's windows that can be had at it."""

    rows: Integers
    """The windows' rows in the sample, in rising order."""
    values: NDArray[np.float32]
    """The front end's output, with shape [rows, channels, *size]."""

    def take(self, rows: Integers) -> NDArray[np.float32]:
        """Return the inputs of these rows of the sample, all of which must be in `self.rows`."""
        return np.asarray(self.values[self.rows.searchsorted(rows)])


@dataclass(frozen=True)
class Sample:
    """A source of windows that holds them all in memory. `table` describes them, one to a row."""

    stream: Stream
    table: pa.Table
    held: list[Samples] = field(default_factory=list)
    """Each window's values, [channels, *size], at the resolution at which it was stored."""
    version: str | None = None

    @classmethod
    def of(cls, windows: Windows, mask: Mask) -> Self:
        """Load the windows that `mask` marks."""
        found = dict(windows.source.values(np.flatnonzero(mask)))
        for row, values in found.items():
            check_values(windows, row, values)
        source = windows.source
        return cls(windows.stream, source.table.filter(mask), [found[row] for row in sorted(found)], source.version)

    def values(self, indices: Integers | None = None) -> Iterator[tuple[int, Samples]]:
        """Yield the row and the values of each window, or of those in `indices`, as every source of windows does."""
        return enumerate(self.held) if indices is None else ((row, self.held[row]) for row in indices.tolist())

    def inputs(self, front_end: FrontEnd, resolution: Resolution) -> Inputs:
        """Return the inputs of the windows that are stored at `resolution`, and of full ones reduced as on a device."""
        stored = self.table["resolution"].to_numpy()
        rows = np.flatnonzero(np.isin(stored, [str(resolution), str(FULL)]))
        inputs = np.empty((len(rows), len(self.stream.channels), *front_end.size(resolution)), np.float32)
        for first in range(0, len(rows), _GROUP_WINDOWS):
            values = {row: np.asarray(self.held[row], np.float64) for row in rows[first:][:_GROUP_WINDOWS].tolist()}
            whole = [row for row in values if stored[row] != str(resolution)]
            summaries = resolution.summarise([Window(Origin(0, 0, 1), values[row]) for row in whole], self.stream)
            values |= {row: summary.values(self.stream) for row, summary in zip(whole, summaries, strict=True)}
            inputs[first:][: len(values)] = [front_end(each, resolution.method) for each in values.values()]
        return Inputs(rows, inputs)
