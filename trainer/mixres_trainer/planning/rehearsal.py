"""Trying options on the windows at hand, as if most of them had come from devices."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.resolution import FULL
from mixres_trainer.evaluation.confidence import Estimate, estimate
from mixres_trainer.planning.options import WHOLE, Option
from mixres_trainer.training.recipe import Recipe
from mixres_trainer.trials.folds import FOLDS, cross_folds
from mixres_trainer.trials.sample import Sample
from mixres_trainer.trials.trial import Trial, Trials, verdicts

_KEPT_WHOLE = 0.1
"""They stand for the windows at hand, which the real fit will have too."""


class Rehearsal:
    """A repeat cross-validates an option once. All options get the same folds, seeds and whole windows."""

    def __init__(self, sample: Sample, recipe: Recipe, seed: int) -> None:
        self._trials, self._recipe, self._seed = Trials(sample), recipe, seed
        self.windows = self._trials.windows
        self.folds = cross_folds(self.windows, self.windows.at(FULL), seed)
        self.tried: defaultdict[Option, list[NDArray[np.float64]]] = defaultdict(list)
        """Each repeat's verdicts on all windows."""

    def run(self, options: Iterable[Option], title: str, repeats: int = 1) -> None:
        """Until each has had that many."""
        todo = [(each, repeat) for each in dict.fromkeys(options) for repeat in range(len(self.tried[each]), repeats)]
        trials = [self._trial(*each, fold) for each in todo for fold in range(FOLDS)]
        results = list(self._trials.run(trials, verdicts, title))
        for number, (option, _) in enumerate(todo):
            found = np.zeros((2, len(self.windows)))
            for fold, split in enumerate(self.folds.splits):
                found[:, split.test] = results[number * FOLDS + fold]
            self.tried[option].append(found)

    def merit(self, option: Option) -> float:
        """The mean probability of the true label. On few windows it ranks options more steadily than accuracy."""
        return float(np.mean(self.tried[option], axis=0)[1].mean())

    def surely_beats(self, option: Option, other: Option) -> bool:
        """In merit, window by window."""
        own, others = (np.mean(self.tried[each], axis=0)[1] for each in (option, other))
        lead = self._estimate(own - others)
        return lead.mean > (lead.margin or 0)

    def accuracy(self, option: Option) -> Estimate:
        return self._estimate(self._right(option))

    def loss(self, option: Option) -> Estimate:
        """Against full resolution, window by window, in points."""
        if option == WHOLE:
            return Estimate(mean=0, margin=0)
        return self._estimate(self._right(WHOLE) - self._right(option), 100)

    def _right(self, option: Option) -> NDArray[np.float64]:
        return np.asarray(np.mean(self.tried[option], axis=0)[0])

    def _estimate(self, values: NDArray[np.float64], scale: float = 1) -> Estimate:
        """What was never seen in n windows may still happen to 3 in n, so no margin is smaller."""
        found = estimate(scale * values, self.folds.groups)
        return Estimate(mean=found.mean, margin=max(found.margin or 0, scale * 3 / len(values)))

    def _trial(self, option: Option, repeat: int, fold: int) -> Trial:
        split, chance = self.folds.splits[fold], np.random.default_rng([self._seed, repeat, fold])
        seed, labels, turn = int(chance.integers(2**32)), self.windows.label.codes, np.ones(len(self.windows))
        for label in np.unique(labels[split.train]):
            rows = chance.permutation(np.flatnonzero(split.train & (labels == label)))
            turn[rows] = (np.arange(len(rows)) + chance.random()) / len(rows)
        whole = split.train & (turn < _KEPT_WHOLE + (1 - _KEPT_WHOLE) * option.full_share)
        arrivals = (
            {FULL: split.train} if option.resolution == FULL else {FULL: whole, option.resolution: split.train & ~whole}
        )
        return Trial(arrivals, split.test, self._recipe, seed)
