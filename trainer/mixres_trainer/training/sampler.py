"""Which windows each step takes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.examples import Examples
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.models.base import Size
from mixres_trainer.training.process_group import ProcessGroup
from mixres_trainer.training.recipe import Recipe

_MOST_CLASS_REPEATS = 50

Draw = dict[int, Integers]
"""One step's places in each pool that it takes from."""


@dataclass(frozen=True)
class Pool:
    examples: Examples
    """This process's part."""
    share: float
    """Of all that is drawn."""
    is_low: bool


class Mix:
    """Pools of windows, drawn in proportion. Every process finds the same shares, whatever its own part holds."""

    def __init__(self, windows: Windows, train: Mask, front_end: FrontEnd, recipe: Recipe, team: ProcessGroup) -> None:
        self._recipe, self._team, self._labels = recipe, team, windows.label.codes
        stored = {each: np.flatnonzero(train & windows.at(each)) for each in windows.resolutions(train)}
        self.counts = {resolution: len(rows) for resolution, rows in stored.items()}
        self.steps_per_epoch = sum(math.ceil(count / recipe.batch_size) for count in self.counts.values())
        finest, *others = stored
        self.low_ratio = 1 - self.counts[finest] / int(train.sum())
        labels = np.bincount(self._labels[train], minlength=len(windows.label.names))
        self._repeats = ((labels.max() / labels.clip(1)) ** recipe.balance).clip(max=_MOST_CLASS_REPEATS).astype(int)
        drawn = {resolution: int(self._repeats[self._labels[rows]].sum()) for resolution, rows in stored.items()}
        high = drawn[finest] / sum(drawn.values())
        # Some full-resolution windows are reduced as the others were, so that resolution says nothing of the subject.
        degraded = high * recipe.degraded_share if finest == FULL and others else 0.0
        planned = [(finest, stored[finest], high - degraded)]
        for each in others:
            part = drawn[each] / sum(drawn[other] for other in others)
            planned += [(each, stored[each], (1 - high) * part), (each, stored[finest], degraded * part)]
        self.pools = [
            Pool(Examples(front_end, resolution, self._own(rows)), share, resolution != finest)
            for resolution, rows, share in planned
            if share
        ]
        self.low_batch_share = sum(pool.share for pool in self.pools if pool.is_low)
        self.sizes = list(dict.fromkeys(pool.examples.size for pool in self.pools))

    def draws(self, seed: int, only: Size | None = None) -> Iterator[Draw]:
        """Endless. Fed at their own size, a batch holds one size; on the common grid it holds all."""
        by_size: defaultdict[Size, list[int]] = defaultdict(list)
        for number, pool in enumerate(self.pools):
            by_size[pool.examples.size if self._recipe.feed == "own" else ()].append(number)
        kinds = [by_size[only]] if only else list(by_size.values())
        shares = [[self.pools[number].share for number in kind] for kind in kinds]
        count = max(2, len(range(self._team.rank, self._recipe.batch_size, self._team.size)))
        within = [_in_proportion(each, count) for each in shares]
        orders = [self._order(pool, [seed, self._team.rank, number]) for number, pool in enumerate(self.pools)]
        for turn in _in_proportion(list(map(sum, shares)), 1):
            kind = turn.index(1)
            counts = zip(kinds[kind], next(within[kind]), strict=True)
            yield {number: orders[number].take(count) for number, count in counts if count}

    def _own(self, rows: Integers) -> Integers:
        """A process loads only its part of a pool, unless the pool is too small to share out evenly."""
        return rows[self._team.rank :: self._team.size] if len(rows) >= 16 * self._team.size else rows

    def _order(self, pool: Pool, seed: list[int]) -> "_Order":
        """An epoch holds the windows of a rare class several times."""
        places = np.arange(len(pool.examples)).repeat(self._repeats[self._labels[pool.examples.rows]])
        return _Order(places, np.random.default_rng(seed))


class _Order:
    """Places in a new random order for each epoch."""

    def __init__(self, places: Integers, chance: np.random.Generator) -> None:
        self._places, self._chance, self._left = places, chance, places[:0]

    def take(self, count: int) -> Integers:
        while len(self._left) < count:
            self._left = np.concatenate([self._left, self._chance.permutation(self._places)])
        taken, self._left = self._left[:count], self._left[count:]
        return taken


def _in_proportion(shares: Sequence[float], count: int) -> Iterator[list[int]]:
    """Ways to deal out `count`, whose running totals stay close to the shares."""
    owed, total = [0.0] * len(shares), sum(shares)
    while True:
        owed = [due + count * share / total for due, share in zip(owed, shares, strict=True)]
        dealt = [max(0, math.floor(due)) for due in owed]
        while missing := count - sum(dealt):
            left = {at: owed[at] - dealt[at] for at in range(len(owed)) if missing > 0 or dealt[at]}
            dealt[(max if missing > 0 else min)(left, key=left.__getitem__)] += 1 if missing > 0 else -1
        owed = [due - given for due, given in zip(owed, dealt, strict=True)]
        yield dealt
