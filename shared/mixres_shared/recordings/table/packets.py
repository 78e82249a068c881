"""Tables in which a row holds a packet of successive samples, in one cell or across many."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import packet_cells, parse_number
from mixres_shared.recordings.table.columns import Chunk, Column, Table, find_column, find_label, rises

_LONGEST_VECTOR = 4
"""A list of up to this many numbers may be one sample of several axes, such as x, y and z."""
_PACKET_NAME = re.compile(r"\b(samples?|packet|ecg|eeg|emg|ppg|[xyz])\b")
_OFFSET = re.compile(r"(.*?)[ _+@-]*(\d+(?:\.\d+)?) ?(ms|us|µs|s)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)[ _\[-]*(\d+)\]?(\D*)")

_Values = NDArray[np.float64]


@dataclass(frozen=True)
class _Packets:
    """The columns that hold packets, and the channels that they become."""

    sources: list[Column]
    channels: list[tuple[str, str]]
    """Each channel's name and unit."""
    read: Callable[[Chunk], tuple[NDArray[np.intp], _Values]]
    """Returns the number of samples in each row, and all of the samples as [channels, samples]."""
    note: str
    rate_hz: float | None = None


def unpacked(
    table: Table, timed: list[Column], head: Chunk, options: ReadOptions, warnings: list[str]
) -> tuple[Table, ReadOptions] | None:
    """Return the table with one row for each sample, and the options that name its columns in their new places.

    The samples of a packet share their row's time and label. `timed` are the columns of time. Returns None if the
    table has no packets.
    """
    label = find_label(table.columns, options)
    others = [column for column in table.columns if column not in (*timed, label)]
    packets = _in_cells(others, head, warnings) or _across_rows(others, head)
    if packets is None:
        return None
    others = [column for column in others if column not in packets.sources and column.kind == "number"]
    clocks = timed or [column for column in others if not column.name and rises(head[column.index])][:1]
    warnings.append(packets.note)
    if skipped := [str(column) for column in others if column not in clocks]:
        warnings.append(f"skipped {', '.join(skipped)}: one value for a whole packet")
    kept = [*clocks, *([label] if label else [])]
    columns = [replace(each, index=at, name=each.name or "time" * (each != label)) for at, each in enumerate(kept)]
    columns += [Column(len(kept) + at, name, unit, "number") for at, (name, unit) in enumerate(packets.channels)]

    def convert(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            sizes, samples = packets.read(chunk)
            if sizes.any():
                yield [*(chunk[column.index].repeat(sizes) for column in kept), *samples]

    def moved(wanted: str | None) -> str | None:
        return wanted if wanted in (None, "none") else str(kept.index(find_column(kept, str(wanted), "a flag")) + 1)

    preamble = [f"sample rate {packets.rate_hz} Hz"] if packets.rate_hz else []
    return (
        replace(table.converted(convert), columns=columns, preamble=table.preamble + preamble),
        replace(options, time_column=moved(options.time_column), label_column=moved(options.label_column)),
    )


def _in_cells(columns: list[Column], head: Chunk, warnings: list[str]) -> _Packets | None:
    """Find the columns whose cells are lists of samples, as `[3, 1, 4]` and `[[0, 0, 1], [0, 1, 0]]` are."""
    shapes: dict[Column, list[tuple[int, ...]]] = {}
    for column in (each for each in columns if each.kind == "packet"):
        lists = [_list(cell) for cell in head[column.index][:200]]
        shapes[column] = [(0, 1) if values is None else values.shape for values in lists]
    lengths = {column: float(np.median([size for size, _ in each])) for column, each in shapes.items()}
    if not (longest := max(lengths.values(), default=0)):
        return None
    sources = [column for column in shapes if lengths[column] == longest]
    widths = [max(width for _, width in shapes[column]) for column in sources]
    is_named = all(_PACKET_NAME.search(names.words(column.name)) for column in sources)
    if longest <= _LONGEST_VECTOR and max(widths) == 1 and not is_named:
        return None  # Axes, or a list of beat intervals beside a heart rate. The column is skipped with a warning.
    if rest := [str(column) for column in shapes if column not in sources]:
        warnings.append(f"skipped {', '.join(rest)}: packets at another rate")

    def read(chunk: Chunk) -> tuple[NDArray[np.intp], _Values]:
        packets = []
        for cells in zip(*(chunk[column.index] for column in sources), strict=True):
            lists = [values for values in map(_list, cells) if values is not None]
            if [each.shape for each in lists] == [(len(lists[0]) if lists else 0, width) for width in widths]:
                packets.append(np.hstack(lists))
            else:
                warn(warnings, "some packets are blank, damaged or of unequal lengths; read them as missing samples")
                packets.append(np.full((round(longest), sum(widths)), np.nan))
        return np.array([len(each) for each in packets]), np.concatenate(packets).T.copy()

    channels = [
        (f"{column.name} {axis + 1}" if width > 1 and column.name else column.name, column.unit)
        for column, width in zip(sources, widths, strict=True)
        for axis in range(width)
    ]
    return _Packets(sources, channels, read, f"took each cell of {', '.join(map(str, sources))} as a packet of samples")


def _list(cell: str) -> _Values | None:
    """Return a cell's numbers as [samples, channels], or None if it is no list of numbers."""
    if re.match(r"[\[(]\s*[\[(]", cell):
        try:
            values = np.array(json.loads(cell.replace("(", "[").replace(")", "]")), dtype=np.float64)
        except (ValueError, TypeError):
            return None
        return values if values.ndim == 2 else None
    numbers = [parse_number(each) for each in packet_cells(cell)]
    is_cut = cell.startswith("[") != cell.endswith("]")
    return None if not cell or is_cut or None in numbers else np.array(numbers, dtype=np.float64).reshape(-1, 1)


def _across_rows(columns: list[Column], head: Chunk) -> _Packets | None:
    """Find columns that are successive samples: named for their offsets in time, or numbered and continuous."""
    numbers = [column for column in columns if column.kind == "number"]
    offsets: defaultdict[str, dict[float, Column]] = defaultdict(dict)
    numbered: defaultdict[str, dict[float, Column]] = defaultdict(dict)
    for column in numbers:
        if match := _OFFSET.fullmatch(column.name):
            offsets[match[1]][float(match[2]) * (names.seconds_per(match[3]) or 1)] = column
        elif match := re.fullmatch(r"(.*\d\D*?)[ _\[-]+(\d+)\]?(\D*)", column.name) or _NUMBERED.fullmatch(column.name):
            numbered[match[1] + match[3]][int(match[2])] = column
        elif not column.name and not rises(head[column.index]):
            numbered[""][column.index] = column
    found = offsets or numbered
    size = max(map(len, found.values()), default=0)
    groups = {name: [each[at] for at in sorted(each)] for name, each in found.items() if len(each) == size}
    if size < 4 or 2 * size * len(groups) <= len(numbers):
        return None
    rows = [np.column_stack([head[column.index][:500] for column in group]) for group in groups.values()]
    rate_hz = None
    if offsets:
        steps = np.diff(sorted(offsets[next(iter(groups))]))
        if steps.max() > 1.5 * steps.min():
            return None
        rate_hz = float(f"{1 / steps.mean():.6g}")
    elif not all(re.fullmatch(r"(.* )?samples?", names.words(name)) for name in groups) and not _run_on(rows):
        return None
    sources = [column for group in groups.values() for column in group]
    span = f"{sources[0]} to {sources[size - 1]}"
    if any(map(_overlap, rows)):
        raise MixresError(f"its rows are windows that overlap, from {span}; export one row for each sample")

    def read(chunk: Chunk) -> tuple[NDArray[np.intp], _Values]:
        samples = [np.column_stack([chunk[column.index] for column in group]).ravel() for group in groups.values()]
        return np.full(len(chunk[0]), size), np.array(samples)

    channels = [(name.strip(" _"), group[0].unit) for name, group in groups.items()]
    return _Packets(sources, channels, read, f"took each row, from {span}, as a packet of {size} samples", rate_hz)


def _run_on(groups: list[_Values]) -> bool:
    """Return whether each row goes on from the end of the last, as samples do and channels do not."""
    verdicts = []
    for values in groups:
        rows = values[np.isfinite(values).all(axis=1)]
        if len(rows) < 8:
            return False
        along = np.abs(np.diff(rows)).mean()
        onward = np.abs(rows[1:, 0] - rows[:-1, -1]).mean()
        down = np.abs(np.diff(rows, axis=0)).mean()
        # Where a packet lasts a whole number of the signal's periods, rows are alike, and only its curve shows it.
        bends = np.abs(np.diff(np.hstack([rows[:-1], rows[1:, :2]]), 2)).mean(axis=0)
        is_one_curve = bends.max() < min(2 * np.median(bends), rows.std(axis=1).mean() / 2)
        verdicts.append(is_one_curve or (onward < 2 * along and max(along, onward) < 0.6 * down))
    return any(verdicts)


def _overlap(rows: _Values) -> bool:
    """Return whether each of the first rows begins with the end of the one before it."""
    size, rows = rows.shape[1], rows[:8]
    shifts = range(1, size - 2) if len(rows) > 1 and len(np.unique(rows)) > size else ()
    return any(np.array_equal(rows[1:, : size - shift], rows[:-1, shift:]) for shift in shifts)
