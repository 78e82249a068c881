"""A recording has one rate, so a file's slower signals are interpolated to the rate of its fastest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def speed_up(values: NDArray[np.float64], ratio: float, count: int) -> NDArray[np.float64]:
    """Return `count` samples of a signal that has `ratio` times the wanted rate. Past its end, the last value holds."""
    return values[:count] if ratio == 1 else np.interp(np.arange(count) * ratio, np.arange(len(values)), values)


def warn_of_slower(channels: Sequence[str], rates_hz: Sequence[float], warnings: list[str]) -> None:
    """Add a warning that names the channels that are interpolated, if any are."""
    fastest = max(rates_hz)
    if slower := [f"{name} ({rate:g} Hz)" for name, rate in zip(channels, rates_hz, strict=True) if rate < fastest]:
        warnings.append(f"interpolated {', '.join(slower)} to the fastest channel's {fastest:g} Hz")
