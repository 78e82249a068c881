"""Some of a source's windows, in memory, and what a model would read of them at any resolution."""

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
    rows: Integers
    values: NDArray[np.float32]
    """[rows, channels, *size]"""

    def take(self, rows: Integers) -> NDArray[np.float32]:
        return np.asarray(self.values[self.rows.searchsorted(rows)])


@dataclass(frozen=True)
class Sample:
    stream: Stream
    table: pa.Table
    held: list[Samples] = field(default_factory=list)
    """Each window's values, at its own resolution."""
    version: str | None = None

    @classmethod
    def of(cls, windows: Windows, mask: Mask) -> Self:
        found = {row: values for row, values in windows.source.values() if mask[row]}
        for row, values in found.items():
            check_values(windows, row, values)
        source = windows.source
        return cls(windows.stream, source.table.filter(mask), [found[row] for row in sorted(found)], source.version)

    def values(self) -> Iterator[tuple[int, Samples]]:
        return enumerate(self.held)

    def inputs(self, front_end: FrontEnd, resolution: Resolution) -> Inputs:
        """Of the windows that are at that resolution, and of those at full resolution, reduced to it."""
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
