"""The figures of a run and of an evaluation, as their JSON holds them."""

from pydantic import BaseModel, ConfigDict, computed_field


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
