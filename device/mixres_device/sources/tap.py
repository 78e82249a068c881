"""Reading a live source on a thread of its own, so that nothing that the agent does can hold it up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, TypeVar

from mixres_device.sources.source import Surroundings

Piece = TypeVar("Piece")

MAX_HELD_BYTES = 4_000_000
"""Two minutes of 16 kHz sound. Past it the source must wait, and if it cannot, there is a gap."""
_BOOKKEEPING_BYTES = 400


@dataclass(frozen=True, slots=True)
class Arrival:
    monotonic: float
    utc: float
    label: tuple[str, float] | None


class Tap(Generic[Piece]):
    """Iterating gives pieces until the source ends, fails or stalls, or the agent stops."""

    def __init__(
        self,
        read: Callable[[threading.Event], Generator[Piece, None, None]],
        size_of: Callable[[Piece], int],
        surroundings: Surroundings,
        stall_seconds: float,
    ) -> None:
        self.arrival = Arrival(time.monotonic(), time.time(), None)
        """Of the piece that was given last."""
        self.failure: BaseException | None = None
        self.is_stalled = False
        self._surroundings = surroundings
        self.stall_seconds = stall_seconds
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Piece, Arrival, int]] = deque()
        self._held_bytes = 0
        self._peeked: deque[tuple[Piece, Arrival]] = deque()
        self._closed = threading.Event()
        self._has_ended = False
        self.thread = threading.Thread(target=self._read, args=(read, size_of), daemon=True)
        self.thread.start()

    @property
    def has_ended(self) -> bool:
        return self._has_ended and not self._waiting

    def peek(self) -> Iterator[Piece]:
        """Pieces that iterating will give again."""
        while item := self._take():
            self._peeked.append(item)
            piece, self.arrival = item
            yield piece

    def __iter__(self) -> Iterator[Piece]:
        while item := (self._peeked.popleft() if self._peeked else self._take()):
            piece, self.arrival = item
            yield piece

    def begin_again(self) -> None:
        self._peeked.clear()
        self.is_stalled = False

    def close(self) -> None:
        self._closed.set()

    def _take(self) -> tuple[Piece, Arrival] | None:
        deadline = time.monotonic() + self.stall_seconds
        with self._changed:
            while not self._waiting or self.is_stalled:
                if self.is_stalled or self._has_ended or self._surroundings.stop.is_set():
                    return None
                self.is_stalled = time.monotonic() > deadline
                self._changed.wait(0.1)
            piece, arrival, size = self._waiting.popleft()
            self._held_bytes -= size
            self._changed.notify()
            return piece, arrival

    def _read(
        self, read: Callable[[threading.Event], Generator[Piece, None, None]], size_of: Callable[[Piece], int]
    ) -> None:
        def is_over() -> bool:
            return self._closed.is_set() or self._surroundings.stop.is_set()

        try:
            with closing(read(self._closed)) as pieces:
                for piece in pieces:
                    arrival = Arrival(time.monotonic(), time.time(), self._surroundings.label())
                    with self._changed:
                        while self._held_bytes > MAX_HELD_BYTES and not is_over():
                            self._changed.wait(0.1)
                        size = size_of(piece) + _BOOKKEEPING_BYTES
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
