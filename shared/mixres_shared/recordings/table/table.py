"""From a table, whether it was text or Parquet, to a recording."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.cells import PADDING
from mixres_shared.recordings.table.clocks import choose_clock, time_columns
from mixres_shared.recordings.table.columns import (
    Chunk,
    Column,
    channel_names,
    choose_channels,
    find_label,
    is_constant,
)
from mixres_shared.recordings.table.preamble import stated_rates
from mixres_shared.recordings.table.rate import settle_rate, typical_step
from mixres_shared.recordings.table.timeline import Timeline

RATE_ROWS = 10_000
"""How many rows the rate is measured over, at least, if the file has them."""
_HEAD_CELLS = 500_000
_UNLABELLED = ("", "nan", "n/a", "<na>", "#n/a")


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


def open_table(path: Path, table: Table, options: ReadOptions, warnings: list[str]) -> Recording:
    """Find a table's time, labels, channels and rate, and return it as a recording."""
    label = find_label(table.columns, options)
    others = [column for column in table.columns if column != label]
    head = _read_head(table, 100)
    timed = time_columns(others, head, options)
    clock, start_time, measured_hz = None, None, None
    if timed:
        head = _read_head(table, RATE_ROWS)
        timed = time_columns(others, head, options)
        known_hz = stated_rates(table.preamble) or ([options.rate_hz] if options.rate_hz else [])
        clock, start_time = choose_clock(timed, head, known_hz, options, warnings)
    if clock and (step := typical_step(clock.read(head))):
        measured_hz = float(f"{1 / step:.6g}")  # Further digits are rounding noise in the stamps.
    rate_hz = settle_rate(table.preamble, measured_hz, options, warnings)

    others = [column for column in others if column not in timed]
    if clock and not clock.column.name:
        others = _without_leading_identifiers(others, clock.column, head, warnings)
    channels = choose_channels(others, head, warnings)

    def blocks() -> Iterator[Block]:
        timeline = Timeline(rate_hz, clock.wraps_after if clock else None)
        for chunk in table.chunks():
            samples = np.stack([chunk[column.index] for column in channels])
            samples[np.isinf(samples)] = np.nan
            labels = _labels(chunk[label.index]) if label else None
            if clock is None:
                yield Block(samples, None, labels)
                continue
            stamps = clock.read(chunk)
            kept = np.isfinite(stamps) | np.isfinite(samples).any(axis=0)
            if not kept.all():
                samples, stamps, labels = (samples[:, kept], stamps[kept], None if labels is None else labels[kept])
            if len(stamps):
                yield Block(samples, timeline.advance(stamps), labels)
        timeline.report(warnings)

    return Recording(
        path,
        "sensor",
        channel_names(channels, warnings),
        tuple(column.unit for column in channels),
        rate_hz,
        blocks,
        table.start_time or start_time,
        warnings,
    )


def _read_head(table: Table, rows: int) -> Chunk:
    chunks = []
    count = 0
    for chunk in (table.head or table.chunks)():
        chunks.append(chunk)
        count += len(chunk[0])
        if count >= rows or count * len(chunk) >= _HEAD_CELLS:
            break
    if count == 0:
        raise MixresError("the table has no rows of samples")
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def _without_leading_identifiers(columns: list[Column], time: Column, head: Chunk, warnings: list[str]) -> list[Column]:
    """In a table without names, a constant that comes before the time says whose samples these are."""
    before = [column for column in columns if column.index < time.index and column.kind == "number"]
    identifiers = [column for column in before if not column.name and is_constant(head[column.index])]
    warnings.extend(f"skipped {column}: an identifier" for column in identifiers)
    return [column for column in columns if column not in identifiers]


def _labels(cells: NDArray[np.object_]) -> NDArray[np.object_]:
    spelled = {cell: clean_label(cell) for cell in set(cells)}
    return np.array([spelled[cell] for cell in cells], dtype=object)


def clean_label(cell: str) -> str | None:
    """One spelling for a label: accents composed, and 3.0 as 3, which is how a column with gaps is saved."""
    label = unicodedata.normalize("NFC", cell.strip(PADDING + '"'))
    return None if label.lower() in _UNLABELLED else re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)
