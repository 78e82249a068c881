"""What live sources share: each is read on its own thread, timed by the device's clock, and reopened if it fails."""

import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from mixres_device.sources.source import Source, SourceContext, Stalled, random_identity
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Block, Recording
from mixres_shared.windowing.settings import Positive
from mixres_shared.windowing.windower import Capture

Piece = TypeVar("Piece", bound=Sized)
"""What a source reads at one go. Its length is its size in bytes."""

_Read = Callable[[SourceContext, threading.Event], Generator[Piece, None, None]]

_MAX_HELD_BYTES = 4_000_000
"""A reader holds this much, which is two minutes of 16 kHz sound. Past it the source waits, or there is a gap."""
_BOOKKEEPING_BYTES = 400
_LATE_SECONDS = 1.0
"""Samples without times that come this much later than their number implies follow a gap."""
_BURST_SECONDS = 1.0
_DRIFT_SECONDS = 0.5
_RATE_CHECK_SECONDS = 30.0
_FAR_AHEAD = 10
_USUAL_STALL_SECONDS = 10.0
_STEADY_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0
_MAX_STUCK_READERS = 4


@dataclass(frozen=True, slots=True)
class Arrival:
    """When a piece was read, by the monotonic clock and in seconds since 1970, and the label in force then."""

    monotonic: float
    utc: float
    label: tuple[str, float] | None


class ReaderThread(Generic[Piece]):
    """Reads a source's pieces on a thread of its own, so that none is missed while windows are summarised.

    Iterating over it gives the pieces until the source ends, fails or stalls, or the agent stops.
    """

    def __init__(self, read: _Read[Piece], context: SourceContext, stall_seconds: float) -> None:
        self.arrival = Arrival(time.monotonic(), time.time(), None)
        """The arrival of the piece that was given last."""
        self.failure: BaseException | None = None
        self.is_stalled = False
        self._context = context
        self.stall_seconds = stall_seconds
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Piece, Arrival, int]] = deque()
        self._held_bytes = 0
        self._peeked: deque[tuple[Piece, Arrival]] = deque()
        self._closed = threading.Event()
        self._has_ended = False
        self.thread = threading.Thread(target=self._read, args=(read,), daemon=True)
        self.thread.start()

    @property
    def has_ended(self) -> bool:
        """Whether the source has ended or failed, and all its pieces have been given."""
        return self._has_ended and not self._waiting

    def peek(self) -> Iterator[Piece]:
        """Yield the next pieces, and keep them so that iterating gives them again."""
        while item := self._take():
            self._peeked.append(item)
            piece, self.arrival = item
            yield piece

    def __iter__(self) -> Iterator[Piece]:
        while item := (self._peeked.popleft() if self._peeked else self._take()):
            piece, self.arrival = item
            yield piece

    def begin_again(self) -> None:
        """Prepare for another capture from the same open source, forgetting a stall and what was peeked at."""
        self._peeked.clear()
        self.is_stalled = False

    def close(self) -> None:
        """Tell the thread to close the source and end."""
        self._closed.set()

    def _take(self) -> tuple[Piece, Arrival] | None:
        deadline = time.monotonic() + self.stall_seconds
        with self._changed:
            while not self._waiting or self.is_stalled:
                if self.is_stalled or self._has_ended or self._context.stop.is_set():
                    return None
                self.is_stalled = time.monotonic() > deadline
                self._changed.wait(0.1)
            piece, arrival, size = self._waiting.popleft()
            self._held_bytes -= size
            self._changed.notify()
            return piece, arrival

    def _read(self, read: _Read[Piece]) -> None:
        def is_over() -> bool:
            return self._closed.is_set() or self._context.stop.is_set()

        try:
            with closing(read(self._context, self._closed)) as pieces:
                for piece in pieces:
                    arrival = Arrival(time.monotonic(), time.time(), self._context.label())
                    with self._changed:
                        while self._held_bytes > _MAX_HELD_BYTES and not is_over():
                            self._changed.wait(0.1)
                        size = len(piece) + _BOOKKEEPING_BYTES
                        self._waiting.append((piece, arrival, size))
                        self._held_bytes += size
                        self._changed.notify()
                    if is_over():
                        return
        except BaseException as error:  # a user's source may raise anything, SystemExit included
            self.failure = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()


class ArrivalClock:
    """Gives one live capture its times, gaps and labels, from when its pieces arrived."""

    def __init__(self, reader: ReaderThread[Any], context: SourceContext, *, is_piped: bool) -> None:
        self.last_heard: float | None = None
        """When the last block came, by the monotonic clock."""
        self._reader = reader
        self._context = context
        # Input that runs this many times faster than real time is a file, so a pause in it is not a gap.
        self._ahead = 1.1 if is_piped else _FAR_AHEAD
        self._opened = self._began = time.monotonic()
        self._utc_of_start = time.time()
        self._seconds = 0.0
        self._lags: deque[tuple[float, float]] = deque()
        """For each of the last blocks, when it came and how many seconds after its place in the signal."""

    def capture(self, recording: Recording, heard_before: float | None) -> Capture:
        """Return a recording as a live capture. `heard_before` is the `last_heard` of the capture before it, if any."""
        timed = replace(recording, blocks=lambda: self._blocks(recording, heard_before))
        return Capture(timed, random_identity(), clock=lambda seconds: self._utc_of_start + seconds)

    def _blocks(self, recording: Recording, heard_before: float | None) -> Iterator[Block]:
        rate_hz = recording.rate_hz
        assert rate_hz is not None
        is_rate_checked = False
        for block in recording.blocks():
            arrival, duration = self._reader.arrival, block.samples.shape[1] / rate_hz
            if self.last_heard is None:
                self._began = arrival.monotonic - duration
                self._context.recovered()
                if heard_before is not None:
                    self._context.count({"gaps": 1})
                    self._context.gap(max(0.0, self._began - heard_before))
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
        """Return how many seconds of signal are missing before this block.

        Its lag is compared with that of the whole last burst, since samples that only waited in a buffer are not lost.
        """
        lag = arrival.monotonic - self._seconds
        lost = lag - max((each for _, each in self._lags), default=lag)
        if lost <= _LATE_SECONDS or self._seconds > self._ahead * (arrival.monotonic - self._began):
            lost = 0.0
        else:
            self._context.gap(lost)
            self._seconds += lost
        self._lags.append((arrival.monotonic, lag - lost))
        while self._lags[0][0] < arrival.monotonic - _BURST_SECONDS or len(self._lags) > 100:
            self._lags.popleft()
        return lost

    def _labelled(self, block: Block, arrival: Arrival, rate_hz: float) -> Block:
        """Return the block with the label that was in force when it arrived."""
        if arrival.label is None:
            return block
        (label, since), count = arrival.label, block.samples.shape[1]
        labels = np.full(count, label, object)
        waited = arrival.monotonic - (self.last_heard or self._opened)
        # A block that filled in real time, as in a writer's buffer, may have begun before the label did.
        if 0 <= arrival.utc - since < count / rate_hz < 1.2 * waited + 0.1:
            labels[: count - int((arrival.utc - since) * rate_hz)] = None
        return replace(block, labels=labels)


class LiveSource(Source):
    """A source that cannot wait. A subclass says how to read pieces, and how they make a recording."""

    rate_hz: Positive | None = None
    """The source's sample rate. By default, it is the stream's."""
    stall_seconds: Positive | None = None
    """After this long without samples, the source is reopened. By default 10, or three samples' time if that is longer.
    """

    @property
    @abstractmethod
    def description(self) -> str:
        """The name by which messages call this source."""

    @abstractmethod
    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[Any, None, None]:
        """Open the source and yield pieces until `closed` is set.

        It runs on the reader's thread, and raises if unplugged.
        """

    @abstractmethod
    def _recording(self, reader: ReaderThread[Any], context: SourceContext) -> Recording | None:
        """Peek at enough pieces to describe the signal, and return it as a recording. Returns None if none came."""

    def captures(self, context: SourceContext) -> Iterator[Capture]:
        reader, stuck = self._start_reader(context), list[threading.Thread]()
        last_heard: float | None = None
        pause = 0.1
        try:
            while True:
                clock = ArrivalClock(reader, context, is_piped=self.reads_stdin)
                reports, began = context.reports, time.monotonic()
                try:
                    recording = self._recording(reader, context)
                except MixresError as error:
                    recording = None
                    if not context.stop.is_set():
                        context.report(error)
                if recording:
                    yield clock.capture(recording, last_heard)
                if clock.last_heard is not None:
                    last_heard = clock.last_heard
                    pause = 0.1 if last_heard - began > _STEADY_SECONDS else pause
                if context.stop.is_set():
                    return
                if context.reports == reports or clock.last_heard is not None:
                    self._report(reader, context, has_worked=last_heard is not None)
                if reader.has_ended and (reader.failure is None or self.reads_stdin):
                    return
                # Standard input cannot be reopened. Nor need a source whose samples have only changed their form,
                # and reopening a port may restart its sensor.
                is_flowing = clock.last_heard is not None and not reader.is_stalled and not reader.has_ended
                if self.reads_stdin or is_flowing:
                    reader.begin_again()
                    continue
                reader.close()
                stuck.append(reader.thread)
                while not context.stop.wait(pause):
                    if len(stuck := [thread for thread in stuck if thread.is_alive()]) < _MAX_STUCK_READERS:
                        break
                else:
                    return
                reader, pause = self._start_reader(context), min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            reader.close()
            reader.thread.join(0.5)

    def _start_reader(self, context: SourceContext) -> ReaderThread[Any]:
        rate_hz = self.rate_hz or context.settings.rate_hz or 1
        stall_seconds = self.stall_seconds or max(_USUAL_STALL_SECONDS, 3 / rate_hz)
        return ReaderThread(self._read, context, stall_seconds)

    def _report(self, reader: ReaderThread[Any], context: SourceContext, *, has_worked: bool) -> None:
        """Report why a capture has ended, unless the source simply came to its end."""
        if reader.failure is not None:
            reason = getattr(reader.failure, "strerror", None) or str(reader.failure) or type(reader.failure).__name__
            context.report(MixresError(f"{self.description}: {reason.rstrip('.')}."))
        elif reader.is_stalled:
            silence = f"no samples came for {reader.stall_seconds:g} s (its `stall_seconds`)"
            context.report(Stalled(f"{self.description}: {silence}."))
        elif reader.has_ended and not has_worked:
            context.report(MixresError(f"{self.description}: it ended before any samples came."))
        elif reader.has_ended:
            context.recovered()
