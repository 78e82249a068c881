"""The task of one class for each window."""

from typing import Literal, Self

import numpy as np
from pydantic import Field

from mixres_shared.stream import Text
from mixres_shared.tasks.task import Answer, Floats, Outputs, Task, novelties, softmax

UNKNOWN = "(unknown)"
"""The answer for a window that is like nothing the model knows."""


class ClassTask(Task):
    """Chooses one of `labels`, or none of them. Its rule is the forward filter of a hidden Markov model."""

    kind: Literal["class"] = "class"
    labels: tuple[Text, ...] = Field(min_length=1)
    memory: float = Field(0.0, ge=0, lt=1)
    """The probability that the class carries over from one window to the next. Otherwise any class may follow."""
    weight: float = Field(1.0, gt=0, le=1)
    """The rule raises a window's own beliefs to this power, since neighbours' mistakes are not independent."""

    @property
    def rule(self) -> str | None:
        return "smoothing" if self.memory else None

    def without_rule(self) -> Self:
        return self.model_copy(update={"memory": 0.0, "weight": 1.0})

    def beliefs(self, outputs: Outputs) -> Floats:
        return softmax(outputs.first)

    def revise(self, own: Floats, before: Floats) -> Floats:
        joint = own**self.weight * (self.memory * before + (1 - self.memory) / len(own))
        return np.asarray(joint / joint.sum())

    def answers(self, outputs: Outputs, beliefs: Floats) -> list[Answer]:
        best = zip(beliefs.argmax(1), beliefs.max(1).tolist(), novelties(outputs), strict=True)
        return [
            Answer(UNKNOWN, 1 - 1 / novelty, novelty)
            if novelty and novelty > 1
            else Answer(self.labels[place], confidence, novelty)
            for place, confidence, novelty in best
        ]
