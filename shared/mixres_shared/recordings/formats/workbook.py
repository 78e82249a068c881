"""An XLSX workbook with one sheet of samples, which is read as if it had been saved as CSV."""

import csv
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from warnings import catch_warnings
from zipfile import ZipFile

import openpyxl

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.text import open_text
from mixres_shared.recordings.formats.unpacking import Scratch, check_packing
from mixres_shared.recordings.problems import check_width, quote
from mixres_shared.recordings.recording import ReadOptions, Recording
from mixres_shared.recordings.table.cells import parse_number

MAX_ROWS = 1 << 20
"""As many as a sheet can have in Excel."""
MAX_HELD_BYTES = 64 << 20
"""The limit on what is held in memory whole: the workbook's text and styles, but not its sheets."""
_NOTES_SHARE = 0.1
"""A sheet is one of notes if it has less than this share of the rows of numbers that the longest has."""


def open_workbook(path: Path, options: ReadOptions) -> Recording:
    """Open the sheet that holds the samples. A workbook with several such sheets is refused."""
    with ZipFile(path) as archive:
        check_packing(members := archive.infolist())
    if sum(each.file_size for each in members if not each.filename.startswith("xl/worksheets/")) > MAX_HELD_BYTES:
        raise MixresError(f"its text and styles unpack to more than the limit of {MAX_HELD_BYTES >> 20} MiB")
    scratch = Scratch()
    with path.open("rb") as file, catch_warnings(action="ignore"):
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
        lengths = [_save(sheet, scratch.folder / f"{index}.csv") for index, sheet in enumerate(sheets)]
    if not any(lengths):
        raise MixresError("no sheet of the workbook has rows of numbers")
    titles, chosen = [quote(sheet.title) for sheet in sheets], lengths.index(max(lengths))
    if len(long := [title for title, n in zip(titles, lengths, strict=True) if n >= _NOTES_SHARE * max(lengths)]) > 1:
        raise MixresError(f"the sheets {', '.join(long)} all hold samples; save each as a file of its own")
    others = ", ".join(titles[:chosen] + titles[chosen + 1 :])
    warnings = [f"read the sheet {titles[chosen]}, and not {others}"] if others else []
    return scratch.stand_in(open_text(scratch.folder / f"{chosen}.csv", options), path, warnings)


def _save(sheet: Any, path: Path) -> int:
    """Write a sheet as CSV, and return how many of its rows hold a number."""
    sheet.reset_dimensions()  # Some programs state them wrongly.
    count = width = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, row in enumerate(sheet.iter_rows(values_only=True)):
            if index >= MAX_ROWS:
                raise MixresError(f"the sheet {quote(sheet.title)} has more than the limit of {MAX_ROWS:,} rows")
            cells = list(map(_text, row))
            while cells and not cells[-1]:
                cells.pop()
            check_width(width := max(width, len(cells)))
            # A sheet leaves out the empty cells at the end of a row, which would look like a damaged row in CSV.
            writer.writerow(cells + [""] * (width - len(cells)) if cells else [])
            count += any(parse_number(cell) is not None for cell in cells if cell)
    return count


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(int(value))
        case datetime():
            return value.isoformat(" ", "milliseconds")
        case time():
            return value.isoformat("milliseconds")
        case date():
            return value.isoformat()
        case timedelta():
            minutes, seconds = divmod(value.total_seconds(), 60)
            return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
        case _:
            return " ".join(str(value).split())
