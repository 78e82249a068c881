"""A recording's sample rate: measured from its timestamps, and settled among those who claim one."""

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table.preamble import mentioned_rate, stated_rates


class NoRate(MixresError):
    """A file needs to be told its rate."""


def typical_step(times: NDArray[np.float64]) -> float | None:
    """The mean time from one sample to the next while the sensor runs, in the units of `times`.

    Jitter, repeated stamps and bursts average out. Gaps and steps back are left out.
    """
    known = np.flatnonzero(np.isfinite(times))
    steps = np.diff(times[known]) / np.diff(known)
    if not np.any(steps > 0):
        return None
    steps = steps[steps > -5 * np.median(steps[steps > 0])]  # Rows a little out of order cancel out.
    usual = max(float(np.median(steps)), 0.0)
    regular = np.abs(steps - usual) <= usual / 4
    long = np.flatnonzero(steps > 3 * usual)
    if len(long) and (usual == 0 or _are_bursts(steps, long, usual)):
        usual = float(np.median(steps[long]))
        if len(long) > 1:
            steps = steps[long[0] + 1 : long[-1] + 1]  # The first and last bursts may be partial.
    elif regular.mean() >= 0.95:
        return float(steps[regular].mean())
    step = float(steps[steps <= 3 * usual - min(steps.min(), 0)].mean())
    return step if step > 0 else None


def _are_bursts(steps: NDArray[np.float64], long: NDArray[np.intp], usual: float) -> bool:
    """Whether long steps are the rhythm in which samples arrived, rather than pauses in the sampling."""
    if len(long) < 3:
        return False
    burst_length = len(steps) / len(long)
    mostly_waiting = np.median(steps[long]) > 3 * usual * burst_length
    return bool(burst_length <= 20 or (burst_length <= 128 and mostly_waiting))


def agree(rate_hz: float, other_hz: float, tolerance: float = 0.03) -> bool:
    """Return whether a rate is within a tolerance of another, as a share of that other."""
    return abs(rate_hz - other_hz) <= tolerance * other_hz


def prefer_file_rate(rate_hz: float, options: ReadOptions, warnings: list[str]) -> float:
    """Return the file's own rate, with a warning if `--rate` disagrees with it."""
    if options.rate_hz is not None and not agree(options.rate_hz, rate_hz):
        warnings.append(f"ignored --rate {options.rate_hz:g}, because the file's own rate is {rate_hz:g} Hz")
    return rate_hz


def settle_rate(preamble: list[str], measured_hz: float | None, options: ReadOptions, warnings: list[str]) -> float:
    """The rate that the file states, or else that of its timestamps, or else the user's."""
    stated = stated_rates(preamble)
    if len(stated) > 1:  # One header for several sensors: other evidence must pick among them.
        listed = " and ".join(f"{rate:g}" for rate in stated)
        evidence = measured_hz or options.rate_hz
        if evidence is None:
            raise MixresError(f"the header states the rates {listed} Hz; choose one with --rate HZ")
        stated = [rate for rate in stated if agree(rate, evidence)]
    if not stated and (mentioned := mentioned_rate(preamble)):
        if measured_hz is None and options.rate_hz is None:
            warnings.append(f"took the {mentioned:g} Hz in the header as the rate; if it is not, give --rate HZ")
            return mentioned
        stated = [mentioned] if measured_hz and agree(mentioned, measured_hz) else []
    if stated:
        if measured_hz and not agree(measured_hz, stated[0]):
            warnings.append(f"the file states {stated[0]:g} Hz, but its timestamps run at {measured_hz:g} Hz")
        return prefer_file_rate(stated[0], options, warnings)
    if measured_hz:
        return prefer_file_rate(measured_hz, options, warnings)
    if options.rate_hz is None:
        clues = "".join(f" ({warning})" for warning in warnings if warning.startswith("skipped"))
        raise NoRate(f"the file states no sample rate and has no time column that gives one{clues}; give --rate HZ")
    return options.rate_hz
