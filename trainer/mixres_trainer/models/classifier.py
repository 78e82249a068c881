"""All that a model file holds: from a view of a window, at any resolution, to logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer.models.arrn import ARRN
from mixres_trainer.models.base import Size
from mixres_trainer.models.inputs import WaveformInput, input_layer
from mixres_trainer.models.resize import resample, resize
from mixres_trainer.models.statistics import StatisticsBySize, running_statistics


class Classifier(nn.Module):
    """`build` takes the channels and the full size. `own_sizes` are those that the network is trained at.

    Without them it is trained on the common grid, and inputs are brought to that. An ARRN needs no help:
    it gives the same answer for a small input as for the enlarged one.
    """

    def __init__(
        self, front_end: FrontEnd, build: Callable[[int, Size], nn.Module], own_sizes: Sequence[Size] = ()
    ) -> None:
        super().__init__()
        self.grid = front_end.shape
        self.input = input_layer(front_end)
        self.network = build(self.input.channels, self.input.output_size)
        self.skips = isinstance(self.network, ARRN)
        self._enlarges = not own_sizes and not self.skips
        self.statistics: StatisticsBySize | None = None
        if len(own_sizes) > 1 and running_statistics(self.network):
            # An ARRN has no statistics for the levels that a size skips.
            self.statistics = StatisticsBySize(self.network, own_sizes, never_smaller=self.skips)

    def forward(self, window: Tensor) -> Tensor:
        if not self._enlarges:
            batch = self.input(window)
        elif isinstance(self.input, WaveformInput):  # the same, but with fewer digits lost to a large offset
            batch = self.enlarge(self.input(window))
        else:
            batch = self.input(self.enlarge(window))
        if self.statistics is None:
            logits: Tensor = self.network(batch)
        else:
            logits = torch.func.functional_call(self.network, self.statistics(window), (batch,))
        return logits

    def enlarge(self, window: Tensor) -> Tensor:
        """To the common grid. For an ARRN, in the one way that adds nothing for its finer levels to see."""
        if not isinstance(self.network, ARRN):
            return resize(window, self.grid)
        size = self.network.sizes[0]
        if window.dim() == len(size) + 2:
            level = window.mean(list(range(2, window.dim())), keepdim=True)  # a large one would cost digits
            return resample(window - level, size, self.network.pieces) + level
        spectra = resize(window, (self.grid[0], window.shape[3]))
        return resample(spectra.flatten(1, 2), size).unflatten(1, spectra.shape[1:3])  # type: ignore[no-any-return]
