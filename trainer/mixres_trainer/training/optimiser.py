"""The optimiser, and its learning rate over time."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from mixres_trainer.models.base import Rate, Settings


class OptimiserSettings(Settings):
    name: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = Field(3e-3, gt=0, le=1e4)
    final_learning_rate: float = Field(0.0, ge=0)
    warmup_share: Rate = 0.1
    weight_decay: float = Field(0.05, ge=0, le=1e4)
    momentum: Rate = 0.9
    """For AdamW, the first beta."""
    clip_norm: float | None = Field(None, gt=0)
    fine_tune_factor: float = Field(0.3, gt=0, le=10)
    """What the learning rate is multiplied by when a fit starts from another run."""

    @model_validator(mode="after")
    def _anneals(self) -> Self:
        if self.final_learning_rate > self.learning_rate:
            raise ValueError("final_learning_rate is above learning_rate")
        return self

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        parameters, rate, decay = model.parameters(), self.learning_rate, self.weight_decay
        if self.name == "sgd":
            return torch.optim.SGD(parameters, rate, self.momentum, weight_decay=decay, foreach=True)
        return torch.optim.AdamW(parameters, rate, (self.momentum, 0.999), weight_decay=decay, fused=True)

    def rate(self, step: int, steps: int) -> float:
        """Up in a line, then down along half a cosine. Steps count from 0."""
        warmup = round(self.warmup_share * steps)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        return self.final_learning_rate + left * (self.learning_rate - self.final_learning_rate)
