"""The search: sizes, then methods, then quantisers, then shares, each near the bytes that matter; then repeats."""

import math
from collections.abc import Callable, Iterable, Sequence

from mixres_shared.signal.resolution import FULL, Resolution
from mixres_trainer.planning.options import SHARES, WHOLE, Family, Ladder, Option, as_options
from mixres_trainer.planning.rehearsal import Rehearsal

_REPEATS = 3
_FINALISTS = 4
_FINALS = 3


class Search:
    """`allowed` is in the unit of `cost`, and infinite without a budget. A `full_share` fixes that."""

    def __init__(
        self,
        rehearsal: Rehearsal,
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
