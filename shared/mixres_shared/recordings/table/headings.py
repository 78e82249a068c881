"""Finding the header of a small table that a person made, and which column plays which role."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from mixres_shared.errors import MixresError
from mixres_shared.recordings.table import names

_HEADER_ROWS = 30
_FILLER = re.compile(r"time|datetime|timestamp|name|local|utc|at|in")
_IDENTIFIER = re.compile(r"id|code|no|nr|number")
_TIME_UNIT = re.compile(r"(?i)([ymdhsjtfz]|[-:./,() ]|am/pm|utc|gmt|local|date|time|text|units?|iso ?8601|24 ?h)+")
_FOUND_LOOSELY = ("subject", "start", "end", "label")


def find_header(
    rows: list[list[str]], roles: Mapping[str, str], is_enough: Callable[[set[str]], bool]
) -> tuple[int, dict[str, int]]:
    """The header's index and each role's column, or −1 and none. A role's pattern lists its likeliest word first."""
    for at, row in enumerate(rows[:_HEADER_ROWS]):
        claims = defaultdict(list)
        for index, cell in enumerate(row):
            if fits := [(rank, role) for role, pattern in roles.items() if (rank := _rank(cell, role, pattern))]:
                rank, role = min(fits, key=lambda fit: fit[0][0])
                claims[role].append((rank, index))
        if is_enough(set(claims)):
            for role, ranked in claims.items():
                if len(best := [row[index] for rank, index in ranked if rank == min(ranked)[0]]) > 1:
                    raise MixresError(
                        f"the columns {' and '.join(map(repr, best))} could both be the {role}; rename one"
                    )
            return at, {role: min(ranked)[1] for role, ranked in claims.items()}
    return -1, {}


def are_units(cells: list[str]) -> bool:
    """Return whether the cells of a row's time columns give units or formats, such as `[s]` or `hh:mm`, not times."""
    filled = [bare for cell in cells if (bare := cell.strip("[]()"))]
    return bool(filled) and all(_TIME_UNIT.fullmatch(cell) or _names_a_unit(cell) for cell in filled)


def _names_a_unit(cell: str) -> bool:
    return not any(map(str.isdigit, cell)) and names.stated_time_unit(cell, "") is not None


def _rank(cell: str, role: str, pattern: str) -> tuple[int, int] | None:
    """Lower is surer: the word itself, then beside fillers or a unit, then as an identifier, then among other words."""
    words = names.words(cell).split()
    plain = [word for word in words if not _FILLER.fullmatch(word) and (word == "day" or not names.seconds_per(word))]
    readings = [words, plain, [word for word in plain if not _IDENTIFIER.fullmatch(word)]]
    for level, reading in enumerate([*map(" ".join, readings), *(words if role in _FOUND_LOOSELY else ())]):
        for order, choice in enumerate(pattern.split("|")):
            if re.fullmatch(choice, reading):
                return min(level, len(readings)), order
    return None
