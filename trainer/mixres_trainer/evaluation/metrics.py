"""The figures of a run and of an evaluation as their JSON holds them, and how they follow from a model's answers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, computed_field

from mixres_trainer.data.windows import Integers, Windows


class Figures(BaseModel):
    model_config = ConfigDict(frozen=True)


class Score(Figures):
    test_windows: int
    accuracy: float
    macro_f1: float
    """Over the labels that the test windows have."""


class ClassScore(Figures):
    test_windows: int
    precision: float
    recall: float
    f1: float


class Breakdown(Score):
    per_class: dict[str, ClassScore]
    per_subject: dict[str, Score]


class Timed(Breakdown):
    latency_ms: float
    """Of one window in onnxruntime on one thread, without the front end."""


class ResolutionScore(Timed):
    resolution: str
    trained: bool
    window_bytes: float
    """In a batch of 256."""
    without_skipping: Timed | None = None
    """An ARRN's, when the input is enlarged and passes every level."""


class Evaluation(Breakdown):
    """Its own scores take each test window at the best resolution that there is of it."""

    test_split: str
    confusion: dict[str, dict[str, int]]
    """By true label, then by predicted label. Zeros are left out."""
    resolutions: list[ResolutionScore]
    caveats: list[str]
    """What the accuracy does not show."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy_by_resolution(self) -> dict[str, float]:
        return {each.resolution: each.accuracy for each in self.resolutions}


class Fold(Score):
    test_split: str


class Point(Figures):
    """Of the learning curves, by resolution."""

    step: int
    loss: dict[str, float]
    test_accuracy: dict[str, float]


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
