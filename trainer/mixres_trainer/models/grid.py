"""Bringing an input of any resolution to a model's grid."""

from torch import Tensor, nn


def resize(batch: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Linear interpolation between cell centres. It has no branch on the size, so it exports for every size."""
    mode = "linear" if len(grid) == 1 else "bilinear"
    resized: Tensor = nn.functional.interpolate(batch, size=grid, mode=mode, align_corners=False)
    return resized
