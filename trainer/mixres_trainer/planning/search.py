"""The search for a way to send a stream: the options, the simulation that scores one, and the order of trying them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.methods.pool import Pool
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.signal.quantisers.cosine import Cosine
from mixres_shared.signal.quantisers.quantiser import Quantiser
from mixres_shared.signal.quantisers.uniform import Bits, Step
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution
from mixres_shared.stream import Stream
from mixres_trainer.evaluation.confidence import Estimate, estimate
from mixres_trainer.training.recipe import Recipe
from mixres_trainer.trials.planning_data import FOLDS, cross_folds
from mixres_trainer.trials.sample import Sample
from mixres_trainer.trials.trial import Trial, Trials, verdicts

SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_GRID_SIDES = (32, 24, 16, 12, 8, 6, 4)
_MOST_SIZES = 6
_FEWEST_VALUES = 4
_BITS = tuple(map(Bits, (3, 2, 4, 5)))
_STEP_FACTORS = (2, 1.4, 1, 0.7, 0.45, 0.2)
_DECIBELS = tuple(map(Step, (5.0, 3.0, 8.0, 12.0)))

Ladder = list[Resolution]
"""One method with one quantiser at each size, or at one size with each step of `dct`."""
Family = list[Ladder]
"""One method with each quantiser, the usual one first."""
_KEPT_WHOLE = 0.1
"""They stand for the windows at hand, which the real fit will have too."""
_REPEATS = 3
_FINALISTS = 4
_FINALS = 3


class Option(NamedTuple):
    resolution: Resolution
    full_share: float = 0.0


WHOLE = Option(FULL)


def as_options(resolutions: Iterable[Resolution], full_share: float | None) -> list[Option]:
    return [WHOLE if each == FULL else Option(each, full_share or 0.0) for each in resolutions]


def families(stream: Stream) -> list[Family]:
    """The usual method for such a stream comes first."""
    deepest = int(math.log2(max(1, min(stream.shape) / _FEWEST_VALUES)))
    levels = range(deepest, 0, -max(1, math.ceil(deepest / _MOST_SIZES)))
    rate, statistic = stream.rate_hz or max(stream.shape), "rms" if stream.kind == "audio" else "mean"
    found = [
        _family((Wavelet("db2", level) for level in levels), _BITS),
        _family((Lowpass(round(rate / 2**level, 6)) for level in levels if rate / 2**level > 1e-4), _BITS),
        _family((Pool(statistic, 2**level) for level in levels), _BITS),
    ]
    if stream.rate_hz:
        bands, frames = FrontEnd.of(stream, "spectrum").shape
        grids = (Bands(min(side, bands), min(side, frames)) for side in _GRID_SIDES)
        smaller = (each for each in grids if 2 * each.bands * each.frames <= stream.shape[0])
        found.insert(0 if stream.kind == "audio" else len(found), _family(smaller, _DECIBELS))
    usual = default_resolution(stream)
    if isinstance(usual.quantiser, Cosine) and math.prod(usual.shape(stream)) < stream.shape[0]:
        steps = [Cosine(round(usual.quantiser.deviations * factor, 2)) for factor in _STEP_FACTORS]
        found.insert(
            0, [[Resolution(method, step) for step in steps] for method in (usual.method, usual.method.halved())]
        )
    # A window may be too short for all of those, and then only its precision can go.
    return [each for each in found if each[0]] or [_family([FULL.method], _BITS)]


def _family(methods: Iterable[Method], quantisers: Sequence[Quantiser]) -> Family:
    sizes = list(dict.fromkeys(methods))
    return [[Resolution(method, quantiser) for method in sizes] for quantiser in quantisers]


class PlanSimulation:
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


class Search:
    """`allowed` is in the unit of `cost`, and infinite without a budget. A `full_share` fixes that."""

    def __init__(
        self,
        rehearsal: PlanSimulation,
        cost: Callable[[Option], float],
        allowed: float,
        within: float | None,
        full_share: float | None,
    ) -> None:
        self._rehearsal, self._cost, self._allowed = rehearsal, cost, allowed
        self._within, self._full_share = within, full_share

    def run(self, families: Sequence[Family], given: Sequence[Resolution]) -> Option:
        """Among the resolutions that are given, or else among the families. One option at least fits the budget."""
        rehearsal = self._rehearsal
        self._may_be_whole = FULL in given or not given
        self._usual = set() if given else {each for ladder in families[0] for each in ladder}
        rehearsal.run([WHOLE], "Trying full resolution", _REPEATS)
        if given:
            rehearsal.run(self.options(given), "Trying resolutions")
        else:
            self._explore(families)
        if self._full_share is None and self._may_be_whole:
            rehearsal.run(self._with_shares(), "Trying shares at full resolution")
        for _ in range(_FINALS):
            if (finalists := self._finalists()) and any(len(rehearsal.tried[each]) < _REPEATS for each in finalists):
                rehearsal.run(finalists, "Repeating the best", _REPEATS)
                if self._within is None or any(self.is_sure(each) for each in finalists if each != WHOLE):
                    break
        return self._choose()

    def dearest(self) -> Option:
        """Of the options that were tried and are allowed, the one that sends the most."""
        return self._fitting()[-1]

    def options(self, resolutions: Iterable[Resolution]) -> list[Option]:
        return as_options(resolutions, self._full_share)

    def is_sure(self, option: Option) -> bool:
        """Whether its whole interval is within the tolerated loss."""
        loss = self._rehearsal.loss(option)
        return self._within is not None and loss.mean + (loss.margin or 0) <= self._within

    def _explore(self, families: Sequence[Family]) -> None:
        rehearsal, (usual, *others) = self._rehearsal, families
        rehearsal.run(self.options(usual[0]), "Trying sizes")
        rehearsal.run([each for family in others for each in self._near(family[0], 2)], "Trying methods")
        best = max(families, key=lambda family: max(map(self._merit_at_target, self.options(family[0]))))
        if self._tolerable():  # a better method may stay tolerable at far smaller sizes
            rehearsal.run(
                [each for each in self.options(best[0]) if self._cost(each) < self._target()], "Trying its sizes"
            )
        ladders = [ladder for family in (best, usual) for ladder in family[1:]]
        rehearsal.run([each for ladder in ladders for each in self._near(ladder, 1)], "Trying quantisers")
        if not self._fitting():
            every = self.options(each for family in families for ladder in family for each in ladder)
            rehearsal.run([min(every, key=self._cost)], "Trying the least")

    def _target(self) -> float:
        """The budget, or less if less has been seen to lose little enough."""
        return min([self._allowed, *map(self._cost, self._tolerable())])

    def _near(self, ladder: Ladder, count: int) -> list[Option]:
        """The dearest that costs less than the target, and for two, also the next one up."""
        options, target = sorted(self.options(ladder), key=self._cost), self._target()
        first = max(0, sum(self._cost(each) <= target for each in options) - 1)
        return options[first : first + count]

    def _merit_at_target(self, option: Option) -> float:
        is_in_play = option in self._rehearsal.tried and self._cost(option) <= self._target()
        return self._rehearsal.merit(option) if is_in_play else -math.inf

    def _with_shares(self) -> list[Option]:
        """The best that leaves some of the target, and the best that leaves half, with the rest spent on a share."""
        target, found = self._target(), []
        for most in (target, target / 2):
            roomy = [
                each
                for each in self._rehearsal.tried
                if each != WHOLE
                and self._cost(each) <= most
                and self._cost(Option(each.resolution, SHARES[0])) <= target
            ]
            if roomy:
                shares = (Option(max(roomy, key=self._rehearsal.merit).resolution, share) for share in SHARES)
                found.append([each for each in shares if self._cost(each) <= target][-1])
        return found

    def _fitting(self) -> list[Option]:
        """The cheapest first."""
        tried = (each for each in self._rehearsal.tried if each != WHOLE or self._may_be_whole)
        return sorted((each for each in tried if self._cost(each) <= self._allowed), key=self._cost)

    def _tolerable(self) -> list[Option]:
        within = -math.inf if self._within is None else self._within
        return [each for each in self._fitting() if self._rehearsal.loss(each).mean <= within]

    def _finalists(self) -> list[Option]:
        """For a tolerance, the cheapest summaries that seem to meet it and have not been repeated; else the best."""
        if tolerable := [each for each in self._tolerable() if each != WHOLE]:
            return [each for each in tolerable if len(self._rehearsal.tried[each]) < _REPEATS][:_FINALISTS]
        ranked = sorted(self._fitting(), key=self._rehearsal.merit, reverse=True)
        return list(dict.fromkeys([*self._best_usual(ranked), *ranked]))[:_FINALISTS]

    def _best_usual(self, options: Iterable[Option]) -> list[Option]:
        """One, or none."""
        return sorted((each for each in options if each.resolution in self._usual), key=self._rehearsal.merit)[-1:]

    def _choose(self) -> Option:
        rehearsal = self._rehearsal
        repeated = [each for each in self._fitting() if len(rehearsal.tried[each]) >= _REPEATS]
        if self._within is None and WHOLE in repeated:
            return WHOLE
        summaries = [each for each in repeated if each != WHOLE]
        tolerable = [each for each in self._tolerable() if each in summaries]
        if sure := list(filter(self.is_sure, tolerable)):
            return sure[0]
        if tolerable:  # none is sure to do, so take the likeliest
            return max(tolerable, key=rehearsal.merit)
        if WHOLE in repeated:
            return WHOLE
        # Among many that the windows at hand cannot tell apart, the best is mostly the luckiest.
        best = max(repeated, key=rehearsal.merit)
        return next((each for each in self._best_usual(repeated) if not rehearsal.surely_beats(best, each)), best)
