"""What a column's name says about it: its unit, and whether it is time, an index or a label."""

import re

_TIME_UNITS = {
    1e-9: "ns nsec nsecs nanos nanosec nanosecond nanoseconds",
    1e-6: "us µs μs usec usecs micros microsec microsecond microseconds",
    1e-3: "ms msec msecs millis millisec millisecond milliseconds",
    1.0: "s sec secs second seconds sek sekunden",
    60.0: "min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
}
_SECONDS_PER = {word: seconds for seconds, words in _TIME_UNITS.items() for word in words.split()}
_TIME = re.compile(
    r"time|time ?stamps?|date ?time|date|zeit|zeitstempel|uhrzeit|datum|temps|heure|tiempo|hora|fecha|tempo"
    r"|tijd|tid|aika|czas|čas|время|时间|時間|時刻|시간"
)
_PERHAPS_TIME = re.compile(r"t|ts|\w*time(?:stamp)?s?|time\w+|stamp|epoch?|elapsed|unix|utc|clock|ticks?")
_TIME_PART = re.compile(r"year|month|day|hour|minute|(nano|micro|milli)(s|sec|seconds?)|.*\b([mun]secs?|nanosec)")
_INDEX = re.compile(
    r"|unnamed 0|index level 0|i|.* seq|((sample|row|packet|frame|record|line|lijn|zeile|ligne|scan|seq|sequence|n) ?)?"
    r"(index|idx|id|no|nr|num|number|count|counter|seq)?"
)
_FAST_SIGNAL = re.compile(r"[agm]?[xyz]\d?|(acc|gyr|mag|ecg|eeg|emg|ppg|quat|grav|rot)\w*")
_IDENTIFIER = re.compile(r"id|(subject|user|participant|device|session|trial)( ?id)?")
_LABEL = re.compile(r"(label|activity|class)(s| ?(id|name|label))?")
_BRACKETED = re.compile(r"\[([^\[\]]*)\]$|\((.*)\)$")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[/°%²^].*|-|[mµμunk]?(g|v|a|t|s|m|n|pa|hz|ohms?|gauss)|hpa|[cfk]|deg.*|rad|dps|rpm|bpm|lux|lx"
    r"|db|counts?|lsb|bar|volts?|(no.)?units?|a\.?u\.?|[ymdhs]{2,4}[-:. ].*",
    re.IGNORECASE,
)


def words(name: str) -> str:
    """A name in lower case with single spaces, whether it was snake_case, camelCase or punctuated."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()))


def unit_in(name: str) -> str:
    """The unit that ends a name, as in `X [mg]` or `Time (s)`."""
    match = _BRACKETED.search(name)
    return (match[1] or match[2] or "").strip() if match else ""


def is_unit(cell: str) -> bool:
    """Return whether a cell looks like a unit, such as `m/s` or `[mg]`."""
    return bool(_UNIT.fullmatch(cell)) or seconds_per(cell) is not None


def seconds_per(unit: str) -> float | None:
    """Return the seconds in a unit of time such as `ms`, or None if the word is no such unit."""
    return _SECONDS_PER.get(unit.lower())


def stated_time_unit(name: str, unit: str) -> float | None:
    """Seconds per unit of a time column, if its name or its unit says."""
    if ":" in name + unit:  # A format, like hh:mm:ss, or a zone.
        return None
    in_name = words(name).replace("of day", "").split()
    found = (seconds_per(word) for word in [*words(unit).split(), *reversed(in_name)])
    return next(filter(None, found), None)


def is_time(name: str) -> bool:
    """Whether a name can mean nothing but time, or a part of it."""
    bare = words(_BRACKETED.sub("", name))
    without_unit = " ".join(word for word in bare.split() if not seconds_per(word))
    return bool(_TIME.fullmatch(without_unit) or _TIME_PART.fullmatch(bare))


def time_part(name: str) -> float | None:
    """Seconds per unit of a column that is named for a part of a clock, like `minute` or `stamp.nanosec`."""
    unit = seconds_per(words(name).rpartition(" ")[2])
    return unit if unit and unit <= 3600 else None


def may_be_time(name: str, unit: str) -> bool:
    """Whether a name means time if the values rise. `T` may be a temperature, `lap time` a measure."""
    bare = words(_BRACKETED.sub("", name))
    if unit and not stated_time_unit("", unit) and len(bare) == 1:
        return False
    in_name = bare == "x value" or any(_TIME.fullmatch(word) or _PERHAPS_TIME.fullmatch(word) for word in bare.split())
    is_unit_alone = bool(seconds_per(bare)) and bare not in ("d", "h", "hr", "min")  # Those name other things.
    return in_name or is_time(name) or is_unit_alone or bool(seconds_per(unit))


def is_fast_signal(name: str) -> bool:
    """Return whether a column of this name holds motion or another signal that is sampled many times a second."""
    return any(_FAST_SIGNAL.fullmatch(word) for word in words(name).split())


def may_be_index(name: str) -> bool:
    """Return whether a column of this name could hold row numbers."""
    return bool(_INDEX.fullmatch(words(name)))


def is_identifier(name: str) -> bool:
    """Return whether a column of this name identifies a subject, a device or a session."""
    return bool(_IDENTIFIER.fullmatch(words(name)))


def names_the_sensor(name: str) -> bool:
    """Return whether a column of this name says which sensor each row came from."""
    return bool(re.fullmatch(r"sensor( ?(type|name))?", words(name)))


def label_rank(name: str) -> int | None:
    """None unless the name is a label column's. Lower is likelier."""
    match = _LABEL.fullmatch(words(name))
    return ("label", "activity", "class").index(match[1]) + 3 * bool(match[2]) if match else None
