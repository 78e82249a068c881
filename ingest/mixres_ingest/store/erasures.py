"""The record of who has been erased, and the test of whether a row is theirs.

That one test hides their rows from the moment that the erasure is recorded, picks the rows to delete, and keeps new
ones from being stored. The record holds digests in place of names.
"""

import hashlib
import unicodedata
from collections import defaultdict
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from mixres_ingest.store.sql import Sql, script
from mixres_ingest.store.store import Store
from mixres_shared.annotation import SUBJECT
from mixres_shared.wire.forget import Kind, name_digest

Mask = NDArray[np.bool_]
Span = tuple[int, int]
"""A span of time in microseconds since 1970, without its end."""

ERASED = "(erased)"
"""Replaces an erased subject's name in the record of who had a device, so that late windows are still refused."""
WHOSE = ["device", "subject", "time", "recording", "start"]
"""The columns that say whose a row is."""
ANNOTATED = [*WHOSE, "length", "until", "definition", "target", "source"]
ASSIGNMENTS = {"source": ["diary"], "target": [SUBJECT]}
"""Picks the annotations that say who had which device."""
LAST_START = 2**62
_SLACK_US = 1000


class Erasure(BaseModel):
    """One subject or device that was erased."""

    number: int
    kind: Kind | None = None
    """None for an erasure of the store's first format, which did not say."""
    digest: str
    created: datetime
    devices: list[str] = []
    """The digests of the devices that had any of their data."""
    recordings: list[tuple[int, int, int]] = []
    """Each run of their windows, as a recording and its first and last start. These are refused under any name."""
    spared: list[str] = []
    """The digests of devices that sent other people's windows of those recordings, as a file may hold two wearers."""
    corrected: list[int] = []
    """The recordings that were stored under their name by mistake. Those only lose the name."""


class Erasures:
    """A store's erasures, as of the last `refresh`."""

    def __init__(self, store: Store) -> None:
        self.records: list[Erasure] = []
        self._store = store
        self._control_version = self._annotations_version = -1
        self._by_digest: dict[str, Erasure] = {}
        self._finished: set[int] = set()
        self._worn: dict[str, dict[bool, list[Span]]] = {}
        self.refresh()

    @property
    def pending(self) -> list[Erasure]:
        """The erasures that have begun and have not finished."""
        return [each for each in self.records if each.number not in self._finished]

    def refresh(self) -> None:
        """Read the erasures that were added since the last call and, if anyone is erased, who had which device."""
        store, known = self._store, (len(self.records), len(self._finished))
        if (version := store.control.log.refresh()) != self._control_version:
            span = {"after": self._control_version, "version": version}
            self.records += [Erasure.model_validate_json(row["document"]) for row in store.records("erasure", **span)]
            self._finished |= {int(row["document"]) for row in store.records("erased", **span)}
            self._by_digest, self._control_version = {each.digest: each for each in self.records}, version
        if self.records:
            after, self._annotations_version = self._annotations_version, store.annotations.log.refresh()
            is_changed = known != (len(self.records), len(self._finished))
            if is_changed or len(store.annotations.read(["target"], ASSIGNMENTS, after=after)):
                self._read_wearers()

    def add(self, erasure: Erasure) -> None:
        """Record an erasure under the next free number. That hides its rows, and does not delete them."""
        control = self._store.control

        def numbered(_: pa.Table) -> pa.Table:
            self.refresh()
            document = erasure.model_copy(update={"number": len(self.records) + 1}).model_dump_json()
            row = {"kind": "erasure", "created": erasure.created, "document": document}
            return pa.Table.from_pylist([row], control.schema)

        control.append(control.schema.empty_table(), numbered)
        self.refresh()

    def suppose(self, erasure: Erasure) -> None:
        """Take an erasure as made, in this object alone, so as to count what it would remove."""
        self.records.append(erasure)
        self._by_digest[erasure.digest] = erasure
        self._read_wearers()

    def finish(self, erasures: list[Erasure]) -> None:
        """Record that nothing is left of these."""
        self._store.add_records("erased", *(str(each.number) for each in erasures))
        self.refresh()

    def has(self, kind: Kind, name: str) -> bool:
        """Return whether this subject or device was erased. An accent is the same, however it is encoded."""
        return bool(self.records) and (name == ERASED or self._record(kind, name) is not None)

    def has_either(self, name: str) -> bool:
        """Return whether a subject or a device of this name was erased. A device is its own subject by default."""
        return self.has("subject", name) or self.has("device", name)

    def concerning(self, device: str) -> list[Erasure]:
        """Return the erasures of a device, and of anyone whose data it has had."""
        own = {name_digest("device", device), name_digest("subject", device)}
        return [each for each in self.records if not own.isdisjoint([each.digest, *each.devices])]

    def spans(self, device: str) -> list[Span]:
        """Return the times at which, by a diary, someone erased had the device."""
        return self._worn.get(device, {}).get(True, [])

    def spared_spans(self, device: str) -> list[Span]:
        """Return the times at which, by a diary, someone who is not erased had the device."""
        return self._worn.get(device, {}).get(False, [])

    def among(self, kind: Kind, names: pa.ChunkedArray) -> Mask:
        """Return a mask that is true for each name that has been erased."""
        return _is_in(names, [name for name in names.unique().to_pylist() if name and self.has(kind, name)])

    def mask(self, rows: pa.Table) -> Mask:
        """Return a mask that is true for each row of anyone who is erased. The rows need the columns `WHOSE`.

        A row is theirs if a diary says that they had its device at its time. If no diary speaks of that, it is theirs
        if it bears their name or comes from one of their recordings.
        """
        if not self.records:
            return np.zeros(len(rows), bool)
        is_corrected = _is_in(rows["recording"], [each for erasure in self.records for each in erasure.corrected])
        is_theirs = self.among("subject", rows["subject"]) & ~is_corrected
        for erasure in self.records:
            is_theirs |= _in_recordings(rows, erasure)
        times = rows["time"].cast(pa.int64()).fill_null(-2 * _SLACK_US).to_numpy() + _SLACK_US
        present, suspected = (
            set(each.unique().to_pylist()) for each in (rows["device"], rows["device"].filter(is_theirs))
        )
        for device in (each for each in present & self._worn.keys() if each in suspected or self.spans(each)):
            own = np.flatnonzero(_is_in(rows["device"], [device]))
            for is_erased, spans in self._worn[device].items():
                is_theirs[own[np.ravel(spans).searchsorted(times[own], "right") % 2 == 1]] = is_erased
        return is_theirs | self.among("device", rows["device"])

    def without(self, rows: pa.Table) -> pa.Table:
        """Drop the rows of anyone who is erased, and their name from the rest.

        If nothing has to change, the same table object is returned, and callers rely on that.
        """
        if not self.records:
            return rows
        if (is_erased := self.mask(rows)).any():
            rows = rows.filter(~is_erased)
        # A device that has changed hands may still send its earlier subject's name.
        if (is_misnamed := self.among("subject", rows["subject"])).any():
            subjects = pc.if_else(pa.array(is_misnamed), rows["device"], rows["subject"])
            if not subjects.equals(rows["subject"]):
                return rows.set_column(rows.column_names.index("subject"), "subject", subjects)
        return rows

    def annotations_without(self, rows: pa.Table) -> pa.Table:
        """Do as `without` does for annotations, which need the columns `ANNOTATED`.

        A span that is only partly theirs loses that part. Their time with a device stays, nameless, and ends at the
        erasure, since the device may pass on.
        """
        if not self.records:
            return rows
        is_assignment = pc.equal(rows["target"], SUBJECT)
        assignments, pieces = rows.filter(is_assignment), self._cut(rows.filter(pc.invert(is_assignment)))
        kept = assignments.filter(~self.among("device", assignments["device"]))
        subjects, ends = kept["subject"].to_pylist(), kept["until"].cast(pa.int64()).to_numpy()
        kept = _replaced(
            kept,
            until=np.minimum(ends, np.array(list(map(self._erased_at, subjects)), np.int64)),
            subject=[ERASED if self.has("subject", each) else each for each in subjects],
        )
        if (others := self.without(pieces)) is pieces and kept.equals(assignments):
            return rows
        return pa.concat_tables([kept, others])

    def _cut(self, rows: pa.Table) -> pa.Table:
        """Cut people's annotations of recordings wherever a device changes hands, or an erased run begins or ends."""
        own = rows.filter(pc.not_equal(rows["source"], "model"))
        recordings, devices = (set(own[name].unique().to_pylist()) for name in ("recording", "device"))
        rates = {key: each.rate_hz or 0.0 for key, each in self._store.definitions().items()}
        for recording, first, last in (run for each in self.records for run in each.recordings if run[0] in recordings):
            for edge in (first, last + 1):
                rows = _cut_at(rows, _is_in(rows["recording"], [recording]), rates, sample=edge)
        times, slowest = (
            own["time"].drop_null().cast(pa.int64()).to_numpy(),
            min(filter(None, rates.values()), default=1),
        )
        longest = 1e6 * (pc.max(own["length"]).as_py() or 0) / slowest
        for device in devices & self._worn.keys() if len(times) else ():
            edges = {edge for spans in self._worn[device].values() for span in spans for edge in span}
            for edge in (each for each in edges if times.min() < each < times.max() + longest):
                rows = _cut_at(rows, _is_in(rows["device"], [device]), rates, time_us=edge)
        return rows

    def _erased_at(self, subject: str) -> int:
        """Return when a subject was erased, in microseconds since 1970. Their time with any device ends then."""
        erasure = self._record("subject", subject)
        return round(erasure.created.timestamp() * 1e6) if erasure else LAST_START

    def _record(self, kind: Kind, name: str) -> Erasure | None:
        # The store's first format took the digest of the name as it was typed.
        spellings = (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name), name)
        return next(filter(None, (self._by_digest.get(_digest(kind, each)) for each in spellings)), None)

    def _read_wearers(self) -> None:
        assignments = self._store.annotations.read(self._store.annotations.columns, ASSIGNMENTS)
        worn: defaultdict[str, defaultdict[bool, list[Span]]] = defaultdict(lambda: defaultdict(list))
        if len(assignments):
            (sql := Sql()).run(script("macros"))
            for row in sql.rows("FROM wearers('known') WHERE subject IS NOT NULL ORDER BY since", known=assignments):
                if row["since"] < (until := min(row["until"], self._erased_at(row["subject"]))):
                    worn[row["device"]][self.has("subject", row["subject"])].append((row["since"], until))
        self._worn = {device: dict(spans) for device, spans in worn.items()}


def _digest(kind: Kind, name: str) -> str:
    return hashlib.sha256(f"mixres erased {kind}\n{name}".encode(errors="replace")).hexdigest()


def _is_in(column: pa.ChunkedArray, values: list[str] | list[int]) -> Mask:
    if not values:
        return np.zeros(len(column), bool)
    return np.array(
        pc.is_in(column, pa.array(values, getattr(column.type, "value_type", column.type))).to_numpy(), bool
    )


def _in_recordings(rows: pa.Table, erasure: Erasure) -> Mask:
    """Return a mask that is true for each row within the erasure's recordings, unless its device is spared."""
    whole = [recording for recording, *starts in erasure.recordings if starts == [0, LAST_START]]
    is_within, present = _is_in(rows["recording"], whole), set(rows["recording"].unique().to_pylist()) - set(whole)
    if runs := [each for each in erasure.recordings if each[0] in present]:
        recordings, starts = rows["recording"].fill_null(0).to_numpy(), rows["start"].fill_null(-1).to_numpy()
        for recording, first, last in runs:
            is_within |= (recordings == recording) & (first <= starts) & (starts <= last)
    devices = rows["device"].unique().drop_null().to_pylist() if erasure.spared else []
    return is_within & ~_is_in(
        rows["device"], [name for name in devices if name_digest("device", name) in erasure.spared]
    )


def _cut_at(rows: pa.Table, among: Mask, rates: dict[str, float], *, sample: int = 0, time_us: int = 0) -> pa.Table:
    """Cut in two each of some annotations that reaches across a sample of its recording, or else across a time."""
    starts, lengths = (rows[name].fill_null(0).to_numpy() for name in ("start", "length"))
    times = rows["time"].cast(pa.int64())
    definitions = pc.index_in(rows["definition"], pa.array(rates, pa.string())).fill_null(-1).to_numpy()
    per_us = np.array([*rates.values(), 0])[definitions] / 1e6
    into = np.ceil((time_us - times.fill_null(time_us).to_numpy()) * per_us) if time_us else sample - starts
    is_cut = among & (into > 0) & (into < lengths) & (per_us > 0) & ~_is_in(rows["source"], ["model"])
    if not is_cut.any():
        return rows
    cut, into = rows.filter(is_cut), into[is_cut].astype(np.int64)
    later = pc.add(times.filter(is_cut), np.rint(into / per_us[is_cut]).astype(np.int64))
    ends = _replaced(cut, start=starts[is_cut] + into, length=lengths[is_cut] - into, time=later)
    return pa.concat_tables([rows.filter(~is_cut), _replaced(cut, length=into), ends])


def _replaced(rows: pa.Table, **columns: Any) -> pa.Table:
    """Return the rows with other values in some columns, which keep their types."""
    given = {name: each if isinstance(each, pa.ChunkedArray) else pa.array(each) for name, each in columns.items()}
    return pa.table([given.get(name, rows[name]) for name in rows.column_names], rows.column_names).cast(rows.schema)
