"""A recording's sample rate: measured from its timestamps, and settled among those who claim one."""

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table.preamble import mentioned_rate, stated_rates

RATE_CHANGE = 1.22
"""Two rates that differ by less than this factor are one rate, which drifts."""
LONGEST_PACKET_SECONDS = 61.0
"""Samples that share a stamp were taken over no more than this. If the next stamp is later still, they were a burst."""
_DELIVERY = 0.005
"""Packets come quickly or often: the step within one, times the pause between two, is below this, in seconds."""
_STRETCH = 32


class NoRate(MixresError):
    """A file needs to be told its rate."""


def gap_samples(rate_hz: float) -> float:
    """Return the longest run of missing samples that is bridged. A longer one is a gap."""
    return max(4.0, 0.05 * rate_hz)


def typical_step(times: NDArray[np.float64], unit: float = 1.0) -> float | None:
    """Return the mean time from one sample to the next within a run, at the rate that most samples have.

    `unit` is the seconds in a unit of `times` and of the result. Jitter and packets average out. Gaps, steps back and
    runs at other rates are left out.
    """
    steps = _steps(times)
    if not np.any(steps > 0):
        return None
    tick = float(np.median(steps[steps > 0]))
    steps = steps[steps > -5 * tick]  # Rows a little out of order cancel out.
    if step := _step_of_packets(steps, np.flatnonzero(steps > 3 * tick), unit):
        return step
    steps = _at_the_main_rate(steps)
    usual = max(float(np.median(steps)), 0.0)
    if usual == 0:  # Most rows share their stamp.
        return _mean_step(steps, np.flatnonzero(steps > 0))
    regular = np.abs(steps - usual) <= usual / 4
    step = float(steps[regular if regular.mean() >= 0.95 else steps <= 3 * usual - min(steps.min(), 0)].mean())
    return step if step > 0 else None


def _steps(times: NDArray[np.float64]) -> NDArray[np.float64]:
    known = np.flatnonzero(np.isfinite(times))
    return np.diff(times[known]) / np.diff(known)


def _step_of_packets(steps: NDArray[np.float64], pauses: NDArray[np.intp], unit: float) -> float | None:
    """Return the mean step if the pauses are the rhythm in which samples arrived, rather than gaps in the sampling."""
    if len(pauses) < 3 or np.median(np.diff(pauses)) < 2:
        return None
    size, pause = len(steps) / len(pauses), float(np.median(steps[pauses]))
    within = float(np.delete(steps, pauses).mean())
    mostly_waits = pause > 2 * within * size
    is_prompt = within * unit < 5e-4 and pause * unit <= 2
    is_packet = size <= 20 or (mostly_waits and (size <= 128 or is_prompt))
    return _mean_step(steps, pauses) if is_packet and within * pause * unit**2 < _DELIVERY else None


def _mean_step(steps: NDArray[np.float64], pauses: NDArray[np.intp]) -> float | None:
    """Return the mean step of the whole packets between the pauses, leaving out those that a gap follows."""
    if len(pauses) < 2:  # The larger of two packets is the nearer to whole.
        return next((float(steps[at] / max(at + 1, len(steps) - at)) for at in pauses), None)
    spans, sizes = np.diff(steps.cumsum()[pauses]), np.diff(pauses)
    # A long span holds a gap, unless the next few packets make up for it.
    excess = np.convolve(spans - sizes * np.median(spans / sizes), np.ones(4))[3:]
    is_whole = (spans <= 1.75 * np.median(spans)) | (excess < np.median(spans) / 2)
    step = float(spans[is_whole].sum() / max(sizes[is_whole].sum(), 1))
    return step if step > 0 else None


def _at_the_main_rate(steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the steps without the steady stretches whose rate is not that of most samples."""
    ticks = np.flatnonzero(steps > 0)
    count = (len(ticks) - 1) // _STRETCH
    if count < 2:
        return steps
    ticks = ticks[: count * _STRETCH + 1]
    spans, sizes = np.diff(steps.cumsum()[ticks]).reshape(count, -1), np.diff(ticks).reshape(count, -1)
    paces, rows = spans.sum(axis=1) / sizes.sum(axis=1), sizes.sum(axis=1)
    is_steady = np.abs(np.median(spans / sizes, axis=1) - paces) < 0.15 * paces
    if not is_steady.any():
        return steps
    main = np.quantile(paces[is_steady].repeat(rows[is_steady]), 0.5, method="lower")
    is_main = (paces < main * RATE_CHANGE) & (paces > main / RATE_CHANGE)
    if not np.any(is_steady & ~is_main):
        return steps
    is_inner = is_main & np.append(True, is_main[:-1]) & np.append(is_main[1:], True)
    return np.compress((is_inner if is_inner.any() else is_main).repeat(rows), steps[ticks[0] + 1 : ticks[-1] + 1])


def agree(rate_hz: float, other_hz: float, tolerance: float = 0.03) -> bool:
    """Return whether a rate is within a tolerance of another, as a share of that other."""
    return abs(rate_hz - other_hz) <= tolerance * other_hz


def prefer_file_rate(rate_hz: float, options: ReadOptions, warnings: list[str]) -> float:
    """Return a rate that is part of the format, as in a WAV file, with a warning if `--rate` disagrees."""
    if options.rate_hz is not None and not agree(options.rate_hz, rate_hz):
        warnings.append(f"ignored --rate {options.rate_hz:g}, because the file's own rate is {rate_hz:g} Hz")
    return rate_hz


def settle_rate(
    preamble: list[str], seconds: NDArray[np.float64] | None, options: ReadOptions, warnings: list[str]
) -> tuple[float, float]:
    """Return a table's rate, given its first stamps if it has any, and the factor by which to multiply its stamps.

    The rate is the user's, or else the header's, or else that of the stamps. The factor is 1 unless the user's rate
    cannot be squared with the stamps.
    """
    step = None if seconds is None else typical_step(seconds)
    measured_hz = float(f"{1 / step:.6g}") if step else None  # Further digits are rounding noise in the stamps.
    if (given_hz := options.rate_hz) is None:
        return _own_rate(preamble, measured_hz, options.default_rate_hz, warnings), 1.0
    if (stated := stated_rates(preamble)) and not any(agree(rate, given_hz) for rate in stated):
        warnings.append(f"took --rate {given_hz:g}, though the file states {stated[0]:g} Hz")
    if seconds is None or measured_hz is None or agree(measured_hz, given_hz):
        return given_hz, 1.0
    warning = f"took --rate {given_hz:g}, though its timestamps run at {measured_hz:g} Hz"
    if _could_run_at(given_hz, measured_hz, _steps(seconds)):
        warnings.append(warning)
        return given_hz, 1.0
    warnings.append(f"{warning}; counted each of their seconds as {measured_hz / given_hz:.4g} s")
    return given_hz, measured_hz / given_hz


def _could_run_at(given_hz: float, measured_hz: float, steps: NDArray[np.float64]) -> bool:
    """Return whether the stamps are near a rate, have runs at it, or only say when each burst of samples began."""
    is_near = 1 / RATE_CHANGE < measured_hz / given_hz < RATE_CHANGE
    are_bursts = np.median(steps) == 0 and np.median(steps[steps > 0]) > LONGEST_PACKET_SECONDS
    return bool(is_near or are_bursts or np.mean(np.abs(steps * given_hz - 1) < 0.1) > 0.1)


def _own_rate(preamble: list[str], measured_hz: float | None, default_hz: float | None, warnings: list[str]) -> float:
    stated = stated_rates(preamble)
    if len(stated) > 1:  # One header for several sensors: other evidence must pick among them.
        listed = " and ".join(f"{rate:g}" for rate in stated)
        evidence = measured_hz or default_hz
        if evidence is None:
            raise MixresError(f"the header states the rates {listed} Hz; choose one with --rate HZ")
        stated = [rate for rate in stated if agree(rate, evidence)]
    if not stated and (mentioned := mentioned_rate(preamble)):
        if measured_hz is None and default_hz is None:
            warnings.append(f"took the {mentioned:g} Hz in the header as the rate; if it is not, give --rate HZ")
            return mentioned
        stated = [mentioned] if measured_hz and agree(mentioned, measured_hz) else []
    if stated and measured_hz and not agree(measured_hz, stated[0]):
        warnings.append(f"the file states {stated[0]:g} Hz, but its timestamps run at {measured_hz:g} Hz")
    if rate_hz := (stated[0] if stated else measured_hz or default_hz):
        return rate_hz
    clues = "".join(f" ({warning})" for warning in warnings if warning.startswith("skipped"))
    raise NoRate(f"the file states no sample rate and has no time column that gives one{clues}; give --rate HZ")
