"""Random changes that leave a label as it is, chosen to suit the signal."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mixres_shared.signal.front_end import FrontEnd

_ROTATION_RADIANS = 0.2
_GAIN = 0.15
_LEVEL_DB = 6.0
_TILT_DB = 6.0
_SHIFT_SHARE = 0.1
_STRETCH = 0.15
_AXIS = re.compile(r"(?<![a-zA-Z])[xyz](?![a-zA-Z])|(?<![A-Z])[XYZ](?![a-zA-Z])|(?<=^[agm])[xyz]$|(?<=acc)[xyz]$")


class Augmenter:
    def __init__(self, front_end: FrontEnd, chance: torch.Generator) -> None:
        self._front_end = front_end
        self._chance = chance
        self._triads = find_triads(front_end.stream.channels)

    def __call__(self, batch: Tensor) -> Tensor:
        if self._front_end.view == "spectrum":
            return self._spectra(batch)
        return self._images(batch) if batch.dim() == 4 else self._waveforms(batch)

    def _waveforms(self, batch: Tensor) -> Tensor:
        batch = _warp(
            batch, self._uniform(len(batch), _STRETCH).exp(), self._uniform(len(batch), 2 * _SHIFT_SHARE), "reflection"
        )
        level = batch.mean(-1, keepdim=True)  # gravity or air pressure does not grow with vigour
        batch = level + (batch - level) * self._uniform(len(batch), _GAIN).exp()[:, None, None]
        if self._triads:
            vectors = torch.randn(len(batch), 3, generator=self._chance) * _ROTATION_RADIANS
            rotations = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3)[None], vectors[:, None]))
            for triad in self._triads:  # the sensors of one device turn together
                batch[:, triad] = rotations @ batch[:, triad]
        return batch

    def _spectra(self, batch: Tensor) -> Tensor:
        count, _, bands, _ = batch.shape
        stretch, shift = self._uniform(count, _STRETCH).exp(), self._uniform(count, _SHIFT_SHARE)
        floor = batch.amin((2, 3), keepdim=True)
        batch = _warp((batch - floor).flatten(1, 2), stretch, shift, "zeros").view_as(batch) + floor
        tilt = self._uniform(count, _TILT_DB)[:, None] * torch.linspace(-1, 1, bands)
        coloured = batch + tilt[:, None, :, None]
        # The front end's floor is flat whatever the microphone, so it stays flat here.
        return (
            torch.where(batch > floor + 1, coloured.maximum(floor), batch)
            + self._uniform(count, _LEVEL_DB)[:, None, None, None]
        )

    def _images(self, batch: Tensor) -> Tensor:
        count = len(batch)
        matrices = torch.eye(2, 3).repeat(count, 1, 1)
        matrices[:, 0, 0] = self._uniform(count, 1).sign()
        matrices[:, :, 2] = self._uniform(2 * count, 2 * _SHIFT_SHARE).view(count, 2)
        points = torch.nn.functional.affine_grid(matrices, list(batch.shape), align_corners=False)
        return torch.nn.functional.grid_sample(batch, points, "nearest", "reflection", align_corners=False)

    def _uniform(self, count: int, most: float) -> Tensor:
        return (2 * torch.rand(count, generator=self._chance) - 1) * most


def find_triads(channels: Sequence[str]) -> list[list[int]]:
    """The x, y and z channels of each three-axis sensor, told by their names."""
    sensors: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(channels):
        if axis := _AXIS.search(name):
            sensors[name[: axis.start()] + name[axis.end() :]][axis[0].lower()] = index
    return [[axes[axis] for axis in "xyz"] for axes in sensors.values() if len(axes) == 3]


def _warp(batch: Tensor, stretch: Tensor, shift: Tensor, padding: str) -> Tensor:
    """Stretch each of [batch, channels, time] about its centre, and shift it by a share of its length."""
    length = batch.shape[-1]
    centres = (2 * torch.arange(length) + 1) / length - 1
    across = centres * stretch[:, None] + 2 * shift[:, None]
    points = torch.stack([across, torch.zeros_like(across)], dim=-1)[:, None]
    return torch.nn.functional.grid_sample(batch[:, :, None], points, "bilinear", padding, align_corners=False)[:, :, 0]
