"""From guesses to accuracy, F1 and confusion."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mixres_trainer.data.windows import Integers, Windows
from mixres_trainer.evaluation.metrics import Breakdown, ClassScore, Score


class Scorer:
    """Takes windows' rows, and for each the place of a model's guess among its `labels`."""

    def __init__(self, windows: Windows, labels: Sequence[str]) -> None:
        self._windows = windows
        self._labels = list(dict.fromkeys([*labels, *windows.label.names]))
        self._places = np.array([self._labels.index(name) for name in windows.label.names])

    def breakdown(self, rows: Integers, guesses: Integers) -> Breakdown:
        truth, subjects = self._places[self._windows.label.codes[rows]], self._windows.subject.codes[rows]
        per_class = {
            self._labels[place]: ClassScore(test_windows=int(count), precision=precision, recall=recall, f1=f1)
            for place, (count, precision, recall, f1) in enumerate(self._by_class(truth, guesses).tolist())
            if count
        }
        per_subject = {
            self._windows.subject.names[code]: self._score(truth[subjects == code], guesses[subjects == code])
            for code in np.unique(subjects)
        }
        return Breakdown(**dict(self._score(truth, guesses)), per_class=per_class, per_subject=per_subject)

    def confusion(self, rows: Integers, guesses: Integers) -> dict[str, dict[str, int]]:
        truth, found = self._places[self._windows.label.codes[rows]], dict[str, dict[str, int]]()
        for (true, guess), count in zip(*np.unique(np.c_[truth, guesses], axis=0, return_counts=True), strict=True):
            found.setdefault(self._labels[true], {})[self._labels[guess]] = int(count)
        return found

    def _score(self, truth: Integers, guesses: Integers) -> Score:
        counts, _, _, f1 = self._by_class(truth, guesses).T
        return Score(test_windows=len(truth), accuracy=(truth == guesses).mean(), macro_f1=f1[counts > 0].mean())

    def _by_class(self, truth: Integers, guesses: Integers) -> NDArray[np.float64]:
        """For each label: its windows, precision, recall and F1."""
        true, guessed, right = (
            np.bincount(each, minlength=len(self._labels)) for each in (truth, guesses, truth[truth == guesses])
        )
        return np.stack([true, right / guessed.clip(1), right / true.clip(1), 2 * right / (true + guessed).clip(1)], 1)
