"""The task of any number of tags for each window. A window that has none is background."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from mixres_shared.annotation import MAX_TAGS
from mixres_shared.stream import Text
from mixres_shared.tasks.task import Answer, Floats, Outputs, Task, novelties


class TagTask(Task):
    """Gives each of `labels` whose probability reaches its threshold. Its rule keeps a tag on through a dip."""

    kind: Literal["tags"] = "tags"
    labels: tuple[Text, ...] = Field(min_length=1)
    thresholds: tuple[float, ...] = ()
    """One for each tag. Without them, every threshold is a half."""
    hold: float = Field(1.0, gt=0, le=1)
    """A tag that the window before had stays on while its probability is at least this share of its threshold."""

    @model_validator(mode="after")
    def _has_a_threshold_for_each_tag(self) -> Self:
        if len(self.thresholds) not in (0, len(self.labels)):
            raise ValueError("give one threshold for each tag, or none")
        return self

    @property
    def rule(self) -> str | None:
        return "holding through dips" if self.hold < 1 else None

    def without_rule(self) -> Self:
        return self.model_copy(update={"hold": 1.0})

    def beliefs(self, outputs: Outputs) -> Floats:
        return np.asarray(np.exp(-np.logaddexp(0, -outputs.first.astype(np.float64))))

    def revise(self, own: Floats, before: Floats) -> Floats:
        is_held = self.present(before) & self.present(own / self.hold)
        return np.where(is_held, np.maximum(own, self.thresholds or 0.5), own)

    def present(self, beliefs: Floats) -> NDArray[np.bool_]:
        """Return which tags are on, for beliefs of the shape [..., tags]."""
        return beliefs >= np.asarray(self.thresholds or 0.5)

    def answers(self, outputs: Outputs, beliefs: Floats) -> list[Answer]:
        """The confidence is the probability of the least likely tag given, or for background that of having none."""
        found = []
        for own, is_on, novelty in zip(beliefs, self.present(beliefs), novelties(outputs), strict=True):
            places = sorted(np.flatnonzero(is_on), key=lambda place: -own[place])[:MAX_TAGS]
            confidence = own[places].min() if places else np.prod(1 - own)
            found.append(Answer(tuple(sorted(self.labels[each] for each in places)), float(confidence), novelty))
        return found
