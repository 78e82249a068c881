"""Finds the column names and units among the lines above a table."""

import re
from dataclasses import dataclass

from mixres_shared.recordings.table.cells import SPACES, kind_of, split
from mixres_shared.recordings.table.names import is_unit

_COMMENT_MARK = re.compile(r"^\s*(#+|%+|//) *")
_RULE = re.compile(r"[-=_*+:|,;\s]*")
_MAX_HEADER_ROWS = 5


@dataclass(frozen=True)
class Header:
    """The names and units of a table's columns."""

    names: list[str]
    units: list[str]
    line: int
    """The index of the line that has the names."""


def header_cells(line: str, separator: str, width: int) -> list[str]:
    """A line's cells as names: without a comment mark, and without empty ones at the end."""
    line = _COMMENT_MARK.sub("", line)
    cells = split(line, separator)
    if separator == SPACES and len(cells) > width:  # Some of the spaces are inside names.
        for names in (re.findall(r"\S+(?: [\[(][^\])]*[\])])?", line), re.split(r"\s{2,}|\t", line.strip())):
            if len(names) == width:
                return names
    while cells and not cells[-1]:
        cells.pop()
    return [re.sub(r"^'(.*)'$", r"\1", cell) for cell in cells]


def are_names(cells: list[str]) -> bool:
    """Whether cells are mostly words, or words and then whole numbers, like `time,1,2,3`."""
    kinds = [kind_of(cell) for cell in cells if cell]
    if "moment" in kinds or "text" not in kinds:
        return False
    numbers = [cell for cell in cells if kind_of(cell) == "number"]
    return len(numbers) < len(kinds) / 2 or (len(set(numbers)) > 1 and all(map(str.isdigit, numbers)))


def find_header(lines: list[str], separator: str, width: int, filled: int) -> Header | None:
    """The best of the last few `lines`, for rows of `width` cells of which the first `filled` are in use."""
    rows = []
    nearest = [index for index in reversed(range(len(lines))) if not _RULE.fullmatch(lines[index])]
    for index in nearest[:_MAX_HEADER_ROWS]:
        cells = header_cells(lines[index], separator, width)
        if separator == SPACES and len(cells) > width:
            continue  # A sentence.
        if are_names(cells):
            rows.append((index, cells))
    named = [(index, cells) for index, cells in rows if len(cells) >= filled]
    if not named:  # R writes no name above its row names, which count from 1.
        named = [(index, cells) for index, cells in rows if len(cells) == filled - 1 > 1]
    if not named:
        return None

    def merit(row: tuple[int, list[str]]) -> tuple[bool, int]:
        return not _are_units(row[1]), len(set(row[1][:width]) - {""})

    line, names = max(named, key=merit)
    units = next((cells for index, cells in rows if index > line and _are_units(cells)), [])
    groups = next((cells for index, cells in rows if index == line - 1), [])
    if 1 < len(groups) <= width:
        names = _under_groups(names, groups)
    if not names[0]:  # pandas puts the index's name on a row of its own.
        names[0] = next((cells[0] for index, cells in rows if index > line and len(cells) == 1), "")
    return Header(names, [re.sub(r"^[\[(](.*)[\])]$", r"\1", unit) for unit in units], line)


def _are_units(cells: list[str]) -> bool:
    """Whether most cells are units alone, as `m/s` is and `speed (m/s)` is not."""
    filled = [cell for cell in cells if cell]
    units = [cell for cell in filled if is_unit(cell) and not re.search(r"\w[ _]?[\[(].*[\])]$", cell)]
    return len(units) > 0.6 * len(filled)


def _under_groups(names: list[str], groups: list[str]) -> list[str]:
    """Tell x, y, z, x, y, z apart by the row above, whose cells each span the empty ones that follow."""
    group, joined = "", []
    for index, name in enumerate(names):
        group = (groups[index] if index < len(groups) else "") or group
        joined.append(f"{group} {name}".strip() if name and names.count(name) > 1 else name)
    return joined
