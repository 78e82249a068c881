"""A table's columns, and which of them are the label, time and channels."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import Kind

Chunk = list[NDArray[Any]]
"""Consecutive rows, as one array a column: float64 for a column of numbers, otherwise str objects."""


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

    def __str__(self) -> str:
        return f"column '{self.name}'" if self.name else f"column {self.index + 1}"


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
    ranks = {column: rank for column in columns if (rank := names.label_rank(column.name)) is not None}
    return min(ranks, key=ranks.__getitem__, default=None)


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
        raise MixresError("no column of numbers is left as a channel, beside time, labels and row numbers")
    return channels


def _why_not_a_channel(column: Column, values: NDArray[Any], *, alone: bool) -> str | None:
    if column.kind == "empty":
        return "no values in the first rows"
    if column.kind != "number":
        return "text (for labels, give --label-column)"
    if names.label_rank(column.name) is not None:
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
