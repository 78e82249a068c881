"""What live sources have in common: they are timed by the device's clock, and reopened when they fail."""

import threading
import time
from abc import abstractmethod
from collections.abc import Generator, Iterator
from typing import Any

from mixres_device.sources.source import Source, Stalled, Surroundings
from mixres_device.sources.tap import Tap
from mixres_device.sources.timing import Timing
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Recording
from mixres_shared.windowing.capture import Capture
from mixres_shared.windowing.settings import Positive

_USUAL_STALL_SECONDS = 10.0
_STEADY_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0
_MAX_STUCK_READERS = 4


class LiveSource(Source):
    rate_hz: Positive | None = None
    """By default, the stream's."""
    stall_seconds: Positive | None = None
    """By default 10, or three samples' time if that is longer."""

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
                timing, reports, began = (
                    Timing(tap, surroundings, is_piped=self.reads_stdin),
                    surroundings.reports,
                    time.monotonic(),
                )
                try:
                    recording = self._recording(tap, surroundings)
                except MixresError as error:
                    recording = None
                    if not surroundings.stop.is_set():
                        surroundings.report(error)
                if recording:
                    yield timing.capture(recording, last_heard)
                if timing.last_heard is not None:
                    last_heard = timing.last_heard
                    pause = 0.1 if last_heard - began > _STEADY_SECONDS else pause
                if surroundings.stop.is_set():
                    return
                if surroundings.reports == reports or timing.last_heard is not None:
                    self._report(tap, surroundings, has_worked=last_heard is not None)
                if tap.has_ended and (tap.failure is None or self.reads_stdin):
                    return
                # Standard input cannot be reopened. Nor need a source whose samples have only changed their form,
                # and reopening a port may restart its sensor.
                if self.reads_stdin or (timing.last_heard is not None and not tap.is_stalled and not tap.has_ended):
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
        rate_hz = self.rate_hz or surroundings.settings.rate_hz or 1
        stall_seconds = self.stall_seconds or max(_USUAL_STALL_SECONDS, 3 / rate_hz)
        return Tap(lambda closed: self._read(surroundings, closed), self._size_of, surroundings, stall_seconds)

    def _report(self, tap: Tap[Any], surroundings: Surroundings, *, has_worked: bool) -> None:
        if tap.failure is not None:
            reason = getattr(tap.failure, "strerror", None) or str(tap.failure) or type(tap.failure).__name__
            surroundings.report(MixresError(f"{self.description}: {reason.rstrip('.')}."))
        elif tap.is_stalled:
            surroundings.report(
                Stalled(f"{self.description}: no samples came for {tap.stall_seconds:g} s (its `stall_seconds`).")
            )
        elif tap.has_ended and not has_worked:
            surroundings.report(MixresError(f"{self.description}: it ended before any samples came."))
        elif tap.has_ended:
            surroundings.recovered()
