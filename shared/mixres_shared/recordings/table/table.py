"""From a table, whether it was text or Parquet, to a recording."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.cells import clean_label
from mixres_shared.recordings.table.clocks import choose_clock, known_rates, time_columns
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
from mixres_shared.recordings.table.order import in_order
from mixres_shared.recordings.table.rate import settle_rate
from mixres_shared.recordings.table.sample_rows import sample_rows
from mixres_shared.recordings.table.timeline import Timeline
from mixres_shared.recordings.table.zones import WallClock, find_zone

RATE_ROWS = 10_000
"""How many rows the rate is measured over, at least, if the file has them."""


def open_table(
    path: Path, table: Table, options: ReadOptions, warnings: list[str], *, is_live: bool = False
) -> Recording:
    """Find a table's time, labels, channels and rate, and return it as a recording. Live rows are not sorted."""
    table, options = sample_rows(path, table, options, warnings)
    label = find_label(table.columns, options)
    others = [column for column in table.columns if column != label]
    head = table.first_rows(100)
    known_hz = known_rates(table.preamble, options)
    timed, clock, start_time = time_columns(others, head, known_hz, options), None, None
    if timed or any(column.name.lower() == "t" for column in others):
        head = table.first_rows(RATE_ROWS)
        timed = time_columns(others, head, known_hz, options)
        clock, start_time = choose_clock(timed, others, head, known_hz, options, warnings)
    rate_hz, stretch = settle_rate(table.preamble, clock.read(head) if clock else None, options, warnings)

    others = [column for column in others if column not in timed]
    if clock and not clock.column.name:
        others = _without_leading_identifiers(others, clock.column, head, warnings)
    channels = choose_channels(others, head, warnings)
    start_time = table.start_time or start_time or stated_start(table.preamble, timed, head, options, warnings)

    def rows() -> Iterator[Block]:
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
                yield Block(samples, stamps, labels)

    def blocks() -> Iterator[Block]:
        if clock is None:
            return rows()
        wall = None
        if clock.is_local and options.timezone and start_time:
            wall = WallClock(find_zone(options.timezone), start_time)
        timed = Timeline(rate_hz * stretch, warnings, clock.wraps_after, wall).timed(rows())
        if not is_live:
            timed = in_order(timed, rate_hz * stretch, warnings)
        return timed if stretch == 1 else (_stretched(block, stretch) for block in timed)

    return Recording(
        path,
        "sensor",
        channel_names(channels, warnings),
        tuple(column.unit for column in channels),
        rate_hz,
        blocks,
        start_time,
        warnings,
    )


def _without_leading_identifiers(columns: list[Column], time: Column, head: Chunk, warnings: list[str]) -> list[Column]:
    """In a table without names, a constant that comes before the time says whose samples these are."""
    before = [column for column in columns if column.index < time.index and column.kind == "number"]
    identifiers = [column for column in before if not column.name and is_constant(head[column.index])]
    warnings.extend(f"skipped {column}: an identifier" for column in identifiers)
    return [column for column in columns if column not in identifiers]


def _stretched(block: Block, factor: float) -> Block:
    assert block.times is not None
    return replace(block, times=block.times * factor)


def _labels(cells: NDArray[np.object_]) -> NDArray[np.object_]:
    spelled = {cell: clean_label(cell) for cell in set(cells)}
    return np.array([spelled[cell] for cell in cells], dtype=object)
