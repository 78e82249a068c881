"""From a table, whether it was text or Parquet, to a recording."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.cells import clean_label
from mixres_shared.recordings.table.clocks import choose_clock, time_columns
from mixres_shared.recordings.table.columns import (
    Chunk,
    Column,
    Table,
    channel_names,
    choose_channels,
    find_label,
    is_constant,
)
from mixres_shared.recordings.table.header_start import stated_start
from mixres_shared.recordings.table.preamble import stated_rates
from mixres_shared.recordings.table.rate import settle_rate, typical_step
from mixres_shared.recordings.table.sample_rows import sample_rows
from mixres_shared.recordings.table.timeline import Timeline

RATE_ROWS = 10_000
"""How many rows the rate is measured over, at least, if the file has them."""


def open_table(path: Path, table: Table, options: ReadOptions, warnings: list[str]) -> Recording:
    """Find a table's time, labels, channels and rate, and return it as a recording."""
    table, options = sample_rows(path, table, options, warnings)
    label = find_label(table.columns, options)
    others = [column for column in table.columns if column != label]
    head = table.first_rows(100)
    timed = time_columns(others, head, options)
    clock, start_time, measured_hz = None, None, None
    if timed:
        head = table.first_rows(RATE_ROWS)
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
        table.start_time or start_time or stated_start(table.preamble, timed, head, options, warnings),
        warnings,
    )


def _without_leading_identifiers(columns: list[Column], time: Column, head: Chunk, warnings: list[str]) -> list[Column]:
    """In a table without names, a constant that comes before the time says whose samples these are."""
    before = [column for column in columns if column.index < time.index and column.kind == "number"]
    identifiers = [column for column in before if not column.name and is_constant(head[column.index])]
    warnings.extend(f"skipped {column}: an identifier" for column in identifiers)
    return [column for column in columns if column not in identifiers]


def _labels(cells: NDArray[np.object_]) -> NDArray[np.object_]:
    spelled = {cell: clean_label(cell) for cell in set(cells)}
    return np.array([spelled[cell] for cell in cells], dtype=object)
