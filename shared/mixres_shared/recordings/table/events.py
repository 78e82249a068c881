"""Rows that hold an event, such as a blink or a marker, and no sample."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.columns import Chunk, Column, Table, counts_rows

_MOST_IN_A_ROW = 20
"""More rows than this without a sample are missing samples, whatever else they hold."""


def without_events(table: Table, timed: list[Column], head: Chunk, warnings: list[str]) -> Table:
    """Return the table without the rows that have a value only in columns that samples leave blank.

    A number in such a row, as from a slow sensor, moves to the next sample. `timed` are the columns of time.
    """
    others = [column for column in table.columns if column not in timed and not _is_bookkeeping(column, head)]
    counts = {column: _filled(head[column.index]).sum() for column in others if column.kind == "number"}
    fast = [column for column, count in counts.items() if 2 * count >= max(counts.values()) > 0]
    if not fast:
        return table

    def has_sample(chunk: Chunk) -> NDArray[np.bool_]:
        return np.asarray(np.any([_filled(chunk[column.index]) for column in fast], axis=0))

    sampled = has_sample(head)
    others = [column for column in others if column not in fast]
    sparse = [column for column in others if _filled(head[column.index][sampled]).mean() < 0.5]
    slow = [column for column in sparse if column.kind == "number"]
    # In a column that every row fills, such as `type`, an event shows as a word that no sample has.
    words = {each: {"", *head[each.index][sampled]} for each in others if each.kind == "text" and timed}

    # Where each sample has a time of its own, a blank row that repeats a time is not a lost sample.
    clocks = [each for each in timed if not _repeats(head[each.index][sampled]).any()]

    def convert(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        events, waiting = 0, dict.fromkeys(slow, math.nan)
        for chunk in chunks:
            is_event = _in_short_runs(~has_sample(chunk))
            if is_event.any():
                marks = [_filled(chunk[column.index]) for column in sparse]
                marks += [np.array([cell not in known for cell in chunk[each.index]]) for each, known in words.items()]
                marks += [_repeats(chunk[column.index]) & _filled(chunk[column.index]) for column in clocks]
                is_event &= np.any(marks, axis=0)
            events += int(is_event.sum())
            kept = [values[~is_event] for values in chunk] if is_event.any() else list(chunk)
            for column in slow:
                moved = np.full(len(kept[0]) + 1, np.nan)
                moved[0] = waiting[column]
                has_value = is_event & _filled(chunk[column.index])
                moved[np.cumsum(~is_event)[has_value]] = chunk[column.index][has_value]
                kept[column.index] = np.where(np.isnan(kept[column.index]), moved[:-1], kept[column.index])
                waiting[column] = moved[-1]
            if len(kept[0]):
                yield kept
        if events:
            warn(warnings, f"{events} row(s) hold only an event or a slow column's value, and are not samples")

    return table.converted(convert) if sparse or words or clocks else table


def _is_bookkeeping(column: Column, head: Chunk) -> bool:
    if names.is_identifier(column.name):
        return True
    is_index = column.kind == "number" and names.may_be_index(column.name)
    return is_index and (column.name != "" or counts_rows(head[column.index]))


def _filled(values: NDArray[Any]) -> NDArray[np.bool_]:
    filled: NDArray[np.bool_] = values != "" if values.dtype == object else ~np.isnan(values)
    return filled


def _repeats(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.append(False, values[1:] == values[:-1])


def _in_short_runs(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    run = np.cumsum(~mask)
    return mask & (np.bincount(run, mask)[run] <= _MOST_IN_A_ROW)
