"""Lines of numbers on standard input."""

import os
import select
import threading
from collections.abc import Generator, Iterator
from typing import ClassVar, Literal

from mixres_device.sources.lines import LineSource, whole_lines
from mixres_device.sources.source import Surroundings


class Stdin(LineSource):
    type: Literal["stdin"] = "stdin"
    reads_stdin: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return "standard input"

    def _read(self, surroundings: Surroundings, closed: threading.Event) -> Generator[bytes, None, None]:
        return whole_lines(read_stdin(closed))


def read_stdin(closed: threading.Event) -> Iterator[bytes]:
    """By descriptor, as a thread that waits in `sys.stdin` makes Python abort when it exits."""
    while not closed.is_set():
        if select.select([0], [], [], 0.2)[0]:
            if not (piece := os.read(0, 65_536)):
                return
            yield piece
            if len(piece) < 1024:  # let a slow writer's next few lines share the cost of handling them
                closed.wait(0.02)
