"""A dataset: a selection of one stream's windows at one version of the store, each once, at its best resolution."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.store.store import IMPORTED
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.quantiser import Quantised
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Samples, Stream

_LISTS = ["shape", "steps", "offsets", "codes"]


@dataclass(frozen=True, slots=True)
class StoredWindow:
    """What the store knows of one window, apart from its values.

    `recording` and `start`, the index of its first sample, identify it. `length` is its number of samples before any
    padding. `time` is its start in UTC, if that is known. `fields` are those of its file's path, and `held_out` says
    that no model may train on it.

    >>> from mixres_ingest import Fleet
    >>> window = Fleet("fleet").dataset().windows[0]
    >>> window.start, window.length, window.resolution
    (0, 128, 'full')
    """

    device: str
    recording: int
    start: int
    length: int
    time: datetime | None
    subject: str
    label: str | None
    fields: dict[str, str]
    resolution: str
    held_out: bool


class Dataset:
    """One stream's selected windows at one version of the store, each once and at its best resolution.

    `Fleet.dataset` makes one, and what arrives later does not change it. `stream` describes the signal. Pass `version`
    to `Fleet.dataset` to get the same windows again.

    >>> from mixres_ingest import Fleet
    >>> dataset = Fleet("fleet").dataset()
    >>> len(dataset.windows)
    48
    >>> index, values = next(dataset.values())
    >>> values.shape
    (3, 128)
    """

    def __init__(self, catalogue: Catalogue, stream: str | None, selection: Selection) -> None:
        stored = catalogue.choose(stream)
        self.stream, self.version = stored.stream, catalogue.version
        self._catalogue = catalogue
        self._where = {"definition": stored.definitions}
        rows = catalogue.rows(stored, "fields", "held_out")
        self._stored = rows.select(["recording", "start"])
        self._rows = best_copies(selection.apply(merge_copies(rows)), self.stream)

    @property
    def table(self) -> pa.Table:
        """The same rows as `windows` in an Arrow table, which takes far less memory. Its `fields` are JSON text."""
        return self._rows.drop_columns("position")

    @cached_property
    def windows(self) -> list[StoredWindow]:
        """The windows, sorted by recording and start, so their order does not depend on how they arrived."""
        rows = self.table.to_pylist()
        return [StoredWindow(**row | {"fields": json.loads(row["fields"] or "{}")}) for row in rows]

    def values(self) -> Iterator[tuple[int, Samples]]:
        """Yield each window's index in `windows` and its decoded values, in the order in which they were stored.

        The values have the shape [channels, ...], at the window's own resolution.
        """
        index_at = np.full(len(self._stored), -1)
        index_at[self._rows["position"].to_numpy()] = np.arange(len(self._rows))
        table, done = self._catalogue.store.summaries, 0
        for rows in table.scan(
            [*self._stored.column_names, "resolution", *_LISTS], self._where, version=self._catalogue.summaries_version
        ):
            if not rows.select(self._stored.column_names).equals(self._stored.slice(done, len(rows))):
                break
            indices, done = index_at[done : done + len(rows)], done + len(rows)
            if len(rows := rows.filter(indices >= 0)):
                columns = (_split(rows[name].combine_chunks()) for name in _LISTS)
                kept, resolutions = indices[indices >= 0].tolist(), rows["resolution"].to_pylist()
                for index, text, shape, *lists in zip(kept, resolutions, *columns, strict=True):
                    yield index, parse_resolution(text).decode(Quantised(*lists), shape[1:].tolist())
        if done < len(self._stored):
            raise MixresError("Someone was erased from the store while it was being read. Run this again.")


def merge_copies(rows: pa.Table) -> pa.Table:
    """Sort rows by window, and give all copies of a window the same label, subject, time and `held_out`.

    The latest copy that has a label, a subject or a time gives it, and one held-out copy makes the window held out. A
    new column, `position`, has each row's place before the sorting.
    """
    rows = rows.append_column("position", pa.array(np.arange(len(rows))))
    rows = rows.sort_by([(name, "ascending") for name in ("recording", "start", "position")])
    is_first = is_first_copy(rows)
    if is_first.all():
        return rows
    firsts, window = np.flatnonzero(is_first), is_first.cumsum() - 1

    def latest(name: str, is_given: pa.ChunkedArray) -> pa.ChunkedArray:
        given = np.where(is_given.to_numpy(), np.arange(len(rows)), firsts[window])
        return rows[name].take(np.maximum.reduceat(given, firsts)[window])

    merged = {
        "label": latest("label", pc.is_valid(rows["label"])),
        "time": latest("time", pc.is_valid(rows["time"])),
        "subject": latest("subject", pc.not_equal(rows["subject"], IMPORTED)),
        "held_out": pa.array(np.logical_or.reduceat(rows["held_out"].to_numpy(), firsts)[window]),
    }
    return pa.table({name: merged.get(name, rows[name]) for name in rows.column_names})


def best_copies(rows: pa.Table, stream: Stream) -> pa.Table:
    """Keep one row of each window: the one at the finest resolution, and of those the one stored last."""
    texts = rows["resolution"].unique().to_pylist()
    texts.sort(key=lambda text: (parse_resolution(text).fineness(stream), text))
    ranked = rows.append_column("rank", pc.index_in(rows["resolution"], pa.array(texts, pa.string())))
    order = [("recording", "ascending"), ("start", "ascending"), ("rank", "descending"), ("position", "descending")]
    rows = ranked.sort_by(order).drop_columns("rank")
    return rows.filter(is_first_copy(rows))


def is_first_copy(rows: pa.Table) -> np.typing.NDArray[np.bool_]:
    """Return a mask that is true for the first row of each window. The rows must be sorted by window."""
    recordings, starts = rows["recording"].to_numpy(), rows["start"].to_numpy()
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (recordings[1:] != recordings[:-1]) | (starts[1:] != starts[:-1])
    return is_first


def _split(column: pa.ListArray) -> list[np.typing.NDArray[Any]]:
    return np.split(column.flatten().to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])
