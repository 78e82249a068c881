"""Weights to and from the disk."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_trainer.data import archives


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    return archives.pack({name: each.detach().cpu().numpy() for name, each in tensors.items()})


def unpack(path: Path) -> dict[str, Tensor]:
    return {name: torch.from_numpy(each) for name, each in archives.unpack(path).items()}


def restore(model: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Unlike torch's own, it changes nothing unless all fits, and names the first thing that does not."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        found, wanted = (list(each[name].shape) if name in each else "nothing" for each in (weights, own))
        if found != wanted:
            raise MixresError(f"{origin} does not match the model: for {name} it has {found}, not {wanted}.")
    model.load_state_dict(weights)
