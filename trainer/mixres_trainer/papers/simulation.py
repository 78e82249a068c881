"""The simulations of Frehr et al., section 4.1: many small networks trained on projections of a few images."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import find_recordings, split_recordings
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.stream import Stream
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Windower, infer_stream, open_capture
from mixres_trainer.theory.influence import Influence, concatenate, expand

LEVELS = 3
"""The most wavelet levels that are removed from an image."""
PER_CLASS = 100
_LARGEST_SIDE = 128
FOLDS = 5
WIDTH = 16
"""The units in each hidden layer."""
_AT_ONCE = 125
"""This many networks train together, so that their activations stay in the processor's cache."""
_UNREPORTED = {"high", "low", "high_variance", "ratio_condition", "difference_condition"}
"""These arrays of an `Influence` are left out of a simulation's means."""


@dataclass(frozen=True)
class Images:
    """The images of two classes on which the simulations run."""

    stream: Stream
    labels: list[str]
    pixels: NDArray[np.float64]
    """The images of the first label and then those of the second, with shape [images, channels, height, width]."""

    @classmethod
    def read(cls, folder: Path, pattern: str, test: str | None) -> Self:
        """Read the first hundred images of each of the first two labels, leaving out those that `test` picks."""
        entries = split_recordings(find_recordings(folder, pattern), full=None, test=test).rest
        labels = sorted({each.fields["label"] for each in entries if "label" in each.fields}, key=natural_order)[:2]
        chosen = [[each for each in entries if each.fields["label"] == label][:PER_CLASS] for label in labels]
        if sum(map(len, chosen)) < 2 * PER_CLASS:
            raise MixresError(
                f"The simulations take {PER_CLASS} images of each of the first two labels, and {folder} has "
                f"{' and '.join(str(len(each)) for each in chosen) or 'no labels'}. --pattern gives their {{label}}."
            )
        options, settings = ReadOptions(), StreamSettings()
        stream = infer_stream(chosen[0], options, settings, None)
        if stream.kind != "image" or min(stream.shape) < 2**LEVELS or max(stream.shape) > _LARGEST_SIDE:
            raise MixresError(
                f"The simulations take images of {2**LEVELS} to {_LARGEST_SIDE} pixels a side, not {stream}."
            )
        windower = Windower(stream, settings)
        pixels = [next(windower.windows(open_capture(each, options)))[0].samples for each in chain(*chosen)]
        if not np.ptp(pixels, axis=0).any():
            raise MixresError(f"The images of {folder} are all the same.")
        return cls(stream, labels, np.stack(pixels))

    @property
    def digest(self) -> str:
        """A short hash of the pixels, by which stored results are matched to these images."""
        return hashlib.sha256(self.pixels.tobytes()).hexdigest()[:16]

    def projected(self, dimensions: int) -> NDArray[np.float32]:
        """Return the images on their principal axes, as [0 to `LEVELS` levels removed, images, dimensions].

        One linear map serves all levels, so that a high-resolution point is still the low one plus its residual.
        """
        planes = self.pixels.reshape(-1, *self.stream.shape)
        lower = (Wavelet("db2", level).separate(planes, self.stream)[0] for level in range(1, LEVELS + 1))
        flat = np.stack([planes, *lower]).reshape(LEVELS + 1, len(self.pixels), -1)
        flat = flat - flat[0].mean(0)
        points = flat @ principal_axes(flat[0], dimensions)
        return np.asarray(points / points[0].std(), np.float32)


def principal_axes(centred: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Return the first principal axes of [points, values], as [values, count], each with its largest entry positive."""
    axes = np.linalg.svd(centred, full_matrices=False)[2][:count]
    return np.asarray((axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1)[:, None], 1))).T)


@dataclass(frozen=True)
class Simulation:
    """The settings of one simulation: `models` networks, each trained for `steps` full-batch steps of Adam."""

    models: int
    steps: int
    hidden_layers: int = 3
    dimensions: int = 10
    seed: int = 0

    def seeded(self, count: int) -> list["Simulation"]:
        """Return `count` copies with consecutive seeds, from this one's up."""
        return [replace(self, seed=self.seed + number) for number in range(count)]


class Networks(nn.Module):
    """`count` independent perceptrons with one logit each, computed together. `sizes` are their layers' widths.

    Each is initialised as torch's Linear layers are.
    """

    def __init__(self, count: int, sizes: list[int]) -> None:
        super().__init__()

        def drawn(inputs: int, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape).uniform_(-(inputs**-0.5), inputs**-0.5))

        self.weights = nn.ParameterList(drawn(inputs, outputs, inputs) for inputs, outputs in pairwise(sizes))
        self.biases = nn.ParameterList(drawn(inputs, outputs, 1) for inputs, outputs in pairwise(sizes))

    def forward(self, points: Tensor, targets: Tensor) -> Tensor:
        """Return the binary cross-entropy, [networks, points], of points [networks, points, dimensions]."""
        values = points.mT
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, weight, values.relu_() if layer else values)
        return nn.functional.softplus(values[:, 0] * (1 - 2 * targets))


def simulate(points: NDArray[np.float32], simulation: Simulation) -> list[dict[str, Any]]:
    """Return, for each number of levels removed, the mean figures over all points and how often the bounds held.

    `points` is what `Images.projected` gives. The theory concerns a point that the draws have not seen, so each fifth
    of the networks leaves out a fifth of the points, and is measured on those.
    """
    torch.manual_seed(simulation.seed)
    levels, count = torch.tensor(points), points.shape[1]
    targets, by_fold = (torch.arange(count) >= count // 2).float(), []
    for fold in range(FOLDS):
        is_new = torch.arange(count) % FOLDS == fold
        draws = len(range(fold, simulation.models, FOLDS))
        groups = [min(_AT_ONCE, draws - first) for first in range(0, draws, _AT_ONCE)]
        terms = np.concatenate([_terms(size, levels, targets, is_new, simulation) for size in groups], axis=2)
        by_fold.append([Influence.from_losses(*own) for own in terms])
    return [_means(concatenate([own[level] for own in by_fold])) for level in range(LEVELS + 1)]


def _terms(count: int, levels: Tensor, targets: Tensor, is_new: Tensor, simulation: Simulation) -> NDArray[np.float64]:
    """Train `count` networks, and return `expand`'s terms as [levels removed, 4, networks, new points].

    Adam treats each weight alone, so one optimiser serves all of the networks.
    """
    networks = Networks(count, [levels.shape[2], *[WIDTH] * simulation.hidden_layers, 1])
    optimiser = torch.optim.Adam(networks.parameters(), fused=True)
    known = levels[0, ~is_new].T.expand(count, -1, -1).contiguous().mT
    for _ in range(simulation.steps):
        optimiser.zero_grad()
        networks(known, targets[~is_new]).mean(1).sum().backward()
        optimiser.step()
    losses = partial(networks.double().requires_grad_(False), targets=targets[is_new].double())
    new = levels[:, None, is_new].double().expand(-1, count, -1, -1)
    return np.stack([expand(losses, new[0], low) for low in new])


def _means(influence: Influence) -> dict[str, Any]:
    """Average the figures over the points. A "best" bound is Corollary 7's where that applies, and else the usual."""
    names = ["ratio", "variance_ratio", "difference", *vars(influence)]
    means = {name: float(getattr(influence, name).mean()) for name in names if name not in _UNREPORTED}
    error = np.abs(influence.ratio - influence.variance_ratio) / influence.ratio
    for name in ("ratio", "difference"):
        usual, tight = getattr(influence, f"{name}_lower"), getattr(influence, f"tight_{name}_lower")
        means[f"best_{name}_lower"] = float(np.where(getattr(influence, f"{name}_condition"), tight, usual).mean())
    return means | {
        "median_ratio": float(np.median(influence.ratio)),
        "ratio_of_sums": float(influence.high.sum() / influence.low.sum()),
        "relative_error": float(error.mean()),
        "shares": influence.shares(),
    }
