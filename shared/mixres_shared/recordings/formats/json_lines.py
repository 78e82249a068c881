"""JSON that has an object for each sample, one on each line or all in a list. It is read as a table.

{"t": 0.00, "acc": {"x": 0.1, "y": 0.9}}                          has the columns t, acc_x and acc_y.
{"id": "A", "data": [{"t": 0.00, "x": 0.1}, {"t": 0.02, "x": 0.2}]}  has the columns id, t and x, and two rows.
"""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mixres_shared.errors import MixresError
from mixres_shared.recordings.decoding import open_decoded, read_lines
from mixres_shared.recordings.formats.text import open_text
from mixres_shared.recordings.formats.unpacking import Scratch
from mixres_shared.recordings.problems import check_width, warn
from mixres_shared.recordings.recording import ReadOptions, Recording

MAX_DOCUMENT_CHARS = 1 << 25
"""The limit on JSON that is not in lines, since it is held in memory whole."""
_LONGEST_VECTOR = 4
"""A list of up to this many values is a column for each. A longer one stays in one cell, as a packet of samples."""

Row = dict[str, str]


def open_json_lines(path: Path, options: ReadOptions) -> Recording:
    """Open a file that has one JSON value on each line."""
    scratch, warnings = Scratch(), list[str]()
    rows = (row for value in _lines(path, warnings) for row in _rows(value))
    return scratch.stand_in(open_text(_save(rows, scratch.folder), options), path, warnings)


def open_json(path: Path, options: ReadOptions) -> Recording:
    """Open a file that is one JSON value, which holds a list of objects."""
    with open_decoded(path) as file:
        if len(text := file.read(MAX_DOCUMENT_CHARS + 1)) > MAX_DOCUMENT_CHARS:
            raise MixresError(
                f"it is longer than the limit of {MAX_DOCUMENT_CHARS:,} characters; save it as JSON Lines"
            )
    try:
        document = json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise MixresError(f"the JSON is damaged or cut short ({error})") from error
    scratch = Scratch()
    return scratch.stand_in(open_text(_save(_rows(document), scratch.folder), options), path, [])


def _lines(path: Path, warnings: list[str]) -> Iterator[Any]:
    """Yield each line's value. A line that is not JSON gives an empty object, unless it is the last."""
    unreadable = 0
    for line in filter(str.strip, chain.from_iterable(read_lines(path, warnings))):
        if line.lstrip().startswith(("#", "//")):
            continue
        try:
            value = json.loads(line.strip().removesuffix(","))
        except ValueError:
            warn(warnings, "some lines are not JSON, or are cut short; their samples are missing")
            unreadable += 1
        else:
            yield from [{}] * unreadable
            yield value
            unreadable = 0


def _rows(value: Any) -> Iterator[Row]:
    """Yield the row of a value or, if it holds a list of objects or is a list of lists, a row for each."""
    if isinstance(value, list) and not _is_packet(value):
        for cells in value if all(isinstance(each, list) for each in value) else [value]:
            yield {str(index): _text(each) for index, each in enumerate(cells)}
        return
    fields = dict(_fields(value, ""))
    packets = [key for key, each in fields.items() if _is_packet(each)]
    if len(packets) > 1:
        raise MixresError(f"the JSON has several lists of samples, {', '.join(packets[:5])}; save a file for each")
    shared = {key: _text(each) for key, each in fields.items() if key not in packets}
    for sample in fields[packets[0]] if packets else [{}]:
        yield shared | {key: _text(each) for key, each in _fields(sample, "")}


def _is_packet(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    is_vector = isinstance(value, list) and len(value) <= _LONGEST_VECTOR and not _is_packet(value)
    if isinstance(value, dict) or is_vector:
        for key, each in enumerate(value) if is_vector else value.items():
            yield from _fields(each, f"{name}_{key}" if name else str(key))
    else:
        yield name, value


def _text(value: Any) -> str:
    return "" if value is None else str(int(value)) if isinstance(value, bool) else " ".join(str(value).split())


def _save(rows: Iterator[Row], folder: Path) -> Path:
    """Write the rows as CSV. A first row that is unlike the next ones describes the file, and goes above the table."""
    head = list(islice(rows, 3))
    if len(head) < 2:
        raise MixresError("this JSON is not Edge Impulse's, and has no list of objects, one for each sample")
    is_preamble = head[1].keys() == head[-1].keys() and 2 * len(head[0].keys() & head[1].keys()) < len(head[1])
    preamble, names = head.pop(0) if is_preamble and len(head) == 3 else {}, dict[str, None]()
    # The names are known only after the last row, and a row that came before some of them must be padded.
    with (folder / "rows.csv").open("w+", encoding="utf-8", errors="replace", newline="") as body:
        writer = csv.writer(body)
        for row in chain(head, rows):
            names |= dict.fromkeys(row)
            check_width(len(names))
            writer.writerow([row.get(name, "") for name in names])
        body.seek(0)
        with (path := folder / "table.csv").open("w", encoding="utf-8", errors="replace", newline="") as table:
            table.writelines(f"# {key}: {value}\n" for key, value in preamble.items())
            padded = (cells + [""] * (len(names) - len(cells)) for cells in csv.reader(body))
            csv.writer(table).writerows(padded if all(map(str.isdigit, names)) else chain([list(names)], padded))
    (folder / "rows.csv").unlink()
    return path
