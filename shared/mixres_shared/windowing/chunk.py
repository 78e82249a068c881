"""Chunks of samples on their way to windows, and the filling in of their missing values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples

MISSING, CLIPPED = 0, 1
_LARGEST_SAMPLE = 1e30
"""A value beyond this counts as missing, since it is no measurement and would overflow a model's float32."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive samples, [channels, samples], with the time, label and flaws of each."""

    samples: Samples
    times: NDArray[np.float64] | None = None
    """Each sample's time in seconds since the recording's first, or None if it has none or is on a grid."""
    labels: NDArray[np.object_] | None = None
    flaws: NDArray[np.int16] | None = None
    """For each sample, how many channels were MISSING and how many CLIPPED: [2, samples], or None if none was."""
    start: int = 0
    """The first sample's index on its run's grid."""
    clock_shift: float = 0.0
    """The seconds to add to start / rate to get the source's own time."""
    skipped: int = 0
    """How many samples were lost just before these, in a chunk that has no times and is not on a grid yet."""

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def stop(self) -> int:
        """The index on the grid just past the last sample."""
        return self.start + len(self)

    def part(self, start: int, stop: int | None = None) -> "Chunk":
        """Return the samples from `start` to `stop`, counted from the chunk's first, without copying them."""
        notes: list[Any] = [self.times, self.labels, self.flaws]
        times, labels, flaws = (None if each is None else each[..., start:stop] for each in notes)
        return Chunk(self.samples[:, start:stop], times, labels, flaws, self.start + start, self.clock_shift)


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    """Join consecutive chunks into one."""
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


def fill_missing(chunks: Iterable[Chunk], *, clip_at: float | None, look_ahead: int) -> Iterator[Chunk]:
    """Yield the chunks with every missing value filled in, and with their `flaws` counted.

    A missing value repeats its channel's last one. At the very start it takes the first one that comes within
    `look_ahead` samples, or else zero. A value whose magnitude reaches `clip_at` counts as clipped.
    """
    rest = iter(chunks)
    head: list[Chunk] = []
    for chunk in rest:
        head.append(chunk)
        if sum(map(len, head)) >= look_ahead or _present(chunk.samples).any(axis=1).all():
            break
    if not sum(map(len, head)):
        return
    early = concatenate(head).samples[:, :look_ahead]
    present = _present(early)
    last = np.where(present.any(axis=1), early[np.arange(len(early)), present.argmax(axis=1)], 0.0)

    threshold = min(clip_at or np.inf, _LARGEST_SAMPLE)
    for chunk in filter(len, chain(head, rest)):
        samples = chunk.samples
        if not (-threshold < samples.min() and samples.max() < threshold):  # also true of NaN
            present = _present(samples)
            clipped = present & (np.abs(samples) >= threshold)
            latest = np.maximum.accumulate(present * np.arange(1, len(chunk) + 1), axis=1)
            samples = np.take_along_axis(np.column_stack([last, samples]), latest, axis=1)
            flaws = np.stack([(~present).sum(axis=0), clipped.sum(axis=0)]).astype(np.int16)
            chunk = replace(chunk, samples=samples, flaws=flaws)
        last = samples[:, -1]
        yield chunk


def _present(samples: Samples) -> NDArray[np.bool_]:
    return np.abs(samples) < _LARGEST_SAMPLE
