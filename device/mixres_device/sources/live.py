"""What live sources have in common: they are timed by the device's clock, and reopened when they fail."""

import logging
import threading
import time
from abc import abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mixres_device.sources.source import Source, Stalled, Surroundings, random_identity
from mixres_device.sources.tap import Tap
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Block, Recording
from mixres_shared.stream_settings import Positive
from mixres_shared.windows import Capture

_log = logging.getLogger(__name__)

_LATE_SECONDS = 1.0
"""Samples without times that come this much later than their number implies follow a gap."""
_DRIFT_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 5.0
_MAX_STUCK_READERS = 4


class LiveSource(Source):
    stall_seconds: Positive = 10

    @property
    @abstractmethod
    def description(self) -> str:
        """What messages call it."""

    @abstractmethod
    def _read(self, surroundings: Surroundings, closed: threading.Event) -> Generator[Any, None, None]:
        """Open the source and give pieces as they come, on a thread of its own. Raises if it is unplugged."""

    @abstractmethod
    def _recording(self, tap: Tap[Any], surroundings: Surroundings) -> Recording | None:
        """Peek at enough pieces to describe them. None if none came."""

    def _size_of(self, piece: Any) -> int:
        return len(piece)

    def captures(self, surroundings: Surroundings) -> Iterator[Capture]:
        tap, stuck = self._tap(surroundings), list[threading.Thread]()
        last_heard: float | None = None
        pause = 0.1
        try:
            while True:
                timing = _Timing(tap, surroundings)
                try:
                    recording = self._recording(tap, surroundings)
                except MixresError as error:
                    recording = None
                    if not surroundings.stop.is_set():
                        surroundings.report(error)
                        timing.has_failed = True
                if recording:
                    yield timing.capture(recording, last_heard)
                    timing.has_failed = timing.last_heard is None
                if timing.last_heard is not None:
                    last_heard, pause = timing.last_heard, 0.1
                if surroundings.stop.is_set():
                    return
                if not timing.has_failed:
                    self._report(tap, surroundings, has_worked=last_heard is not None)
                if tap.has_ended and (tap.failure is None or self.reads_stdin):
                    return
                if self.reads_stdin:  # it cannot be reopened
                    tap.begin_again()
                    continue
                tap.close()
                stuck.append(tap.thread)
                while not surroundings.stop.wait(pause):
                    if len(stuck := [thread for thread in stuck if thread.is_alive()]) < _MAX_STUCK_READERS:
                        break
                else:
                    return
                tap, pause = self._tap(surroundings), min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            tap.close()
            tap.thread.join(0.5)

    def _tap(self, surroundings: Surroundings) -> Tap[Any]:
        return Tap(lambda closed: self._read(surroundings, closed), self._size_of, surroundings, self.stall_seconds)

    def _report(self, tap: Tap[Any], surroundings: Surroundings, *, has_worked: bool) -> None:
        if tap.failure is not None:
            reason = getattr(tap.failure, "strerror", None) or str(tap.failure) or type(tap.failure).__name__
            surroundings.report(MixresError(f"{self.description}: {reason.rstrip('.')}."))
        elif tap.is_stalled:
            surroundings.report(Stalled(f"{self.description}: no samples came for {self.stall_seconds:g} s."))
        elif tap.has_ended and not has_worked:
            surroundings.report(MixresError(f"{self.description}: it ended before any samples came."))
        elif tap.has_ended:
            surroundings.recovered()


class _Timing:
    """Gives one capture's blocks what only their arrival tells: their time, their label, and gaps before them."""

    def __init__(self, tap: Tap[Any], surroundings: Surroundings) -> None:
        self.last_heard: float | None = None
        self.has_failed = False
        self._tap = tap
        self._surroundings = surroundings
        self._utc_of_start = time.time()

    def capture(self, recording: Recording, heard_before: float | None) -> Capture:
        timed = replace(recording, blocks=lambda: self._blocks(recording, heard_before))
        return Capture(timed, random_identity(), clock=lambda seconds: self._utc_of_start + seconds)

    def _blocks(self, recording: Recording, heard_before: float | None) -> Iterator[Block]:
        assert recording.rate_hz is not None
        began, seconds = None, 0.0
        for block in recording.blocks():
            arrival, count = self._tap.arrival, block.samples.shape[1]
            duration = count / recording.rate_hz
            if began is None:
                began = arrival.monotonic - duration
                self._surroundings.recovered()
                if heard_before is not None:
                    self._note_gap(recording, max(0.0, began - heard_before), gaps=1)
            elif block.times is None and self.last_heard is not None:
                late = arrival.monotonic - self.last_heard - duration
                # What is far ahead of the clock is a file in a pipe, which loses nothing by pausing.
                if late > _LATE_SECONDS and seconds < 1.1 * (arrival.monotonic - began):
                    block = replace(block, skipped=round(late * recording.rate_hz))
                    self._note_gap(recording, late, gaps=0)  # cutting windows counts this one
            seconds = seconds + duration + block.skipped / recording.rate_hz
            if block.times is not None:
                seconds = float(block.times[-1])
            # Sensors drift and clocks are set, so times follow the clock, but not each block's jitter.
            if self.last_heard is None or abs(arrival.utc - seconds - self._utc_of_start) > _DRIFT_SECONDS:
                self._utc_of_start = arrival.utc - seconds
            self.last_heard = arrival.monotonic
            yield replace(block, labels=np.full(count, arrival.label, object)) if arrival.label else block

    def _note_gap(self, recording: Recording, seconds: float, *, gaps: int) -> None:
        self._surroundings.count({"gaps": gaps, "gap_seconds": round(seconds)})
        _log.info("%s goes on after a gap of %.1f s", recording.path, seconds)
