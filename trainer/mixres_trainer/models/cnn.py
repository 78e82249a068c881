"""A small convolutional network, for one axis or two."""

import math

import torch
from torch import Tensor, nn

_WIDTHS = (64, 64, 64, 64)
_LAST_SIZE = 8


class CNN(nn.Module):
    """Group normalisation keeps no running statistics, which would suit one resolution and ruin the others."""

    def __init__(self, channels: int, grid: tuple[int, ...], classes: int) -> None:
        super().__init__()
        convolution, kernel = (nn.Conv1d, 5) if len(grid) == 1 else (nn.Conv2d, 3)
        shrink = max(grid) / (_LAST_SIZE if len(grid) == 1 else _LAST_SIZE / 2)
        halvings = max(0, math.ceil(math.log2(shrink)))
        # A long signal begins with narrow layers that shorten it quickly.
        quarterings = math.ceil(max(0, halvings - len(_WIDTHS) + 1) / 2)
        halvings -= 2 * quarterings
        plan = [(16 if step == 0 else 32, 4, 2 * kernel - 1) for step in range(quarterings)]
        plan += [(width // len(grid), 2 if step < halvings else 1, kernel) for step, width in enumerate(_WIDTHS)]
        layers: list[nn.Module] = []
        for width, stride, size in plan:
            layers += [convolution(channels, width, size, stride, size // 2), nn.GroupNorm(4, width), nn.ReLU()]
            channels = width
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * channels, classes))

    def forward(self, batch: Tensor) -> Tensor:
        features = self.features(batch).flatten(2)
        logits: Tensor = self.head(torch.cat([features.mean(2), features.amax(2)], dim=1))
        return logits
