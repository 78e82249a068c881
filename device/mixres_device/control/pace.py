"""Which resolution a model runs at: the finest that fits its latency budget, and a quicker one while it is behind."""

from mixres_shared.signal.resolution import Resolution

_WORTH_A_STEP = 0.9
_SMOOTHING = 0.2
_CALM_RUNS = 30
_COMFORTABLE = 0.7


class Pace:
    """`latencies_ms` are from the model's trial, finest first."""

    def __init__(self, latencies_ms: dict[Resolution, float], budget_ms: float) -> None:
        self.budget_ms = budget_ms
        self._steps: list[tuple[Resolution, float]] = []
        for resolution, latency in latencies_ms.items():
            if (
                not self._steps
                or latency < _WORTH_A_STEP * self._steps[-1][1]
                or latency <= budget_ms < self._steps[-1][1]
            ):
                self._steps.append((resolution, latency))
        fitting = (at for at, (_, latency) in enumerate(self._steps) if latency <= budget_ms)
        self._first = self._at = next(fitting, len(self._steps) - 1)
        self.latency_ms = self._steps[self._at][1]
        """Of one window, lately."""
        self._calm = 0

    @property
    def resolution(self) -> Resolution:
        return self._steps[self._at][0]

    def too_slow(self) -> str | None:
        if (least := self._steps[-1][1]) <= self.budget_ms:
            return None
        return f"it takes {least:.3g} ms for a window at best, and the latency budget is {self.budget_ms:g} ms"

    def note(self, latency_ms: float, *, is_behind: bool, may_step: bool) -> None:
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
        """Whatever slows the machine now would slow that resolution alike."""
        return self.latency_ms if at == self._at else self.latency_ms * self._steps[at][1] / self._steps[self._at][1]
