"""Counting missing and clipped values, and filling the missing ones so that they cannot poison a summary."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from mixres_shared.signal.chunk import Chunk, join
from mixres_shared.stream import Samples

LARGEST_VALUE = 1e30
"""Anything beyond is no measurement, and would overflow a model's float32."""


def mend(chunks: Iterable[Chunk], *, clip_at: float | None, look_ahead: int) -> Iterator[Chunk]:
    """Chunks with finite samples and with `flaws` set.

    A missing value repeats its channel's last one. At the very start it takes the first one that comes
    within `look_ahead` samples, else zero.
    """
    rest = iter(chunks)
    head: list[Chunk] = []
    for chunk in rest:
        head.append(chunk)
        if sum(map(len, head)) >= look_ahead or _present(chunk.samples).any(axis=1).all():
            break
    if not sum(map(len, head)):
        return
    early = join(head).samples[:, :look_ahead]
    present = _present(early)
    last = np.where(present.any(axis=1), early[np.arange(len(early)), present.argmax(axis=1)], 0.0)

    threshold = min(clip_at or np.inf, LARGEST_VALUE)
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


def _present(samples: Samples) -> np.typing.NDArray[np.bool_]:
    return np.abs(samples) < LARGEST_VALUE
