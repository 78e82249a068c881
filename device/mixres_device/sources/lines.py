"""The sources of lines of numbers, which are a serial port and standard input. Lines are read as a text file's are."""

import errno
import os
import re
import select
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import ClassVar, Literal

import serial
from pydantic import Field, PrivateAttr

from mixres_device.sources.live import LiveSource, ReaderThread
from mixres_device.sources.source import ConfigPath, SourceContext, TableSource
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Recording
from mixres_shared.recordings.decoding import COLOUR_CODE_OR_BOM, MAX_LINE_CHARS
from mixres_shared.recordings.formats import blamed, check_options
from mixres_shared.recordings.formats.text import table_columns
from mixres_shared.recordings.problems import blame
from mixres_shared.recordings.table.cells import KEYED
from mixres_shared.recordings.table.columns import Table
from mixres_shared.recordings.table.layout import HEAD_LINES, Layout, find_layout
from mixres_shared.recordings.table.rows import RowParser
from mixres_shared.recordings.table.table import open_table
from mixres_shared.stream import Text

_SENTENCE = re.compile(r"^\D*[^\W\d_]{3,}\.* +\d+[^\d,;\t]*$|^\D*\d+ ?%\D*$")
"""Matches a line such as `Calibrating 5`, which a sensor may repeat as steadily as a row."""
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.IGNORECASE)
_ENOUGH_ROWS = 100
_FEWEST_ROWS = 12
_HEAD_SECONDS = 2.0
_HEAD_CHARS = 2**20
_POLL_SECONDS = 0.05
_ADVICE = {
    errno.ENOENT: "there is no such port. Is it plugged in? `ls /dev/serial/by-id` lists the ports",
    errno.EACCES: "this user may not open it. Add the user to the group dialout",
    errno.EAGAIN: "another program is using it",
}


class LineSource(LiveSource, TableSource):
    """A live source whose pieces are whole lines of a table."""

    columns: tuple[Text, ...] | None = None
    """A name for each cell of a line, for a sensor that sends no header."""

    _early_lines: list[str] = PrivateAttr([])
    """The lines that came before a stall and before any rows, as a header does while a sensor calibrates."""

    def _recording(self, reader: ReaderThread[bytes], context: SourceContext) -> Recording | None:
        head, rows = _read_head(reader)
        if reader.is_stalled and rows < _FEWEST_ROWS:
            self._early_lines = [line for line in self._early_lines + head if not _NUMBER.search(line)][-_ENOUGH_ROWS:]
            return None
        if not head:
            return None
        early, self._early_lines = self._early_lines, []
        head = early + head
        name, options = Path(self.description), self.read_options(context.settings)
        warnings: list[str] = []
        check_options(options)
        with blame(name):
            layout, columns = table_columns(self._named(find_layout(head, options, warnings), context), options)
            table = Table(
                columns,
                lambda: RowParser(layout, warnings, is_live=True).parse(chain([early], map(_decode, reader))),
                layout.preamble,
                head=lambda: RowParser(layout, [], is_live=True).parse([head]),
            )
            return blamed(open_table(name, table, options, warnings, is_live=True))

    def _named(self, layout: Layout, context: SourceContext) -> Layout:
        """Name the layout's columns by `columns`, or by its header, which is remembered since it is sent only once."""
        if self.columns and sorted(self.columns) != sorted(filter(None, layout.names or ())):
            filled = max(index for index, kind in enumerate(layout.kinds, start=1) if kind != "empty")
            if not filled <= len(self.columns) <= len(layout.kinds):
                raise MixresError(f"its lines have {filled} cells, but `columns` has {len(self.columns)} names")
            return replace(layout, names=[*self.columns, *[""] * (len(layout.kinds) - len(self.columns))])
        if layout.names and layout.separator != KEYED:
            context.remember("header", [layout.names, layout.units])
        elif not layout.names and (header := context.recall("header")) and len(header[0]) == len(layout.kinds):
            return replace(layout, names=header[0], units=header[1])
        return layout


def _whole_lines(pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Yield the same bytes, cut only at line ends. A line that is too long is left out."""
    rest, is_too_long = b"", False
    for piece in pieces:
        if is_too_long:
            *skipped, piece = re.split(rb"[\r\n]", piece, maxsplit=1)
            if is_too_long := not skipped:
                continue
        rest += piece
        if end := max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1:
            yield rest[:end]
            rest = rest[end:]
        if len(rest) > MAX_LINE_CHARS:
            rest, is_too_long = b"", True
    if rest:
        yield rest


def _decode(piece: bytes) -> list[str]:
    return COLOUR_CODE_OR_BOM.sub("", piece.decode(errors="replace")).splitlines()


def _read_head(reader: ReaderThread[bytes]) -> tuple[list[str], int]:
    """Peek at lines until enough are alike, which those of a greeting are not. Returns them, and how many are alike."""
    head: list[str] = []
    alike: Counter[int] = Counter()
    began, size = None, 0
    for piece in reader.peek():
        lines = ["" if _SENTENCE.search(line) else line for line in _decode(piece)]
        head += lines
        alike.update(filter(None, (len(_NUMBER.findall(line)) for line in lines)))
        now = reader.last_arrival().monotonic
        began, size = began or now, size + len(piece)
        wanted = _FEWEST_ROWS if now - began > _HEAD_SECONDS else _ENOUGH_ROWS
        if max(alike.values(), default=0) >= wanted or len(head) >= HEAD_LINES or size > _HEAD_CHARS:
            break
    return head[:HEAD_LINES], max(alike.values(), default=0)


class Serial(LineSource):
    """Reads lines from a serial port, and reopens it if it is unplugged."""

    type: Literal["serial"] = "serial"
    port: ConfigPath
    baud: int = Field(default=115_200, ge=50, le=20_000_000)

    @property
    def description(self) -> str:
        return str(self.port)

    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[bytes, None, None]:
        try:
            port = serial.Serial(os.fspath(self.port), self.baud, timeout=0, exclusive=True)
        except serial.SerialException as error:
            raise MixresError(_ADVICE.get(error.errno or 0, str(error))) from None

        def pieces() -> Iterator[bytes]:
            while not closed.is_set():
                # A port gives a few bytes at a time, and handling each few alone would keep a core busy.
                yield (piece := port.read(65_536))
                if len(piece) < 1024:
                    closed.wait(_POLL_SECONDS)
            raise MixresError("it was closed")  # so that half a line is not taken for a whole one

        with port:
            time.sleep(_POLL_SECONDS)
            may_be_cut = port.in_waiting > 0
            for lines in _whole_lines(pieces()):
                # A sensor that was talking already may have been in the middle of a number.
                yield re.sub(rb"\A[-+.,;\d \t]*[\r\n]", b"", lines) if may_be_cut else lines
                may_be_cut = False


class Stdin(LineSource):
    """Reads lines from standard input."""

    type: Literal["stdin"] = "stdin"
    reads_stdin: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return "standard input"

    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[bytes, None, None]:
        return _whole_lines(read_stdin(closed))


def read_stdin(closed: threading.Event) -> Iterator[bytes]:
    """Yield bytes from standard input. It reads the descriptor, since a thread in `sys.stdin` aborts Python's exit."""
    while not closed.is_set():
        if select.select([0], [], [], 0.2)[0]:
            if not (piece := os.read(0, 65_536)):
                return
            yield piece
            if len(piece) < 1024:  # let a slow writer's next few lines share the cost of handling them
                closed.wait(0.02)
