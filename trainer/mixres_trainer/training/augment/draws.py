"""What augmentations share: facts about the signal, random draws for each sample, and torch's companion libraries."""

import importlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from mixres_shared.errors import MixresError

_AXIS = re.compile(r"(?<![a-zA-Z])[xyz](?![a-zA-Z])|(?<![A-Z])[XYZ](?![a-zA-Z])|(?<=^[agm])[xyz]$|(?<=acc)[xyz]$")


@dataclass(frozen=True)
class Context:
    """What an augmentation may need to know about the stream, besides the batch."""

    triads: list[list[int]]
    """The channel numbers of x, y and z, for each three-axis sensor."""
    black: float
    """The value of a black pixel."""
    white: float
    """The value of a white pixel."""


def find_triads(channels: Sequence[str]) -> list[list[int]]:
    """Return the channel numbers of x, y and z for each three-axis sensor, judging by the channels' names."""
    sensors: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(channels):
        if axis := _AXIS.search(name):
            sensors[name[: axis.start()] + name[axis.end() :]][axis[0].lower()] = index
    return [[axes[axis] for axis in "xyz"] for axes in sensors.values() if len(axes) == 3]


def uniform(batch: Tensor, low: float, high: float) -> Tensor:
    """Draw one uniform number for each sample, shaped [batch, 1, ...] so that it broadcasts over the batch."""
    return batch.new_empty(len(batch), *[1] * (batch.dim() - 1)).uniform_(low, high)


def boxes(batch: Tensor, shares: Sequence[Tensor]) -> Tensor:
    """Return a mask, [batch, 1, *size], of one randomly placed box a sample, which spans `shares` of the axes."""
    inside = torch.ones((), dtype=torch.bool, device=batch.device)
    for axis, share in enumerate(shares, start=2):
        length = batch.shape[axis]
        extent = (share * length).round().clamp(max=length)
        first = (uniform(batch, 0, 1) * (length - extent + 1)).floor()
        places = torch.arange(length, device=batch.device).view(-1, *[1] * (batch.dim() - axis - 1))
        inside = inside & (places >= first) & (places < first + extent)
    return inside


def library(name: str) -> ModuleType:
    """Import a module of torchaudio or torchvision on first use.

    They are slow to load, and fail to load beside a torch of another build. The error then says how to mend that.
    """
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        package = name.partition(".")[0]
        raise MixresError(
            f"This augmentation needs {package}, which does not load beside torch {torch.__version__}: "
            f"{str(error)[:150]}. Install the two together: pip install --force-reinstall torch {package}"
        ) from None
