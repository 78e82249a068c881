"""Values that a logger writes where it has no measurement: 0,0,0 for an accelerometer, or a number such as -32768.

Each run of such a value is judged by the samples around it. A sensor reaches a true zero or its limit by degrees,
while a placeholder lies far from its neighbours.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.recording import Block, Recording
from mixres_shared.recordings.table.names import words

_LIMITS = (-(2**31), -(2**23), -32768, -32767, -2048, 32767, 65535, 2**31 - 1, 2**32 - 1)
"""The ends of integer ranges. A sensor may also clip at these."""
_NINES = (-999_999, -99_999, -9999, -999.9, -999, 9999, 99_999, 999_999)
_AROUND = 64
"""How many samples on each side of a run it is judged by."""
_HELD_VALUES = 1 << 22
"""How many values may wait in memory for a run to end."""
_ZERO_RATES_HZ = (5, 4000)
"""Slower signals are counts or levels, and faster ones are sound. In both, zeros are true."""
_ACCELEROMETER = re.compile(r"\bacc|acc(el)?\b|\ba ?[xyz]\b|beschleunigung")
_RESTS_AT_ZERO = re.compile(
    r"gyr|\bg ?[xyz]\b|rot|angul|deg s|rad s|dps|linear|\blin|user|dynamic|count|step|axis ?\d|vel|speed|force"
)

_Values = NDArray[np.float64]


@dataclass
class _Suspect:
    """A value that may stand for no data when all of some channels have it."""

    value: float
    channels: list[int]
    shortest: int = 1
    """The fewest samples in a run that is judged."""
    is_accelerometer: bool = False
    verdict: bool = False
    """Whether its latest run was a placeholder."""

    def __str__(self) -> str:
        return f"{self.value:.10g}" if self.value else "0,0,0"

    def judge(self, around: _Values) -> bool:
        """Return whether a run is a placeholder, given the other samples near it as [channels, samples]."""
        if self.value:
            values = around[~np.isin(around, _LIMITS + _NINES)]
            distances = abs(self.value) - np.abs(values) if self.value in _LIMITS else np.abs(values - self.value)
            step = np.percentile(np.abs(np.diff(values)), 95) if len(values) > 1 else 0.0
            is_sudden = np.all(np.abs(values - self.value) > max(abs(self.value) / 4, 2 * step))
            return bool(np.all(distances > abs(self.value) / 2) or (is_sudden and len(values) >= _AROUND))
        if around.shape[1] < 8:
            return self.is_accelerometer
        sizes, steps = np.linalg.norm(around, axis=0), np.abs(np.diff(around))
        is_above_noise = np.median(sizes) > 8 * (steps[steps > 0].min() if steps.any() else 0)
        stays_away = np.percentile(sizes, 5) > 0.15 * np.median(sizes)
        return bool(is_above_noise and (stays_away or self.is_accelerometer))


def without_placeholders(recording: Recording) -> Recording:
    """Return a sensor's recording with NaN in place of its placeholders. Sound and images are returned as they are."""
    if recording.kind != "sensor" or (rate_hz := recording.rate_hz) is None:
        return recording

    def blocks() -> Iterator[Block]:
        finder = _Finder(recording, rate_hz)
        held: list[Block] = []
        values = 0
        for block in recording.blocks():
            held.append(block)
            values += block.samples.size
            if values > _HELD_VALUES or not finder.suspects_in(block.samples[:, -_AROUND:]):
                yield from finder.blanked(held)
                held, values = [], 0
        yield from finder.blanked(held)
        for (name, is_placeholder), count in finder.counts.items():
            found = f"{count:,} value(s) are {name}"
            verdict = "stands for no data; read them as missing" if is_placeholder else "may mean no data; kept them"
            warn(recording.warnings, f"{found}, which {verdict}")

    return replace(recording, blocks=blocks)


class _Finder:
    """One pass over a recording, which remembers the end of the samples that it last saw."""

    def __init__(self, recording: Recording, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._zeros = _zero_suspects(recording, rate_hz)
        self._sentinels: dict[tuple[float, int], _Suspect] = {}
        self._before = np.empty((len(recording.channels), 0))
        self.counts: Counter[tuple[str, bool]] = Counter()
        """The values that were blanked (True) or kept in doubt (False), by the suspect's name."""

    def suspects_in(self, samples: _Values) -> list[_Suspect]:
        """Return the suspects that occur in these samples."""
        found = [each for each in self._zeros if not samples[each.channels].any(axis=0).all()]
        for channel in np.flatnonzero((np.abs(samples) >= 999).any(axis=1)).tolist():
            values = samples[channel]
            for value in np.unique(values[np.isin(values, _LIMITS + _NINES)]).tolist():
                found.append(self._sentinels.setdefault((value, channel), _Suspect(value, [channel])))
        return found

    def blanked(self, blocks: list[Block]) -> Iterator[Block]:
        """Yield the next blocks, with NaN for their placeholders."""
        at = self._before.shape[1]
        samples = np.hstack([self._before, *(block.samples for block in blocks)])
        self._before = samples[:, -_AROUND:].copy()
        suspects = self.suspects_in(samples[:, at:])
        blanks = [(each.channels, run) for each in suspects for run in self._placeholders(each, samples, at)]
        for channels, run in blanks:
            samples[channels, run] = np.nan
        for block in blocks:
            size = block.samples.shape[1]
            yield replace(block, samples=samples[:, at : at + size]) if blanks else block
            at += size

    def _placeholders(self, suspect: _Suspect, samples: _Values, new: int) -> Iterator[slice]:
        """Yield the runs of a suspect that are placeholders, in the samples from `new` on."""
        own = samples[suspect.channels]
        is_suspect = (own == suspect.value).all(axis=0)
        is_measured = ~is_suspect & np.isfinite(own).all(axis=0)
        runs = np.flatnonzero(np.diff(is_suspect, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in runs[(runs[:, 1] > new) & (runs[:, 1] - runs[:, 0] >= suspect.shortest)].tolist():
            near = np.r_[max(0, start - _AROUND) : start, stop : min(stop + _AROUND, len(is_suspect))]
            is_far = suspect.verdict if start < new else suspect.judge(own[:, near[is_measured[near]]])
            # One or two samples at the end of the range may be a blow that clipped, however sudden.
            suspect.verdict = is_far and (stop - start > 2 or suspect.value not in _LIMITS)
            if is_far or stop - start >= max(self._rate_hz, 3):
                self.counts[str(suspect), suspect.verdict] += (stop - max(start, new)) * len(own)
            if suspect.verdict:
                yield slice(start, stop)


def _zero_suspects(recording: Recording, rate_hz: float) -> list[_Suspect]:
    """Return the groups of channels that should never all be zero: each accelerometer's axes, and the whole row."""
    if not _ZERO_RATES_HZ[0] <= rate_hz <= _ZERO_RATES_HZ[1]:
        return []
    shortest = max(5, round(rate_hz / 20))
    described = [
        words(f"{name} {unit}".replace("°", "deg"))
        for name, unit in zip(recording.channels, recording.units, strict=True)
    ]
    never_zero = [index for index, text in enumerate(described) if not _RESTS_AT_ZERO.search(text)]
    axes: defaultdict[str, list[int]] = defaultdict(list)
    for index in never_zero:
        if _ACCELEROMETER.search(described[index]) or recording.units[index] in ("g", "mg"):
            axes[re.sub(r"[xyz]\b|\b[xyz]", "", described[index])].append(index)
    groups = [group for group in axes.values() if len(group) == 3]
    suspects = [_Suspect(0, group, shortest, is_accelerometer=True) for group in groups]
    if len(never_zero) >= 3 and (everything := list(range(len(described)))) not in groups:
        suspects.append(_Suspect(0, everything, shortest, is_accelerometer=bool(groups)))
    return suspects
