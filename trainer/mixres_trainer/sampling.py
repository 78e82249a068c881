"""Drawing training batches from windows of several resolutions."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixres_shared.signal.resolution import FULL
from mixres_trainer.examples import Examples, Side
from mixres_trainer.models.grid import resize

_LEAST_FULL_SHARE = 0.3
_MOST_REPEATS = 8
_DEGRADED_SHARE = 1 / 3


def batches(side: Side, grid: tuple[int, ...], size: int, chance: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless batches of inputs, enlarged to the grid, and their targets.

    Full-resolution windows are what a device classifies, so they get 30% of each batch, unless that means
    seeing each far more often than a summary. A third of them are degraded as a device would have, so that a
    window's resolution says nothing about its subject.
    """
    total = sum(map(len, side.stored.values()))
    counts = {resolution: len(examples) for resolution, examples in side.stored.items() if resolution != FULL}
    natural = 1 - sum(counts.values()) / total
    full_share = max(natural, min(_LEAST_FULL_SHARE, _MOST_REPEATS * natural))
    shares: list[tuple[Examples, float]] = []
    for resolution, count in counts.items():
        part = count / sum(counts.values())
        shares.append((side.stored[resolution], (1 - full_share) * part))
        if FULL in side.stored:
            shares.append((side.degraded[resolution], full_share * _DEGRADED_SHARE * part))
    if FULL in side.stored:
        shares.append((side.stored[FULL], 1.0 - sum(share for _, share in shares)))
    weights = torch.tensor([share for _, share in shares])

    while True:
        drawn = torch.multinomial(weights, size, replacement=True, generator=chance).bincount(minlength=len(shares))
        inputs, targets = [], []
        for (examples, _), count in zip(shares, drawn.tolist(), strict=True):
            if count:
                rows = torch.randint(len(examples), (count,), generator=chance)
                inputs.append(resize(examples.inputs[rows], grid))
                targets.append(examples.targets[rows])
        yield torch.cat(inputs), torch.cat(targets)
