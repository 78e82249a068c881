"""What diaries say about each moment: a subject's label, and which subject had a device. The latest diary wins."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixres_ingest.store.table import Table

_SILENT, _NOTHING = -1, -2
"""The codes of time that no diary covers, and of time for which the latest diary gives no label or two."""
_SLACK_US = 1000
"""How far a window may reach past a diary's span and still lie within it, since times are rounded."""
Times = NDArray[np.int64]
"""Times in microseconds since 1970."""


class Timeline:
    """One subject's label, or one device's subject, as a step function of time."""

    def __init__(self, entries: Sequence[tuple[int, int, int, str | None]]) -> None:
        """Take entries of (version, start, end, value), oldest first, with times in microseconds since 1970."""
        self.values = sorted({value for *_, value in entries if value is not None})
        codes = {None: _NOTHING} | {value: code for code, value in enumerate(self.values)}
        edges = np.unique([time for _, start, end, _ in entries for time in (start, end)])
        # The edges cut time into stretches. Each entry paints its stretches with its value's code, over older ones.
        painted, painted_by = np.full(len(edges) + 1, _SILENT), np.zeros(len(edges) + 1, np.int64)
        for version, start, end, value in entries:
            span = slice(*np.searchsorted(edges, (start, end), "right"))
            is_clash = (painted_by[span] == version) & (painted[span] != codes[value])
            painted[span], painted_by[span] = np.where(is_clash, _NOTHING, codes[value]), version
        changes = np.flatnonzero(np.diff(painted))
        self._edges, self._codes = edges[changes], np.append(_SILENT, painted[changes + 1])

    def over(self, starts: Times, ends: Times, own: NDArray[np.object_]) -> NDArray[np.object_]:
        """Return, for each span, the value that holds all through it, or None if the value changes within it.

        All three arrays have one item for each span. `own` gives the value for any time that no diary covers.
        """
        first, last = (np.searchsorted(self._edges, times, "right") for times in (starts, ends))
        named = np.array([*self.values, None, None], object)

        def value(stretch: NDArray[np.intp], rows: Any) -> NDArray[np.object_]:
            codes = self._codes[stretch]
            found: NDArray[np.object_] = np.where(codes == _SILENT, own[rows], named[codes])
            return found

        result, rows, step = value(first, slice(None)), np.flatnonzero(last > first), 1
        while len(rows):
            result[rows[value(first[rows] + step, rows) != result[rows]]] = None
            rows, step = rows[last[rows] > first[rows] + step], step + 1
        return result


class Timelines:
    """The timelines of all subjects and devices, as the labels table has them at one version, by default the latest."""

    def __init__(self, labels: Table, version: int | None = None) -> None:
        self.version = labels.log.refresh() if version is None else version
        rows = labels.read(["device", "subject", "stream", "version", "start", "end", "label"], version=self.version)
        columns = (each.cast(pa.int64()) if pa.types.is_timestamp(each.type) else each for each in rows.columns)
        by_device, self._by_subject = defaultdict(list), defaultdict(list)
        for device, subject, stream, *span, label in zip(*(each.to_pylist() for each in columns), strict=True):
            if device is None:
                self._by_subject[subject].append((stream, (*span, label)))
            else:
                by_device[device].append((*span, subject))
        self._wearers = {device: Timeline(entries) for device, entries in by_device.items()}

    def devices_of(self, subject: str) -> set[str]:
        """Return the devices that any diary has assigned to this subject."""
        return {device for device, timeline in self._wearers.items() if subject in timeline.values}

    def subjects(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return each window's subject: whoever had its `device` at its `time`, or else its own `subject`."""
        if not self._wearers:
            return rows["subject"]
        subjects = rows["subject"].to_numpy().copy()
        for device, at, times in timed_groups(rows, "device", self._wearers):
            assigned = self._wearers[device].over(times + _SLACK_US, times + _SLACK_US, subjects[at])
            subjects[at] = np.where(assigned.astype(bool), assigned, subjects[at])
        return pa.chunked_array([pa.array(subjects, pa.string())])

    def labels(self, rows: pa.Table, stream: str, rate_hz: float | None) -> pa.ChunkedArray:
        """Return each window's label: what diaries say of its `subject` at its `time`, or else its own `label`.

        A window lasts for its `length` in samples at `rate_hz`. One in which the label changes has none.
        """
        if not self._by_subject:
            return rows["label"]
        labels, lengths = rows["label"].to_numpy().astype(object), rows["length"].to_numpy()
        for subject, at, times in timed_groups(rows, "subject", self._by_subject):
            if entries := [entry for only, entry in self._by_subject[subject] if only in (None, stream)]:
                ends = times + np.maximum(lengths[at] * (1e6 / rate_hz if rate_hz else 0) - _SLACK_US, _SLACK_US)
                labels[at] = Timeline(entries).over(times + _SLACK_US, ends.astype(np.int64), labels[at])
        return pa.chunked_array([pa.array(labels, pa.string())])


def timed_groups(rows: pa.Table, column: str, keys: Container[str]) -> Iterator[tuple[str, NDArray[np.intp], Times]]:
    """Yield each of `keys` that occurs in a column, the indices of its rows that have a time, and those times."""
    known = pa.table({"key": rows[column], "at": np.arange(len(rows))}).filter(pc.is_valid(rows["time"]))
    groups = known.group_by("key").aggregate([("at", "list")])
    times = rows["time"].cast(pa.int64()).fill_null(0).to_numpy()
    for key, indices in zip(groups["key"].to_pylist(), groups["at_list"], strict=True):
        if key in keys:
            at = indices.values.to_numpy()
            yield key, at, times[at]
