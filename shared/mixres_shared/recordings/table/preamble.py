"""What the lines above a table say about it."""

import re

from mixres_shared.recordings.table.cells import parse_number
from mixres_shared.recordings.table.names import seconds_per

_NUMBER = r"(?P<value>\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_UNIT_THEN_NUMBER = r"[ _]?(?:in )?[\[(]?(?P<before>{0})?[\])]?(?: of| is)?[\s\"':=,;|\[]*" + _NUMBER
_RATE = re.compile(
    r"(?:(?:sampl(?:e|ing)|data|output|update|measurement|frame|recording|acquisition|log(?:ging)?|scan)"
    r"[ _-]?(?:rate|freq(?:uency)?)|abtast(?:rate|frequenz)"
    r"|messrate|date format \S+ at|\b(?:fs|sr|srate|odr)|^\W*(?:rate|freq(?:uency)?))"
    + _UNIT_THEN_NUMBER.format("k?hz")
    + r"[\s\",;]*(?P<after>k?hz|k(?=s))?",
    re.IGNORECASE,
)
_INTERVAL = re.compile(
    r"(?:(?:sampl(?:e|ing)|log(?:ging)?)[ _-]?(?:interval|period)|^\W*(?:interval|dt|time[ _]?step))"
    + _UNIT_THEN_NUMBER.format(r"[a-zµ]+")
    + r"[\s\",;]*(?P<after>[a-zµ]+)?",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"epoch period \(hh:mm:ss\)\W*(\d+):(\d\d):(\d\d)", re.IGNORECASE)
_ACTILIFE_MODE = re.compile(r"Battery Voltage.*Mode = (\d+)")
_ACTILIFE_COLUMNS = {
    4: ["Axis2"],
    8: ["Axis3"],
    1: ["Steps"],
    2: ["HR"],
    16: ["Lux"],
    32: [f"Inclinometer {posture}" for posture in ("Off", "Standing", "Sitting", "Lying")],
}
"""The columns that follow Axis1 in ActiLife's table of counts, for each bit of its mode."""
_ANY_HERTZ = re.compile(r"(?<![\d.])" + _NUMBER + r" ?(?P<after>k?hz|hertz|sps|samples/s)(?P<before>)", re.IGNORECASE)
_OTHER_FREQUENCY = re.compile(r"filter|pass|cut.?off|notch|band|mains|[lh]pf|tone|stimul|range", re.IGNORECASE)
_UNIT_KEY = re.compile(r"(units?|unité|unità|unidade?|einheit|eenheid|enhe[td]):?", re.IGNORECASE)
_LEAD_KEY = re.compile(r"(lead|channel|ableitung|d[eé]riva\w+|afleiding):?", re.IGNORECASE)
_COLUMN_LIST = re.compile(r"\b(?:columns?|fields|channels)\"?\s*[:=]\s*\[?([^\]]*)", re.IGNORECASE)


def stated_rates(lines: list[str]) -> list[float]:
    """Each different rate that the lines give as a sample rate, or as an interval with its unit."""
    if epoch := _epoch_seconds(lines):
        return [1 / epoch]
    rates = [_hertz(match) for line in lines for match in _RATE.finditer(line)]
    for match in (match for line in lines for match in _INTERVAL.finditer(line)):
        unit = seconds_per(match["after"] or "") or seconds_per(match["before"] or "")
        if unit and _value(match):
            rates.append(1 / (_value(match) * unit))
    return sorted({float(f"{rate:.9g}") for rate in rates if 0 < rate < 1e12})


def mentioned_rate(lines: list[str]) -> float | None:
    """The one frequency that the lines mention without saying what of, as in `recorded at 40 Hz`."""
    clauses = (clause for line in lines for clause in re.split(r"(?<=Hz)(?:\s*[,;]|\s{2,})", line))
    rates = {
        _hertz(match)
        for clause in clauses
        for match in _ANY_HERTZ.finditer(clause)
        if not _OTHER_FREQUENCY.search(clause[max(0, match.start() - 30) : match.end() + 12])
    }
    return rates.pop() if len(rates) == 1 and 0 < min(rates) < 1e12 else None


def listed_names(lines: list[str], width: int) -> list[str] | None:
    """Names from a line like `"column": ["a", "b"]` or `Columns: a, b`, if there is one for each column."""
    for match in (match for line in lines for match in _COLUMN_LIST.finditer(line)):
        names = [name.strip(" \"'") for name in re.split(r"[,;\t]", match[1])]
        if len(names) == width and all(parse_number(name) is None for name in names):
            return names
    if _epoch_seconds(lines) and (mode := next(filter(None, map(_ACTILIFE_MODE.search, lines)), None)):
        names = ["Axis1", *(name for bit, own in _ACTILIFE_COLUMNS.items() if int(mode[1]) & bit for name in own)]
        return names if len(names) == width else None
    return None


def lead_and_unit(lines: list[str]) -> tuple[str, str] | None:
    """Return the name and unit of a lone channel, if the lines end as Apple's ECG does: `Lead,I` and `Unit,µV`."""
    pairs = [[cell.strip(' "') for cell in re.split(r"[,;\t]", line.rstrip(",;\t "))] for line in lines]
    *_, lead, unit = [[""], [""], *(pair for pair in pairs if any(pair))]
    if len(unit) != 2 or not _UNIT_KEY.fullmatch(unit[0]):
        return None
    return lead[1] if len(lead) == 2 and _LEAD_KEY.fullmatch(lead[0]) else "", unit[1]


def _epoch_seconds(lines: list[str]) -> int:
    """Return the period over which ActiLife summed each row's counts, or 0 for raw samples and other files."""
    match = next(filter(None, map(_EPOCH.search, lines)), None)
    return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3]) if match else 0


def _value(match: re.Match[str]) -> float:
    text = match["value"]
    if re.fullmatch(r"[1-9]\d?,\d00", text):  # 1,000 and 44,100; a decimal comma is rarely padded so.
        text = text.replace(",", "")
    return float(text.replace(",", "."))


def _hertz(match: re.Match[str]) -> float:
    unit = (match["after"] or match["before"] or "").lower()
    return _value(match) * (1000 if unit.startswith("k") else 1)
