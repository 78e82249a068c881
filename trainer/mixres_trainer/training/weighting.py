"""How much the loss of low-resolution windows counts as training goes on: equations 66 to 68 of Frehr et al."""

import math
from typing import Literal

Weighting = Literal["equal", "1-phase", "2-phase"]

_TRANSITION = 0.7
_FLOOR = 0.05


def loss_weights(
    weighting: Weighting, progress: float, *, low_ratio: float, low_batch_share: float, rescale: bool | None = None
) -> tuple[float, float]:
    """Of the finest resolution, and of all others together.

    `low_ratio` is the others' share of the windows, and `low_batch_share` of the batches. Unless `rescale` says
    otherwise, the schedules are rescaled by the latter, and equal weights are not.
    """
    if not 0 < low_batch_share < 1:
        return 1.0, 1.0
    if weighting == "equal":
        low = 1.0
    elif weighting == "1-phase":
        low = low_ratio * (0.2 + 0.8 * _fall(progress))
    elif progress <= _TRANSITION:
        low = low_ratio * (_FLOOR + (1 - _FLOOR) * _fall(progress / _TRANSITION))
    else:
        low = low_ratio * _FLOOR * _fall((progress - _TRANSITION) / (1 - _TRANSITION))
    if weighting != "equal" if rescale is None else rescale:
        return 0.5 / (1 - low_batch_share), low * 0.5 / low_batch_share
    return 1.0, low


def _fall(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
