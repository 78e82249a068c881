"""`ingest label`: adding a diary to the store, and saying what in it looks wrong."""

import difflib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.diary import Diary, Entry, read_diary
from mixres_ingest.store.annotator import SLACK_US
from mixres_ingest.store.snapshot import Snapshot, refresh_index, take_snapshot
from mixres_ingest.store.store import Store
from mixres_shared.annotation import LABEL, Value
from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order

_ALIKE = 0.85
_MOST_LABELS_COMPARED = 500
_LONGEST_CODE_LETTERS = 2
"""Case can be all that tells two short codes apart, as it does for the heartbeats `F` and `f`."""
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")


@dataclass
class Labelled:
    """What a diary covered, and what in it looks wrong."""

    rows: int
    columns: dict[str, str]
    """The heading that was taken for each role."""
    windows: int = 0
    """Those in the store that a row covers. The diary also applies to any that come later."""
    untimed_windows: int = 0
    """Those of its subjects or devices that have no time, and that no diary can reach."""
    unmatched: list[str] = field(default_factory=list)
    overlaps: list[str] = field(default_factory=list)
    spellings: list[list[str]] = field(default_factory=list)
    respelled: dict[str, str] = field(default_factory=dict)
    """Each of the diary's labels that was taken as another way of writing a label, with the spelling that is stored."""


def apply_diary(
    store: Store,
    path: str | os.PathLike[str],
    *,
    timezone: str | None,
    dates: str | None,
    stream: str | None,
    target: str | None,
    dry_run: bool,
) -> Labelled:
    """Read a diary, compare it with the store's windows, and add its rows. The options are those of `Fleet.label`."""
    snapshot = take_snapshot(store)
    first_times = cache(lambda: _first_times(snapshot, stream))
    diary = read_diary(Path(path), timezone, dates, target, lambda subject: first_times().get(subject))
    if stream and diary.assigns_devices:
        raise MixresError("A device changes hands with all its streams, so leave out --stream.")
    names = sorted({each.stream.name for each in Catalogue(snapshot).streams.values()})
    if stream and stream not in names:
        raise MixresError(
            f"--stream takes a stream's name, without any @, and covers all its forms: {', '.join(names)}."
        )
    for entry in diary.entries:
        if snapshot.erasures.has("subject", entry.subject or "") or snapshot.erasures.has("device", entry.device or ""):
            raise MixresError(f"{path}: {entry.where} is of someone who has been erased. Remove it.")
    column = "device" if "device" in diary.columns else "subject"
    result = Labelled(len(diary.entries), diary.columns)
    matched = _match(snapshot, diary, column, stream, result)
    query = (
        "SELECT DISTINCT {0} FROM totals WHERE copies > 0 AND {0} IS NOT NULL AND stream = coalesce($stream, stream)"
    )
    known = {name: set(snapshot.sql.column(query.format(name), stream=stream)) for name in (column, "subject", LABEL)}
    result.unmatched = [
        f"{entry.where}: {_why_unmatched(column, _key(entry), known[column])}"
        for entry in diary.entries
        if entry not in matched
    ]
    result.unmatched += [f"{each}, and is passed over" for each in diary.passed_over]
    entries, known_names = diary.entries, known.get(diary.target, set())
    if not diary.assigns_devices:
        result.respelled = _respellings([each.value for each in entries if isinstance(each.value, str)], known_names)
        respelled: dict[Value, str] = dict(result.respelled.items())
        entries = [replace(entry, value=respelled.get(entry.value, entry.value)) for entry in entries]
    if diary.target == LABEL or diary.assigns_devices:  # annotations of other targets may overlap
        result.overlaps = [text for own in _by_key(entries).values() for text in _overlaps(own)]
    result.spellings = _spellings({each.value for each in entries if isinstance(each.value, str)}, known_names)
    if not dry_run and entries:
        _add(store, snapshot, [_row(each, diary, stream) for each in entries])
    return result


def _first_times(snapshot: Snapshot, stream: str | None) -> dict[str, datetime]:
    """Return when each subject's first window starts."""
    snapshot.open_index()
    query = """
        SELECT subject, min(epoch_us(time)) FROM indexed
        WHERE rank = 1 AND time IS NOT NULL AND stream = coalesce($stream, stream) GROUP BY subject
    """
    firsts = snapshot.sql.tuples(query, stream=stream)
    return {subject: datetime.fromtimestamp(time_us / 1e6, UTC) for subject, time_us in firsts}


def _row(entry: Entry, diary: Diary, stream: str | None) -> dict[str, object]:
    """Return a diary's entry as a row of the annotations table."""
    row = {"subject": entry.subject, "device": entry.device, "stream": stream, "time": entry.start, "until": entry.end}
    column = "label" if isinstance(entry.value, str) else "tags" if isinstance(entry.value, tuple) else "value"
    value = {} if diary.assigns_devices else {column: entry.value}
    return row | value | {"target": diary.target, "source": "diary", "edition": 0, "received": datetime.now(UTC)}


def _add(store: Store, snapshot: Snapshot, rows: list[dict[str, object]]) -> None:
    def unless_erased(rows: pa.Table) -> pa.Table:
        snapshot.erasures.refresh()
        if any(snapshot.erasures.among(kind, rows[kind]).any() for kind in ("subject", "device")):
            raise MixresError("Someone in the diary has just been erased. Remove their rows.")
        return rows

    store.annotations.append(pa.Table.from_pylist(rows, store.annotations.schema), unless_erased)
    refresh_index(store)


def _key(entry: Entry) -> str:
    """Return a row's device, or its subject if it names no device."""
    return entry.device or entry.subject or ""


def _by_key(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Group a diary's rows by their device, or by their subject if they name no device."""
    groups: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[_key(entry)].append(entry)
    return groups


def _match(snapshot: Snapshot, diary: Diary, column: str, stream: str | None, result: Labelled) -> set[Entry]:
    """Count in `result` the windows that the diary covers or cannot reach, and return the rows that cover any.

    A label covers the windows that lie within it, a device's wearer those that start within, and any other annotation
    those that it overlaps.
    """
    by_key = _by_key(diary.entries)
    spans = {
        key: np.array([(at, each.start.timestamp() * 1e6, each.end.timestamp() * 1e6) for at, each in enumerate(own)]).T
        for key, own in by_key.items()
    }
    is_theirs = f"list_contains($keys::TEXT[], {column}) AND stream = coalesce($stream, stream)"
    values, matched = {"keys": list(spans), "stream": stream}, set[Entry]()
    periods = {key: 1e6 / each.rate_hz if each.rate_hz else 0 for key, each in snapshot.store.definitions().items()}
    for path in snapshot.open_index(
        snapshot.sql.column(f"SELECT file FROM totals WHERE {is_theirs}", **values)
    ).values():
        snapshot.view("indexed", [path])
        groups = snapshot.sql.read(
            f"""
            SELECT {column} AS key, definition, length, count(*) - count(time) AS untimed,
                list(epoch_us(time)) FILTER (time IS NOT NULL) AS times
            FROM indexed WHERE rank = 1 AND {is_theirs} GROUP BY ALL
            """,
            **values,
        )
        for group, times in zip(groups.drop_columns("times").to_pylist(), groups["times"], strict=True):
            result.untimed_windows += group["untimed"]
            if times.is_valid:
                (rows, since, until), starts = spans[group["key"]], np.sort(times.values.to_numpy())
                lasts = group["length"] * periods[group["definition"]]
                if diary.target == LABEL or diary.assigns_devices:
                    since, until = (
                        since - SLACK_US,
                        until - (SLACK_US if diary.assigns_devices else lasts - SLACK_US),
                    )
                else:
                    since, until = since - lasts + 1, np.maximum(until, since + 1)
                firsts, ends = np.searchsorted(starts, np.array([since, until]))
                firsts, ends, rows = firsts[ends > firsts], ends[ends > firsts], rows[ends > firsts]
                depth = np.bincount(firsts, minlength=len(starts) + 1) - np.bincount(ends, minlength=len(starts) + 1)
                result.windows += int((depth.cumsum() > 0).sum())
                matched.update(by_key[group["key"]][int(at)] for at in rows)
    return matched


def _why_unmatched(column: str, key: str, known: set[str]) -> str:
    if key in known:
        return f"no whole window of the {column} '{key}' lies in that time; is the time zone right?"
    near = [each for each in known if _bare(each).lstrip("0") == _bare(key).lstrip("0")]
    return f"the store has no {column} '{key}'" + (f"; did you mean '{min(near)}'?" if near else "")


def _overlaps(entries: Sequence[Entry]) -> Iterator[str]:
    """Describe each row that begins within an earlier one that says something else."""
    latest: dict[tuple[str | None, Value], Entry] = {}
    for entry in sorted(entries, key=lambda each: each.start):
        latest = {says: each for says, each in latest.items() if each.end > entry.start}
        says = (entry.subject, entry.value)
        if other := next((each for each_says, each in latest.items() if each_says != says), None):
            seconds = (min(other.end, entry.end) - entry.start).total_seconds()
            yield f"rows {other.row} and {entry.row} disagree for {seconds:,.0f} s, where neither applies"
        latest[says] = max(entry, latest.get(says, entry), key=lambda each: each.end)


def _respellings(labels: Sequence[str], known: set[str]) -> dict[str, str]:
    """Give one spelling to labels that differ only in case or in what joins their words, so that they are one class.

    The store's spelling wins, and otherwise the diary's commonest. A label that the store has is never changed.
    """

    def plain(label: str) -> str:
        is_code = sum(map(str.isalpha, label)) <= _LONGEST_CODE_LETTERS
        return label if is_code else _BETWEEN_WORDS.sub(" ", label.casefold())

    own = [label for label, _ in Counter(labels).most_common()]
    chosen: dict[str, str] = {}
    for label in (*(each for each in own if each in known), *sorted(known), *own):
        chosen.setdefault(plain(label), label)
    return {label: chosen[plain(label)] for label in own if label not in known and chosen[plain(label)] != label}


def _spellings(own: set[str], known: set[str]) -> list[list[str]]:
    """Return groups of names that differ in case, punctuation or a slip of the keys, but not in their digits."""
    groups: list[list[str]] = []
    for name in sorted(own | known, key=lambda each: (each not in own, natural_order(each)))[:_MOST_LABELS_COMPARED]:
        for group in groups:
            same_digits = re.findall(r"\d+", name) == re.findall(r"\d+", group[0])
            if same_digits and difflib.SequenceMatcher(None, _bare(name), _bare(group[0])).ratio() >= _ALIKE:
                group.append(name)
                break
        else:
            groups += [[name]] if name in own else []
    return [group for group in groups if len(group) > 1]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
