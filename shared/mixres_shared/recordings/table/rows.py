"""Parses the lines of a table: in bulk while they are regular, and one by one where they are not."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.recordings.decoding import CONTROL_CHARS
from mixres_shared.recordings.problems import quote, warn
from mixres_shared.recordings.table.cells import KEYED, PADDING, SPACES, named_values, parse_number, split
from mixres_shared.recordings.table.columns import Chunk
from mixres_shared.recordings.table.dates import parse_moment
from mixres_shared.recordings.table.layout import Layout

MAX_BAD_LINES = 200
"""In a row. Fewer are a footer or a hiccup; more mean that the table has changed."""
_FOOTER_LINES = 8
_WIDENED_ROWS = 3
"""So many rows in a row with the same extra cells show a column that begins late. Fewer may be torn."""
_SUMMARY = re.compile(r"(grand )?totals?|sum|summe|mean|average", re.IGNORECASE)
_ZEROED_SECTOR = "\0" * 64
_COMMENT_MARKS = ("#", "%", "//")

_TEXT = "skipped {} line(s) of text among the samples"
_CELL = "{} row(s) have text where a number or a time should be; read those cells as missing"
_SHAPE = "{} row(s) have the wrong number of cells; read them as missing samples"
_BARE = "{} row(s) have only separators; read them as missing samples"
_FOOTER = "skipped {} line(s) at the end, as a footer or a row cut short"
_EXTRA = "passed over the cells that rows have beyond the table's columns"
_BINARY = "binary"

_Row = list[float | str]


class RowParser:
    """One pass over the lines below a header. Live lines have no footer to wait for, and noise on them is no damage."""

    def __init__(self, layout: Layout, warnings: list[str], *, is_live: bool = False) -> None:
        self._is_live = is_live
        self._layout = layout
        self._warnings = warnings
        self._numeric = [kind == "number" for kind in layout.kinds]
        last_number = max((index + 1 for index, numeric in enumerate(self._numeric) if numeric), default=0)
        self._needed = min(last_number, layout.needed)
        self._extra_cells = layout.extra_cells
        """How many cells rows have gained since the first ones. They have no names, and are passed over."""
        self._missing: _Row = [math.nan if numeric else "" for numeric in self._numeric]
        self._line_number = layout.start
        # Bad lines wait here: only a good row after them shows that they are not the footer.
        self._held: list[tuple[int, str, str, _Row | None]] = []
        self._bare_rows = 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def parse(self, runs: Iterable[list[str]]) -> Iterator[Chunk]:
        """Chunks of rows, from runs of lines that start with the file's first."""
        to_skip = self._layout.start
        tail: list[str] = []
        for run in runs:
            lines = tail + run[to_skip:]
            to_skip = max(0, to_skip - len(run))
            if not self._is_live:
                lines, tail = lines[:-_FOOTER_LINES], lines[-_FOOTER_LINES:]
            if chunk := self._in_bulk(lines) or self._one_by_one(lines):
                yield chunk
        if chunk := self._one_by_one(tail):
            yield chunk
        for number, line, _, _ in self._held:
            self._count(_FOOTER, number, line)
        for problem, count in self._counts.items():
            warn(self._warnings, problem.format(count) + self._examples.get(problem, ""))

    def _in_bulk(self, lines: list[str]) -> Chunk | None:
        """None unless every line is a plain, full row."""
        separator, decimal = self._layout.separator, self._layout.decimal
        text = "\n".join(lines)
        if self._held or self._bare_rows or separator == KEYED or "\0" in text or not text.strip():
            return None
        commas = decimal != "." and separator != "," and "." not in text
        if decimal == "," and not commas:
            return None
        text = text.replace(",", ".") if commas else text
        text = text if separator == ";" else text.replace(";\n", "\n").removesuffix(";")
        try:
            table = np.loadtxt(
                text.split("\n"),
                dtype=[("", float if numeric else object) for numeric in self._numeric + [False] * self._extra_cells],
                delimiter=None if separator == SPACES else separator,
                comments=None,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            return None
        if len(table) != len(lines) - lines.count(""):  # A stray quote has swallowed lines.
            return None
        chunk = [table[name] for name in table.dtype.names or ()][: len(self._numeric)]
        if not self._numeric[0] and any(cell.startswith(_COMMENT_MARKS) for cell in set(chunk[0])):
            return None
        for column in chunk:
            if commas and column.dtype == object:
                column[:] = [cell.replace(".", ",") for cell in column]
        self._line_number += len(lines)
        if self._extra_cells:
            self._count(_EXTRA, self._line_number - len(lines) + 1, lines[0])
        return chunk

    def _one_by_one(self, lines: list[str]) -> Chunk | None:
        rows: list[_Row] = []
        for line in lines:
            self._line_number += 1
            if not line.strip(PADDING):
                continue
            problem, row = self._parse_line(line)
            if problem == _BARE:
                self._bare_rows += 1
            elif problem:
                self._hold(line, problem, row)
                rows += self._widened()
            elif row is not None:
                rows += self._release()
                rows.append(row)
        if not rows:
            return None
        columns = zip(zip(*rows, strict=True), self._numeric, strict=True)
        return [np.array(column, dtype=float if numeric else object) for column, numeric in columns]

    def _parse_line(self, line: str) -> tuple[str, _Row | None]:
        """What is wrong with a line, if anything, and the row that stands for it, if any."""
        if CONTROL_CHARS.search(line) or _ZEROED_SECTOR in line.rstrip("\0"):
            return (_SHAPE, self._missing) if self._is_live else (_BINARY, None)
        layout = self._layout
        cells = split(line, layout.separator)
        if cells and layout.separator == KEYED and [name for name, _ in named_values(line)] != layout.names:
            return _TEXT, None
        if not any(cells):
            return (_BARE if cells else _TEXT), None
        if cells[0].startswith(_COMMENT_MARKS) and parse_number(cells[0]) is None:
            return _TEXT, None
        width = len(layout.kinds)
        if any(cells[width:]) and self._are_extra(cells):
            self._count(_EXTRA, self._line_number, line)
            cells = cells[:width]
        if len(cells) < self._needed or any(cells[width:]):
            numbers = sum(parse_number(cell) is not None for cell in cells if cell)
            return (_SHAPE, self._missing) if 2 * numbers > sum(map(bool, cells)) else (_TEXT, None)

        row = self._missing.copy()
        unreadable = readable = 0
        for index, (cell, kind) in enumerate(zip(cells, layout.kinds, strict=False)):
            if kind != "number":
                row[index] = cell
                unreadable += kind == "moment" and cell != "" and parse_moment(cell) is None
            elif (value := parse_number(cell, layout.decimal)) is None:
                unreadable += 1
            else:
                row[index] = value
                readable += cell != ""
        if (unreadable and not readable) or cells == layout.names:
            return _TEXT, None
        if unreadable == readable == 1 and sum(map(bool, cells)) == 2 < sum(self._numeric):
            return _TEXT, None  # A time and an event's name, where the first channel would be.
        return (_CELL if unreadable or _SUMMARY.fullmatch(cells[0]) else ""), row

    def _are_extra(self, cells: list[str]) -> bool:
        """Return whether a long row is a whole one with more cells, such as a marker, rather than two torn ones."""
        width = len(self._numeric)
        if len(cells) == width + self._extra_cells:
            return True
        if len(cells) > width + 1 or any(parse_number(cell) is None for cell in compress(cells, self._numeric)):
            return False
        is_whole_after_fractions = cells[-1].isdigit() and width > 2 and all("." in cell for cell in cells[1:-1])
        return is_whole_after_fractions or parse_number(cells[-1]) is None

    def _widened(self) -> list[_Row]:
        """Return the held lines as rows, if they show that the table has gained columns."""
        if len(self._held) != _WIDENED_ROWS or any(problem != _SHAPE for _, _, problem, _ in self._held):
            return []
        width, separator = len(self._numeric), self._layout.separator
        widths = {len(split(line, separator)) for _, line, _, _ in self._held}
        if len(widths) > 1 or min(widths) <= width or self._is_live or not self._layout.names:
            return []
        self._extra_cells = widths.pop() - width
        self._count(_EXTRA, *self._held[0][:2])
        lines, self._held = [line for _, line, _, _ in self._held], []
        return self._release() + [self._parse_line(line)[1] or self._missing for line in lines]

    def _hold(self, line: str, problem: str, row: _Row | None) -> None:
        self._held.append((self._line_number, line, problem, row))
        if len(self._held) > MAX_BAD_LINES:
            number, first, _, _ = self._held[0]
            raise MixresError(
                f"from line {number} on, more than {MAX_BAD_LINES} lines do not fit the table above them, "
                f"starting with {quote(first)}; the file is damaged, or holds a second table"
            )

    def _release(self) -> list[_Row]:
        """The rows that the held lines stand for, now that a good row has followed them."""
        if self._bare_rows > 100 * MAX_BAD_LINES:
            raise MixresError(f"{self._bare_rows:,} rows without values come before line {self._line_number}")
        rows = [self._missing] * self._bare_rows
        if rows:
            self._counts[_BARE] += len(rows)
        for number, line, problem, row in self._held:
            if problem == _BINARY:
                raise MixresError(f"line {number} holds binary data; the file is damaged")
            self._count(problem, number, line)
            if row is not None:
                rows.append(row)
        self._held, self._bare_rows = [], 0
        return rows

    def _count(self, problem: str, number: int, line: str) -> None:
        self._counts[problem] += 1
        self._examples.setdefault(problem, f" (first at line {number}: {quote(line)})")
