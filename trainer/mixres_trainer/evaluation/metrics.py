"""The scores of a model as their JSON holds them, and how they are computed from its answers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, computed_field

from mixres_trainer.data.windows import Integers, Windows


class Figures(BaseModel):
    """The base of immutable results that are written as JSON."""

    model_config = ConfigDict(frozen=True)


class Score(Figures):
    """How well a model does on a set of test windows. Accuracy and F1 lie between 0 and 1."""

    test_windows: int
    accuracy: float
    macro_f1: float
    """The mean F1 of the labels that the test windows have."""


class ClassScore(Figures):
    """How well a model finds one label. `test_windows` counts the windows that truly have it."""

    test_windows: int
    precision: float
    recall: float
    f1: float


class Breakdown(Score):
    """A score, with its parts for each label and each subject."""

    per_class: dict[str, ClassScore]
    per_subject: dict[str, Score]


class TimedBreakdown(Breakdown):
    """A breakdown, with the time that the model takes."""

    latency_ms: float
    """The time for one window in onnxruntime on one thread, without the front end."""


class ResolutionScore(TimedBreakdown):
    """How a model does at one resolution, and what that resolution costs."""

    resolution: str
    trained: bool
    """Whether the model had training windows at this resolution."""
    window_bytes: float
    """The bytes on the wire for one window, in a batch of 256."""
    without_skipping: TimedBreakdown | None = None
    """For an ARRN, the scores when the input is enlarged and so passes through every level."""


class Evaluation(Breakdown):
    """The whole result of testing a model.

    The scores at the top level take each test window once, at the best resolution that there is of it. `resolutions`
    has the scores at each resolution, the finest first.
    """

    test_split: str
    """How the test windows were chosen."""
    confusion: dict[str, dict[str, int]]
    """The number of windows by true label and then by predicted label. Zeros are left out."""
    resolutions: list[ResolutionScore]
    caveats: list[str]
    """Sentences that say what the accuracy does not show."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy_by_resolution(self) -> dict[str, float]:
        """The accuracy at each resolution that was tested."""
        return {each.resolution: each.accuracy for each in self.resolutions}


class Fold(Score):
    """The score of one fold of a cross-validation, and what that fold held out."""

    test_split: str


class CurvePoint(Figures):
    """One point of the learning curves: the training loss and the test accuracy at a step, by resolution."""

    step: int
    loss: dict[str, float]
    test_accuracy: dict[str, float]


class Scorer:
    """Compares a model's answers with the windows' labels.

    Its methods take the `rows` of some windows and one guess for each, which is an index into the model's `labels`. A
    window whose label the model does not know always counts as wrong.
    """

    def __init__(self, windows: Windows, labels: Sequence[str]) -> None:
        self._windows = windows
        self._labels = list(dict.fromkeys([*labels, *windows.label.names]))
        self._places = np.array([self._labels.index(name) for name in windows.label.names])

    def breakdown(self, rows: Integers, guesses: Integers) -> Breakdown:
        """Return the scores over all the rows, for each label and for each subject."""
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
        """Count the rows by true label and then by predicted label."""
        truth, counts = self._places[self._windows.label.codes[rows]], dict[str, dict[str, int]]()
        for (true, guess), count in zip(*np.unique(np.c_[truth, guesses], axis=0, return_counts=True), strict=True):
            counts.setdefault(self._labels[true], {})[self._labels[guess]] = int(count)
        return counts

    def _score(self, truth: Integers, guesses: Integers) -> Score:
        counts, _, _, f1 = self._by_class(truth, guesses).T
        return Score(test_windows=len(truth), accuracy=(truth == guesses).mean(), macro_f1=f1[counts > 0].mean())

    def _by_class(self, truth: Integers, guesses: Integers) -> NDArray[np.float64]:
        """Return each label's number of windows, precision, recall and F1, with the shape [labels, 4]."""
        true, guessed, right = (
            np.bincount(each, minlength=len(self._labels)) for each in (truth, guesses, truth[truth == guesses])
        )
        return np.stack([true, right / guessed.clip(1), right / true.clip(1), 2 * right / (true + guessed).clip(1)], 1)
