"""A table's columns, and which of them are the label, time and channels."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import Kind, parse_number

Chunk = list[NDArray[Any]]
"""Consecutive rows, as one array a column: float64 for a column of numbers, otherwise str objects."""
_HEAD_CELLS = 500_000
_ACTIGRAPHY = re.compile(r"acti(watch|ware|graph|life)|motionwa|epoch (length|period)", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """A table's column: its position from 0, its name, its unit and what its cells hold."""

    index: int
    name: str
    """Empty if the file gives none."""
    unit: str
    kind: Kind
    typed_time: bool = False
    """Whether the format itself says that these numbers are times."""
    local: bool = False
    """Whether those times lack a zone."""
    is_counts: bool = False
    """Whether it holds activity counts, although its name suggests labels."""

    def __str__(self) -> str:
        return f"column '{self.name}'" if self.name else f"column {self.index + 1}"


@dataclass(frozen=True)
class Table:
    """The columns and rows of a file of any format, before its time, labels and channels are told apart."""

    columns: list[Column]
    chunks: Callable[[], Iterator[Chunk]]
    preamble: list[str]
    """Whatever the file says about itself, as lines of text."""
    start_time: float | None = None
    head: Callable[[], Iterator[Chunk]] | None = None
    """The first rows, if `chunks` can be read only once."""

    def first_rows(self, rows: int) -> Chunk:
        """Return at least this many of the first rows, if the table has them and is not very wide."""
        chunks = []
        count = 0
        for chunk in (self.head or self.chunks)():
            chunks.append(chunk)
            count += len(chunk[0])
            if count >= rows or count * len(chunk) >= _HEAD_CELLS:
                break
        if count == 0:
            raise MixresError("the table has no rows of samples")
        return join_chunks(chunks)

    def converted(self, convert: Callable[[Iterator[Chunk]], Iterator[Chunk]]) -> "Table":
        """Return the table whose chunks are these, passed through a function."""
        head = self.head
        return replace(self, chunks=lambda: convert(self.chunks()), head=head and (lambda: convert(head())))


def join_chunks(chunks: list[Chunk]) -> Chunk:
    """Return consecutive chunks as one."""
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def find_column(columns: list[Column], wanted: str, flag: str) -> Column:
    """The column that a user means, by name or by position from 1."""
    exact = [column for column in columns if column.name == wanted]
    loose = [column for column in columns if column.name and names.words(column.name) == names.words(wanted)]
    placed = [column for column in columns if str(column.index + 1) == wanted]
    if found := exact or loose or placed:
        return found[0]
    known = ", ".join(column.name or str(column.index + 1) for column in columns[:30])
    raise MixresError(f"there is no column '{wanted}' for {flag}; the columns are {known}")


def find_label(columns: list[Column], options: ReadOptions) -> Column | None:
    """Return the column of labels that the user named, or else the one whose name suggests it, if any."""
    if options.label_column is not None:
        return find_column(columns, options.label_column, "--label-column")
    columns = [column for column in columns if not column.is_counts]
    ranks = {column: rank for column in columns if (rank := names.label_rank(column.name)) is not None}
    return min(ranks, key=ranks.__getitem__, default=None)


def find_subject(columns: list[Column], options: ReadOptions) -> Column | None:
    """Return the column of subjects, if the user named one."""
    wanted = options.subject_column
    return None if wanted is None or wanted == "none" else find_column(columns, wanted, "--subject-column")


def with_names_as_text(columns: list[Column], options: ReadOptions) -> list[Column]:
    """Return the columns, with those of labels and subjects marked as text, so that they stay as they are written."""
    named = (find_label(columns, options), find_subject(columns, options))
    return [replace(column, kind="text") if column in named else column for column in columns]


def with_activity_counts(table: Table, head: Chunk, options: ReadOptions) -> Table:
    """Return the table with its column `activity` as a channel, if that holds an actigraph's counts and no labels."""
    column = find_label(table.columns, options)
    if options.label_column is not None or column is None or names.words(column.name) != "activity":
        return table

    def numbers(cells: NDArray[Any]) -> NDArray[np.float64]:
        return np.array([parse_number(str(cell)) for cell in cells], dtype=np.float64)

    if any(parse_number(str(cell)) is None for cell in set(head[column.index])):
        return table
    values = finite(numbers(head[column.index]))
    is_varied = len(np.unique(values)) > 12 and np.count_nonzero(np.diff(values)) > max(30, len(values) / 20)
    if not is_varied and not any(_ACTIGRAPHY.search(line) for line in table.preamble):
        return table

    def convert(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        return ([*each[: column.index], numbers(each[column.index]), *each[column.index + 1 :]] for each in chunks)

    columns = [replace(each, kind="number", is_counts=True) if each == column else each for each in table.columns]
    return replace(table.converted(convert), columns=columns)


def finite(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the values that are neither NaN nor infinite."""
    return values[np.isfinite(values)]


def rises(values: NDArray[np.float64]) -> bool:
    """Whether values advance as a clock does, allowing for repeats and the odd step back."""
    steps = np.diff(finite(values))
    return bool(np.sum(steps > 0) > 0 and np.sum(steps < 0) <= np.sum(steps > 0) / 5)


def counts_rows(values: NDArray[np.float64]) -> bool:
    """Whether values go up by one a row, but for lost rows and a counter that wraps."""
    steps = np.diff(values)
    return bool(np.sum(steps == 1) >= 0.8 * len(steps) and np.all(finite(values) % 1 == 0))


def is_constant(values: NDArray[np.float64]) -> bool:
    """Return whether there are several values and all are equal."""
    return len(values) > 1 and bool(np.all(values == values[0]))


def choose_channels(columns: list[Column], head: Chunk, warnings: list[str]) -> list[Column]:
    """Those of the columns, none of them time or the label, that hold a signal."""
    channels = []
    skipped: dict[str, list[Column]] = {}
    for column in columns:
        if column.kind == "text" and names.names_the_sensor(column.name) and len(set(head[column.index])) > 1:
            raise MixresError(f"{column} shows that the rows mix several sensors; save one file for each")
        if reason := _why_not_a_channel(column, head[column.index], alone=len(columns) == 1):
            skipped.setdefault(reason, []).append(column)
        else:
            channels.append(column)
    for reason, group in skipped.items():
        if listed := [str(column) for column in group if column.name or column.kind != "empty"]:
            warnings.append(f"skipped {', '.join(listed)}: {reason}")
    if not channels:
        if lists := [column for column in columns if column.kind == "packet"]:
            raise MixresError(f"{lists[0]} has several numbers in a cell; save each axis in a column of its own")
        raise MixresError("no column of numbers is left as a channel, beside time, labels and row numbers")
    return channels


def _why_not_a_channel(column: Column, values: NDArray[Any], *, alone: bool) -> str | None:
    if column.kind == "empty":
        return "no values in the first rows"
    if column.kind == "packet":
        return "several numbers in a cell (save each in a column of its own)"
    if column.kind != "number":
        return "text (for labels, give --label-column)"
    if names.label_rank(column.name) is not None and not column.is_counts:
        return "more labels (choose with --label-column)"
    if names.is_identifier(column.name):
        return "an identifier"
    could_count = column.name != "" or (column.index == 0 and len(values) > 1)
    if could_count and not alone and names.may_be_index(column.name) and counts_rows(values):
        return "row numbers"
    return None


def channel_names(channels: list[Column], warnings: list[str]) -> tuple[str, ...]:
    """A different name for each channel."""
    if not any(column.name for column in channels):
        warnings.append("the file does not name its channels; called them ch0, ch1 and so on")
    chosen: list[str] = []
    for position, column in enumerate(channels):
        name = base = unicodedata.normalize("NFC", column.name) or f"ch{position}"
        copy = 1
        while name in chosen:
            copy += 1
            name = f"{base}_{copy}"
        if name != base:
            warnings.append(f"more than one column is named '{base}'; called a later one '{name}'")
        chosen.append(name)
    return tuple(chosen)
