"""`ingest label`: adding a diary to the store, and saying what in it looks wrong."""

import difflib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.diary import Entry, read_diary
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import timed_groups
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
    """Those in the store that lie within a row's time. The diary also applies to any that come later."""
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
    dry_run: bool,
) -> Labelled:
    """Read a diary, compare it with the store's windows, and add its rows. The options are those of `Fleet.label`."""
    diary, catalogue, erasures = read_diary(Path(path), timezone, dates), Catalogue(store), Erasures(store)
    if stream and diary.assigns_devices:
        raise MixresError("A device changes hands with all its streams, so leave out --stream.")
    names = sorted({each.stream.name for each in catalogue.streams.values()})
    if stream and stream not in names:
        raise MixresError(
            f"--stream takes a stream's name, without any @, and covers all its forms: {', '.join(names)}."
        )
    for entry in diary.entries:
        if erasures.has("subject", entry.subject) or erasures.has("device", entry.device or ""):
            raise MixresError(f"{path}: row {entry.row} is of someone who has been erased. Remove it.")
    column = "device" if diary.assigns_devices else "subject"
    by_key = _by_key(diary.entries)
    result = Labelled(len(diary.entries), diary.columns)
    matched: set[int] = set()
    known_keys, known_names = set[str](), set[str]()
    for stored in catalogue.streams.values():
        if stream in (None, stored.stream.name):
            rows = catalogue.rows(stored).group_by(["recording", "start"], use_threads=False)
            named = dict.fromkeys([column, "subject", "label", "time", "length"])
            rows = rows.aggregate([(name, "first") for name in named])
            rows = rows.rename_columns([name.removesuffix("_first") for name in rows.column_names])
            known_keys.update(rows[column].unique().to_pylist())
            known_names.update(rows["subject" if diary.assigns_devices else "label"].unique().drop_null().to_pylist())
            result.untimed_windows += rows.filter(pc.field(column).isin(pa.array(list(by_key), pa.string())))[
                "time"
            ].null_count
            period_us = 0 if diary.assigns_devices or not stored.stream.rate_hz else 1e6 / stored.stream.rate_hz
            result.windows += _match(rows, column, by_key, period_us, matched)
    result.unmatched = [
        f"row {entry.row}: {_why_unmatched(column, entry.device or entry.subject, known_keys)}"
        for entry in diary.entries
        if entry.row not in matched
    ]
    result.unmatched += [f"row {row}: it has no label, and is passed over" for row in diary.without_label]
    labels = [] if diary.assigns_devices else [str(entry.value) for entry in diary.entries if entry.value]
    result.respelled = _respellings(labels, known_names)
    entries = [replace(entry, value=result.respelled.get(entry.value or "", entry.value)) for entry in diary.entries]
    result.overlaps = [text for own in _by_key(entries).values() for text in _overlaps(own)]
    own_names = {entry.subject if diary.assigns_devices else entry.value or "" for entry in entries} - {""}
    result.spellings = _spellings(own_names, known_names)
    if not dry_run and entries:
        common = {"stream": stream, "created": datetime.now(UTC)}
        rows = [vars(each) | common | {"label": None if diary.assigns_devices else each.value} for each in entries]
        store.labels.append(pa.Table.from_pylist(rows, store.labels.schema))
    return result


def _by_key(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Group a diary's rows by their device, or by their subject if they name no device."""
    groups: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.device or entry.subject].append(entry)
    return groups


def _match(rows: pa.Table, column: str, by_key: dict[str, list[Entry]], period_us: float, matched: set[int]) -> int:
    """How many windows lie within a row. Adds the rows that hold any to `matched`."""
    count, lengths = 0, rows["length"].to_numpy()
    for key, at, starts in timed_groups(rows, column, by_key):
        order = starts.argsort()
        starts, ends, is_within = starts[order], (starts + lengths[at] * period_us)[order], np.zeros(len(at), bool)
        for entry in by_key[key]:
            start, end = entry.start.timestamp() * 1e6, entry.end.timestamp() * 1e6
            span = slice(*np.searchsorted(starts, (start - 1000, end - 1000)))
            if (fits := ends[span] <= end + 1000).any():
                is_within[span] |= fits
                matched.add(entry.row)
        count += int(is_within.sum())
    return count


def _why_unmatched(column: str, key: str, known: set[str]) -> str:
    if key in known:
        return f"no whole window of the {column} '{key}' lies in that time; is the time zone right?"
    near = [each for each in known if _bare(each).lstrip("0") == _bare(key).lstrip("0")]
    return f"the store has no {column} '{key}'" + (f"; did you mean '{min(near)}'?" if near else "")


def _overlaps(entries: Sequence[Entry]) -> Iterator[str]:
    """Each row that begins within an earlier one that says something else."""
    latest: dict[tuple[str, str | None], Entry] = {}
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
    """Groups of names that differ in case, punctuation or a slip of the keys, but not in their digits."""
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
