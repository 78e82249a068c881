"""A dataset's windows as tensors in one view, each at its own size."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixres_ingest import Dataset
from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, Resolution, parse_resolution
from mixres_shared.stream import Stream, View

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    """[examples, channels, ...]"""
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Side:
    """The training or the test windows."""

    stored: dict[Resolution, Examples]
    degraded: dict[Resolution, Examples]
    """The full-resolution windows again, reduced as a device would have."""


def choose_view(stream: Stream, resolutions: Counter[Resolution]) -> View:
    """The view that the most windows can feed; on a tie, the stream's usual one."""
    views: list[View] = [stream.default_view, "waveform", "spectrum"]
    fed = {view: sum(n for each, n in resolutions.items() if view in each.method.views(stream)) for view in views}
    view = max(views, key=fed.__getitem__)
    if unused := [str(each) for each in resolutions if view not in each.method.views(stream)]:
        _log.warning("left out the windows at %s, which cannot feed the %s view", ", ".join(unused), view)
    return view


def load_sides(
    dataset: Dataset,
    sides: Sequence[Sequence[int]],
    front_end: FrontEnd,
    targets: Mapping[str | None, int],
    degrade_to: Sequence[Resolution],
) -> list[Side]:
    """One pass over the store. A label that is not in `targets` gets one that no model gives."""
    side_of = {index: number for number, side in enumerate(sides) for index in side}
    found: defaultdict[tuple[int, bool, Resolution], dict[int, NDArray[np.float32]]] = defaultdict(dict)
    for index, values in dataset.values():
        if index not in side_of:
            continue
        resolution = parse_resolution(dataset.windows[index].resolution)
        found[side_of[index], False, resolution][index] = front_end(values, resolution.method)
        for coarser in degrade_to if resolution == FULL else ():
            found[side_of[index], True, coarser][index] = front_end.at(coarser, values)

    result = [Side({}, {}) for _ in sides]
    for key in sorted(found, key=str):
        (number, is_degraded, resolution), inputs = key, found.pop(key)
        order = sorted(inputs)
        labels = [targets.get(dataset.windows[index].label, len(targets)) for index in order]
        examples = Examples(torch.from_numpy(np.stack([inputs[index] for index in order])), torch.tensor(labels))
        if not examples.inputs.isfinite().all():
            raise MixresError(f"Some windows at {resolution} hold values too large for a model.")
        (result[number].degraded if is_degraded else result[number].stored)[resolution] = examples
    return result
