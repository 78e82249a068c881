"""What only their arrival tells of a live source's samples: their time, their label, and the gaps before them."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mixres_device.sources.source import Surroundings, random_identity
from mixres_device.sources.tap import Arrival, Tap
from mixres_shared.recordings import Block, Recording
from mixres_shared.windowing.capture import Capture

_LATE_SECONDS = 1.0
"""Samples without times that come this much later than their number implies follow a gap."""
_BURST_SECONDS = 1.0
_DRIFT_SECONDS = 0.5
_RATE_CHECK_SECONDS = 30.0
_FAR_AHEAD = 10


class Timing:
    """Of one capture."""

    def __init__(self, tap: Tap[Any], surroundings: Surroundings, *, is_piped: bool) -> None:
        self.last_heard: float | None = None
        self._tap = tap
        self._surroundings = surroundings
        # What runs this far ahead of the clock is a file and no sensor, and loses nothing by pausing.
        self._ahead = 1.1 if is_piped else _FAR_AHEAD
        self._opened = self._began = time.monotonic()
        self._utc_of_start = time.time()
        self._seconds = 0.0
        self._lags: deque[tuple[float, float]] = deque()
        """Of the last blocks: when each came, and how long after its place in the signal."""

    def capture(self, recording: Recording, heard_before: float | None) -> Capture:
        timed = replace(recording, blocks=lambda: self._blocks(recording, heard_before))
        return Capture(timed, random_identity(), clock=lambda seconds: self._utc_of_start + seconds)

    def _blocks(self, recording: Recording, heard_before: float | None) -> Iterator[Block]:
        rate_hz = recording.rate_hz
        assert rate_hz is not None
        is_rate_checked = False
        for block in recording.blocks():
            arrival, duration = self._tap.arrival, block.samples.shape[1] / rate_hz
            if self.last_heard is None:
                self._began = arrival.monotonic - duration
                self._surroundings.recovered()
                if heard_before is not None:
                    self._surroundings.count({"gaps": 1})
                    self._surroundings.gap(max(0.0, self._began - heard_before))
            if block.times is None:
                self._seconds += duration
                block = replace(block, skipped=round(self._lost_seconds(arrival) * rate_hz))
                if not is_rate_checked and (elapsed := arrival.monotonic - self._began) > _RATE_CHECK_SECONDS:
                    is_rate_checked = True
                    if 0.1 < abs((pace := self._seconds / elapsed) - 1) < _FAR_AHEAD:
                        recording.warnings.append(
                            f"its samples come at {pace * rate_hz:.3g} Hz, not {rate_hz:g}; correct --rate"
                        )
            else:
                self._seconds = float(block.times[-1])
            # Sensors drift and clocks are set, so times follow the clock, but not each block's jitter.
            if self.last_heard is None or abs(arrival.utc - self._seconds - self._utc_of_start) > _DRIFT_SECONDS:
                self._utc_of_start = arrival.utc - self._seconds
            block = self._labelled(block, arrival, rate_hz)
            self.last_heard = arrival.monotonic
            yield block

    def _lost_seconds(self, arrival: Arrival) -> float:
        """Against the whole of the last burst, as samples that only waited in a buffer are not lost."""
        lag = arrival.monotonic - self._seconds
        lost = lag - max((each for _, each in self._lags), default=lag)
        if lost <= _LATE_SECONDS or self._seconds > self._ahead * (arrival.monotonic - self._began):
            lost = 0.0
        else:
            self._surroundings.gap(lost)
            self._seconds += lost
        self._lags.append((arrival.monotonic, lag - lost))
        while self._lags[0][0] < arrival.monotonic - _BURST_SECONDS or len(self._lags) > 100:
            self._lags.popleft()
        return lost

    def _labelled(self, block: Block, arrival: Arrival, rate_hz: float) -> Block:
        if arrival.label is None:
            return block
        (label, since), count = arrival.label, block.samples.shape[1]
        labels = np.full(count, label, object)
        waited = arrival.monotonic - (self.last_heard or self._opened)
        # A block that filled in real time, as in a writer's buffer, may have begun before the label did.
        if 0 <= arrival.utc - since < count / rate_hz < 1.2 * waited + 0.1:
            labels[: count - int((arrival.utc - since) * rate_hz)] = None
        return replace(block, labels=labels)
