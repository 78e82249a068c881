"""The pace picks the resolution that a model reads.

That is the finest within the latency budget, or a quicker one while the model is behind.
"""

import math

from mixres_shared.signal.resolution import Resolution

_WORTH_A_STEP = 0.9
"""A coarser resolution is only worth using if it takes less than this share of the finer one's time."""
_SMOOTHING = 0.2
_CALM_RUNS = 30
"""The pace steps back up after this many runs in a row in which the finer resolution would have fitted easily."""
_COMFORTABLE = 0.7


class Pace:
    """Steps a model among its resolutions. `latencies_ms` holds their times in the model's trial, finest first."""

    def __init__(self, latencies_ms: dict[Resolution, float], budget_ms: float) -> None:
        self.budget_ms = budget_ms
        self._steps: list[tuple[Resolution, float]] = []
        for resolution, latency in latencies_ms.items():
            last = self._steps[-1][1] if self._steps else math.inf
            if latency < _WORTH_A_STEP * last or latency <= budget_ms < last:
                self._steps.append((resolution, latency))
        fitting = (at for at, (_, latency) in enumerate(self._steps) if latency <= budget_ms)
        self._first = self._at = next(fitting, len(self._steps) - 1)
        self.latency_ms = self._steps[self._at][1]
        """A moving average of the time for one window."""
        self._calm = 0

    @property
    def resolution(self) -> Resolution:
        """The resolution at which the model should read its next windows."""
        return self._steps[self._at][0]

    def too_slow(self) -> str | None:
        """Return why the model cannot keep to its budget at any resolution, or None if it can."""
        if (least := self._steps[-1][1]) <= self.budget_ms:
            return None
        return f"it takes {least:.3g} ms for a window at best, and the latency budget is {self.budget_ms:g} ms"

    def observe(self, latency_ms: float, *, is_behind: bool, may_step: bool) -> None:
        """Take in the time that a window took, and with `may_step`, move to a quicker or a finer resolution."""
        self.latency_ms += _SMOOTHING * (latency_ms - self.latency_ms)
        if not may_step:
            return
        if is_behind or self.latency_ms > self.budget_ms:
            self._move(min(self._at + 1, len(self._steps) - 1))
        elif self._at > self._first:
            self._calm = self._calm + 1 if self._expected(self._at - 1) < _COMFORTABLE * self.budget_ms else 0
            if self._calm >= _CALM_RUNS:
                self._move(self._at - 1)

    def _move(self, to: int) -> None:
        self._at, self.latency_ms, self._calm = to, self._expected(to), 0

    def _expected(self, at: int) -> float:
        """Estimate another step's latency, since whatever slows the machine now would slow that step alike."""
        return self.latency_ms if at == self._at else self.latency_ms * self._steps[at][1] / self._steps[self._at][1]
