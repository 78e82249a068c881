"""Batch normalisation's running statistics, kept apart for each size.

When each batch holds one size, training normalises each size by its own statistics. One running average of them all
fits none, and ruins the model at test time while the training loss looks fine.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mixres_trainer.models.base import Size
from mixres_trainer.models.resize import size_of


class StatisticsBySize(nn.Module):
    """Stands in for the statistics of any network's own layers. An input takes those of the nearest size.

    With `never_smaller` it takes the nearest that is at least as large, if there is one.
    """

    values: Tensor

    def __init__(self, network: nn.Module, sizes: Sequence[Size], *, never_smaller: bool) -> None:
        super().__init__()
        self.sizes, self._penalty = list(sizes), 100.0 * never_smaller
        own = running_statistics(network)
        self._lengths = {name: len(each) for name, each in own.items()}
        self.register_buffer("values", torch.cat(list(own.values())).repeat(len(sizes), 1))

    def forward(self, window: Tensor) -> dict[str, Tensor]:
        """By the network's names. In training they are views, so that the layers update them in place."""
        excess = size_of(window).log() - torch.tensor(self.sizes).log()
        nearest = (excess.abs() + self._penalty * excess.relu()).sum(1).argmin(0, keepdim=True)
        row = self.values[nearest][0] if torch.compiler.is_exporting() else self.values[int(nearest)].data
        parts = row.split(list(self._lengths.values()))
        return dict(zip(self._lengths, parts, strict=True))


@contextmanager
def with_momentum(network: nn.Module, momentum: float) -> Iterator[None]:
    """How far a batch moves the running statistics meanwhile: 0 is not at all, and 1 replaces them."""
    usual = {layer: layer.momentum for layer in network.modules() if isinstance(layer, _BatchNorm)}
    for layer in usual:
        layer.momentum = momentum
    try:
        yield
    finally:
        for layer, own in usual.items():
            layer.momentum = own


def running_statistics(network: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in network.named_buffers() if name.endswith(("running_mean", "running_var"))}
