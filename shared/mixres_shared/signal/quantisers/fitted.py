"""The quantiser `fitS`, which rounds a cosine transform with steps that a codebook has fitted to the stream.

A codebook is a few dozen letters, and the resolution spells it out, as in `full@fit3/1mtmw-mmlmmopp`. So it goes
wherever the resolution goes, and can neither be missing nor change. Only encoding reads it: the codes are as for `dct`.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase
from typing import Self

import numpy as np

from mixres_shared.signal.entropy import Integers
from mixres_shared.signal.quantisers.cosine import CosineQuantiser, coded_frames, transform
from mixres_shared.signal.quantisers.cosine_codes import octaves, scan_order
from mixres_shared.signal.quantisers.quantiser import RANGE_IN_DEVIATIONS, Floor
from mixres_shared.stream import Samples

_MOST_CHANNELS = 16
"""A codebook has no usual deviations for a stream with more channels, which keeps a resolution under 100 letters."""
_MOST_OCTAVES = 13
_LETTERS = len(ascii_lowercase)
_NO_WEIGHT, _NO_DEVIATION = _LETTERS // 2, _LETTERS**2 // 2
"""The letter `n` stands for the weight 1, and the letters `na` for the deviation 1."""
_STUCK = 1e-6
"""A channel that varies by no more than this share of its values is stuck, and says nothing of its usual deviation."""
_QUARTERS = 4
_PULL_OF_WAVES, _PULL_OF_DECIBELS = 1, 4
"""A wave's scale spans decades, and its quiet windows matter too. A decibel means the same in every window."""
_FINEST_RATIO, _COARSEST_RATIO = 0.25, 2.0
"""A window's step stays within these multiples of what its own deviation asks for, however unusual the window is."""
_UNIT = 8
"""Each coefficient's step is a whole number of these parts of its channel's, so decoding needs no codebook."""
_LIGHTEST, _HEAVIEST = 2, 128
_HEED = 0.75
"""A step varies as this power of how little a model heeds its coefficient. At 1 it would suit that one model best."""


@dataclass(frozen=True)
class Codebook:
    """What has been learnt of a stream: how much its channels usually vary, and which frequencies a task needs.

    The empty codebook knows nothing. One that was fitted to another shape does no harm, since a channel that it lacks
    is left as it is, and an octave that it lacks is weighed as its last.
    """

    pull: int = 0
    """How far a window's step is drawn from its own deviation towards the usual one, in quarters."""
    deviations: tuple[int, ...] = ()
    """Each channel's usual standard deviation, in half octaves above 1."""
    weights: tuple[tuple[int, ...], ...] = ()
    """For each axis and each of its octaves of frequency, how much coarser the step is there, in quarter octaves."""

    @classmethod
    def fit(cls, values: Samples, floor: Floor | None, gradients: Samples | None = None) -> Self:
        """Fit a codebook to some windows' reduced values, [windows, channels, *shape].

        `gradients` has the same shape, and holds those of a model's loss. Without them, all frequencies weigh alike.
        """
        rows, channels = values.reshape(-1, *values.shape[2:]), values.shape[1]
        frames = coded_frames(rows, floor)
        spreads = np.array([row[..., :count].std() for row, count in zip(rows, frames, strict=True)])
        spreads[spreads <= _STUCK * np.abs(rows).reshape(len(rows), -1).max(axis=1)] = 0
        varying = [own[own > 0] for own in spreads.reshape(-1, channels).T[:_MOST_CHANNELS]]
        usual = (2 * np.log2(own).mean() if len(own) else 0 for own in varying)
        deviations = tuple(_within(each, _NO_DEVIATION) for each in usual) if channels == len(varying) else ()
        weights = () if gradients is None else _weights(rows, gradients.reshape(rows.shape), frames, spreads, channels)
        return cls((_PULL_OF_DECIBELS if floor else _PULL_OF_WAVES) if deviations else 0, deviations, weights)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the codebook that `str` wrote as this text, or None if it wrote none so."""
        axis = rf"(?:-[a-z]{{1,{_MOST_OCTAVES}}})"
        if not (match := re.fullmatch(rf"([0-4])((?:[a-z]{{2}}){{0,{_MOST_CHANNELS}}})({axis}{{0,2}})", text)):
            return None
        pairs, *axes = ([ascii_lowercase.index(each) for each in part] for part in (match[2] + match[3]).split("-"))
        deviations = (_LETTERS * high + low - _NO_DEVIATION for high, low in zip(pairs[::2], pairs[1::2], strict=True))
        return cls(int(match[1]), tuple(deviations), tuple(tuple(each - _NO_WEIGHT for each in own) for own in axes))

    def __str__(self) -> str:
        pairs = [letter for each in self.deviations for letter in divmod(each + _NO_DEVIATION, _LETTERS)]
        parts = [pairs, *([each + _NO_WEIGHT for each in own] for own in self.weights)]
        return f"{self.pull}{'-'.join(''.join(ascii_lowercase[each] for each in part) for part in parts)}"


@dataclass(frozen=True)
class Fitted(CosineQuantiser):
    """Rounds with a step of about `deviations` standard deviations, which the codebook moves to where bits pay."""

    deviations: float
    codebook: Codebook | None = None
    """None says that none has been fitted yet. It then rounds as with the empty one."""

    syntax = "fit0.001 to fit100"
    rounds_up_at = 0.57
    unit = _UNIT

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"fit([0-9]*\.?[0-9]+)(?:/(.+))?", text)
        if not (match and 0.001 <= float(match[1]) <= 100):
            return None
        codebook = Codebook.parse(match[2] or "")
        return cls(float(match[1]), codebook) if codebook or not match[2] else None

    def __str__(self) -> str:
        own = f"fit{np.format_float_positional(self.deviations, trim='-')}"
        return f"{own}/{self.codebook}" if self.codebook else own

    def precision(self) -> float:
        return math.log2(RANGE_IN_DEVIATIONS / self.deviations)

    def steps(self, coefficients: Samples, deviations: Samples, channels: Integers) -> Samples:
        codebook = self.codebook or Codebook()
        is_known, known = channels < len(codebook.deviations), np.array([*codebook.deviations, 0])
        usual = np.where(is_known, 2 ** (known.take(channels, mode="clip") / 2), deviations)
        pull = codebook.pull / _QUARTERS
        wanted = (deviations ** (1 - pull) * usual**pull).clip(_FINEST_RATIO * deviations, _COARSEST_RATIO * deviations)
        return self.steady_steps(self.deviations * wanted, coefficients, is_exact=pull == 1)

    def weights(self, shape: tuple[int, ...]) -> Samples:
        return _scanned_weights(self.codebook.weights if self.codebook else (), shape)


@lru_cache(maxsize=256)
def _scanned_weights(weights: tuple[tuple[int, ...], ...], shape: tuple[int, ...]) -> Samples:
    """Return each coefficient's step in units, in scan order."""
    quarters = np.zeros(shape)
    for own, indices in zip(weights, np.indices(shape), strict=False):
        quarters += np.take(own, octaves(np.asarray(indices)), mode="clip")
    units: Samples = np.rint(_UNIT * 2 ** (quarters / _QUARTERS)).clip(_LIGHTEST, _HEAVIEST)
    return units.ravel()[scan_order(shape)]


def _weights(
    rows: Samples, gradients: Samples, frames: Integers, spreads: Samples, channels: int
) -> tuple[tuple[int, ...], ...]:
    """Weigh each octave of each axis by the gradients' covariance, so that rounding harms the loss alike in all.

    Every window counts the same, or the few that the model gets wrong would decide. The weights are centred on the
    octaves that hold the signal's variance, so that a step means about what it does under `dct`.
    """
    heeded, held, counts = np.zeros((3, *rows.shape[1:]))
    scaled = (gradients.reshape(len(rows), -1) * spreads[:, None]).reshape(len(rows) // channels, -1)
    scaled = (scaled / np.linalg.norm(scaled, axis=1, keepdims=True).clip(1e-30)).reshape(rows.shape)
    for count in set(frames[spreads > 0].tolist()):
        own = (frames == count) & (spreads > 0)
        heeded[..., :count] += np.square(transform(scaled[own, ..., :count])).sum(axis=0)
        held[..., :count] += np.tensordot(spreads[own] ** -2, np.square(transform(rows[own, ..., :count])), 1)
        counts[..., :count] += own.sum()
    held.flat[0] = 0
    if not (heeded.any() and held.any()):
        return ()
    found = []
    for indices in map(np.asarray, np.indices(rows.shape[1:])):
        cells = np.minimum(octaves(indices), _MOST_OCTAVES - 1).ravel()
        variances, shares, sizes = (np.bincount(cells, each.ravel()) for each in (heeded, held, counts))
        variances, shares = (variances / sizes.clip(1))[sizes > 0], shares[sizes > 0]
        quarters = -_HEED * _QUARTERS / 2 * np.log2(variances.clip(1e-6 * variances.max()))
        found.append(tuple(_within(each, _NO_WEIGHT) for each in quarters - np.average(quarters, weights=shares)))
    return tuple(found)


def _within(number: float, middle: int) -> int:
    """Round a number to one that letters can spell, if zero is spelt as `middle`."""
    return min(max(round(number), -middle), middle - 1)
