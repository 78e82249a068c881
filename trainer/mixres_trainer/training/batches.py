"""From draws to augmented batches with weighted targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer.data.windows import Integers
from mixres_trainer.models.classifier import Classifier
from mixres_trainer.training.augment import choose_augmentations
from mixres_trainer.training.augment.draws import Context, find_triads
from mixres_trainer.training.augment.images import SMALLEST_SHARE, mix
from mixres_trainer.training.recipe import Recipe, loss_weights
from mixres_trainer.training.sampler import Draw, Sampler

_GROUP_VALUES = 2**20
_MOST_GROUP_STEPS = 16


class Batch(NamedTuple):
    """The inputs and targets of one optimiser step. `inputs` is [batch, channels, *size]."""

    inputs: Tensor
    targets: Tensor
    """[batch, classes]. A row sums to its sample's weight in the loss."""
    pools: Integers
    """The number of the pool that each sample was drawn from, in rising order."""


class Batches:
    """Turns the sampler's draws into augmented batches on the training device.

    It prepares `group_steps` steps at once, because on small windows each call into torch costs more than its work.
    `targets` holds each window's class number, and `steps` is the length of the whole fit.
    """

    def __init__(
        self,
        sampler: Sampler,
        targets: Integers,
        classifier: Classifier,
        front_end: FrontEnd,
        recipe: Recipe,
        device: str,
    ) -> None:
        self._sampler, self._targets, self._recipe, self._device = sampler, targets, recipe, device
        self._enlarge = classifier.enlarge if recipe.feed == "grid" else lambda batch: batch
        self._changes = choose_augmentations(front_end, recipe.augment)
        self.steps = recipe.total_steps(sampler.steps_per_epoch)
        values = len(front_end.stream.channels) * math.prod(front_end.shape)
        self.group_steps = max(1, min(_MOST_GROUP_STEPS, _GROUP_VALUES // (recipe.batch_size * values)))

        parts = [sampler.pools[number].examples.take(places) for number, places in sampler.sample.items()]
        self.sample = torch.cat([classifier.enlarge(part.to(device)) for part in parts])
        """Some inputs on the common grid, as they are before augmentation."""
        black, white = min(0.0, float(parts[0].min())), float(parts[0].max())
        self._context = Context(find_triads(front_end.stream.channels), black, white if white > black else black + 1)
        self._classes = int(targets[targets >= 0].max()) + 1
        sizes = np.array([math.prod(pool.examples.size) for pool in sampler.pools])
        self._may_mix = sizes >= SMALLEST_SHARE * sizes[0]
        self._is_low = np.array([pool.is_low for pool in sampler.pools], int)

    def prepare(self, first_step: int, draws: Sequence[Draw]) -> list[Batch]:
        """Return one batch for each draw. They are for consecutive steps, which start at `first_step`."""
        inputs: list[list[Tensor]] = [[] for _ in draws]
        labels: list[list[Integers]] = [[] for _ in draws]
        for number, pool in enumerate(self._sampler.pools):
            if places := {step: draw[number] for step, draw in enumerate(draws) if number in draw}:
                batch = self._enlarge(pool.examples.take(np.concatenate(list(places.values()))).to(self._device))
                for change in self._changes:
                    batch = change(batch, self._context)
                for (step, own), part in zip(places.items(), batch.split(list(map(len, places.values()))), strict=True):
                    inputs[step].append(part)
                    labels[step].append(self._targets[pool.examples.rows[own]])
        pools = [np.repeat(list(draw), list(map(len, draw.values()))) for draw in draws]
        weights = [np.take(self._weights(first_step + step), self._is_low[own]) for step, own in enumerate(pools)]
        smoothing = self._recipe.label_smoothing
        hot = nn.functional.one_hot(
            torch.from_numpy(np.concatenate([np.concatenate(each) for each in labels])), self._classes
        )
        targets = (hot * (1 - smoothing) + smoothing / self._classes) * torch.tensor(np.concatenate(weights))[:, None]
        by_step = targets.to(self._device, torch.float32).chunk(len(draws))
        return list(map(self._batch, map(torch.cat, inputs), by_step, pools))

    def _batch(self, inputs: Tensor, targets: Tensor, pools: Integers) -> Batch:
        """Make one step's batch, with Mixup or CutMix if the recipe asks for it."""
        if self._recipe.mix_probability:
            eligible = torch.from_numpy(np.flatnonzero(self._may_mix[pools])).to(self._device)
            inputs, targets = mix(inputs, targets, eligible, self._recipe.mix_probability)
        return Batch(inputs, targets, pools)

    def _weights(self, step: int) -> tuple[float, float]:
        """Return the loss weights at this step, of the finest resolution and of all others."""
        recipe, sampler = self._recipe, self._sampler
        progress = step // sampler.steps_per_epoch / recipe.epochs if recipe.epochs else step / self.steps
        return loss_weights(
            recipe.weighting,
            progress,
            low_ratio=sampler.low_ratio,
            low_batch_share=sampler.low_batch_share,
            rescale=recipe.rescale,
        )
