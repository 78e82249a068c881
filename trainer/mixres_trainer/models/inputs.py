"""A model's first layer: it makes any unit one scale."""

import torch
from torch import Tensor, nn

from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer.models.resizing import resize

_DECIBELS_PER_UNIT = 15.0
_RANGE_DB = 55.0


class WaveformInput(nn.Module):
    """Standardises each channel."""

    centre: Tensor
    spread: Tensor

    def __init__(self, channels: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.channels, self.output_size = channels, grid
        self.register_buffer("centre", torch.zeros(channels, *[1] * len(grid)))
        self.register_buffer("spread", torch.ones(channels, *[1] * len(grid)))

    def calibrate(self, batch: Tensor) -> None:
        spread, centre = torch.std_mean(batch.double().transpose(0, 1).flatten(1), dim=1)
        is_constant = spread <= 1e-6 * centre.abs()
        self.centre.copy_(centre.view_as(self.centre))
        self.spread.copy_(torch.where(is_constant, centre.abs().clamp_min(1), spread).view_as(self.spread))

    def plausible(self, noise: Tensor) -> Tensor:
        """Standard normal noise, at the scale of real inputs."""
        return self.centre + self.spread * noise

    def forward(self, batch: Tensor) -> Tensor:
        return (batch - self.centre) / self.spread


class SpectrumInput(nn.Module):
    """Makes the bands channels along time. They are relative to the window's level, which is one more channel."""

    usual_level: Tensor

    def __init__(self, channels: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.channels, self.bands, self.output_size = channels * (grid[0] + 1), grid[0], grid[1:]
        self.register_buffer("usual_level", torch.zeros(channels, 1, 1))

    def calibrate(self, batch: Tensor) -> None:
        self.usual_level.copy_(batch.amax((2, 3), keepdim=True).median(0).values)

    def plausible(self, noise: Tensor) -> Tensor:
        return self.usual_level + _DECIBELS_PER_UNIT * (noise - 3)

    def forward(self, batch: Tensor) -> Tensor:
        batch = resize(batch, (self.bands, batch.shape[3]))
        level = batch.amax((2, 3), keepdim=True)
        shape = (batch - level).clamp_min(-_RANGE_DB) + 0.7 * _RANGE_DB
        loudness = (level - self.usual_level).clamp(-_RANGE_DB, _RANGE_DB).expand(-1, -1, -1, batch.shape[3])
        return torch.cat([shape, loudness], dim=2).flatten(1, 2) / _DECIBELS_PER_UNIT


def input_layer(front_end: FrontEnd) -> WaveformInput | SpectrumInput:
    layer = SpectrumInput if front_end.view == "spectrum" else WaveformInput
    return layer(len(front_end.stream.channels), front_end.shape)
