"""Samples on their way from a source to windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples

MISSING, CLIPPED = 0, 1


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive samples, with what is known of each."""

    samples: Samples
    times: NDArray[np.float64] | None = None
    """Seconds since the recording's first sample. None once on a grid."""
    labels: NDArray[np.object_] | None = None
    flaws: NDArray[np.int16] | None = None
    """[2, samples]: how many channels were MISSING, and how many CLIPPED. None if none was."""
    start: int = 0
    """The first sample's index on the grid. If that is not where the last chunk stopped, there is a gap."""
    clock_shift: float = 0.0
    """Seconds to add to start / rate for the source's own time, once its clock has been set back."""
    skipped: int = 0
    """Samples that were lost just before these, if they have no times and are not on a grid yet."""

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def part(self, start: int, stop: int | None = None) -> "Chunk":
        notes: list[Any] = [self.times, self.labels, self.flaws]
        times, labels, flaws = (None if each is None else each[..., start:stop] for each in notes)
        return Chunk(self.samples[:, start:stop], times, labels, flaws, self.start + start, self.clock_shift)


def join(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]

    def joined(name: str, blank: NDArray[Any]) -> Any:
        parts = [getattr(chunk, name) for chunk in chunks]
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, chunks, strict=True)
        return np.concatenate([blank.repeat(len(c), axis=-1) if p is None else p for p, c in pairs], axis=-1)

    return Chunk(
        np.concatenate([chunk.samples for chunk in chunks], axis=1),
        joined("times", np.full(1, np.nan)),
        joined("labels", np.full(1, None)),
        joined("flaws", np.zeros((2, 1), np.int16)),
        chunks[0].start,
        chunks[0].clock_shift,
    )
