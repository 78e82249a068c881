"""Mixup and CutMix: pairs of samples are blended, and so are their targets."""

import torch
from torch import Tensor

from mixres_trainer.training.augment.draws import boxes

SMALLEST_SHARE = 0.1
"""Windows with less than this share of the finest ones' values are left unmixed."""


def mix(inputs: Tensor, targets: Tensor, eligible: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """With that probability, one of the two for the batch. `eligible` are the places of those that take part."""
    chance, which, kept = torch.rand(3).tolist()
    if chance >= probability or len(eligible) < 2:
        return inputs, targets
    partners = eligible[torch.randperm(len(eligible), device=eligible.device)]
    own, axes = inputs[eligible], inputs.dim() - 2
    if which < 0.5:
        mixed, taken = own.lerp(inputs[partners], 1 - kept), own.new_full((len(own), 1), 1 - kept)
    else:
        inside = boxes(own, [own.new_tensor((1 - kept) ** (1 / axes))] * axes)
        mixed, taken = torch.where(inside, inputs[partners], own), inside.flatten(1).float().mean(1, keepdim=True)
    blended = targets[eligible].lerp(targets[partners], taken)
    return inputs.index_copy(0, eligible, mixed), targets.index_copy(0, eligible, blended)
