"""What is known of each window, held as columns so that millions of windows take little memory.

Throughout the trainer, a window's *row* is its index in these columns, and a set of windows is a mask over them.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixres_shared.annotation import LABEL
from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick, natural_order
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Samples, Stream, View
from mixres_shared.tasks.task import TaskKind

Mask = NDArray[np.bool_]
"""A set of windows, as one boolean for each row."""
Integers = NDArray[np.int64]

NO_SUBJECT = "(imported)"
"""The store gives this subject to imported recordings that name none, and this device to all imported ones."""
MAX_WINDOWS = 1_000_000
"""Of a dataset with more windows than this, the trainer works on a sample, unless a recipe allows more."""
_MOST_WEIGHT = 100
START_FACTOR = 0x1E3779B97F4A7C15


class Source(Protocol):
    """Anything that windows can be read from, such as ingest's `Dataset`, or `Arrays`."""

    @property
    def stream(self) -> Stream:
        """The stream that the windows belong to."""

    @property
    def version(self) -> str | None:
        """The version of the store that they come from, or None if there is no store."""

    @property
    def table(self) -> pa.Table:
        """One row for each window, with the fields of ingest's `StoredWindow` as its columns."""

    def values(self, indices: Integers | None = None) -> Iterator[tuple[int, Samples]]:
        """Yield the row and the values of each window, or only of those in `indices`, which are sorted.

        The values are at the stored resolution, with the shape [channels, *size]. The rows may come in any order.
        """


@dataclass(frozen=True)
class Column:
    """A categorical column: the distinct texts, and one integer code for each window."""

    names: list[str]
    """The distinct texts, in natural order."""
    codes: Integers
    """Each window's text as an index into `names`, or -1 if it has none."""

    @classmethod
    def of(cls, texts: pa.ChunkedArray) -> Self:
        """Encode an Arrow column of strings, which may hold nulls."""
        names = sorted(texts.unique().drop_null().to_pylist(), key=natural_order)
        return cls(names, pc.index_in(texts, pa.array(names, pa.string())).fill_null(-1).to_numpy().astype(np.int64))

    def __getitem__(self, row: int) -> str:
        """Return the text of a window that has one."""
        return self.names[int(self.codes[row])]

    def among(self, mask: Mask) -> list[str]:
        """Return the distinct texts of the windows in a mask."""
        return [self.names[code] for code in np.unique(self.codes[mask]) if code >= 0]

    def is_in(self, names: list[str] | tuple[str, ...]) -> Mask:
        """Return the mask of the windows whose text is one of `names`."""
        return np.array([*(name in names for name in self.names), False])[self.codes]


class Windows:
    """The attributes of a source's windows as NumPy columns. The values stay in `source` until they are loaded.

    `start` and `length` count samples within the `recording`. `time_us` is in microseconds since 1970, and has meaning
    only where `is_timed` is set. If the source is a sample, `sampled_from` counts the windows that it was taken from.

    The source's table holds the truth of one task: a column `tags`, a column `number`, or else a class in `label`.
    Splits and draws keep the values of `label` in proportion, so for tags it is a window's rarest tag, or empty for
    background, and for a number it is the target's name. It is null where the truth is not known.
    """

    def __init__(self, source: Source, sampled_from: int | None = None) -> None:
        self.sampled_from = sampled_from
        self.source, self.stream, table = source, source.stream, source.table
        self.recording: Integers = table["recording"].to_numpy()
        self.start: Integers = table["start"].to_numpy()
        self.length: Integers = table["length"].to_numpy()
        self.held_out: Mask = table["held_out"].to_numpy()
        self.is_timed: Mask = table["time"].is_valid().to_numpy()
        self.time_us: Integers = table["time"].cast(pa.int64()).fill_null(0).to_numpy()
        self.subject, self.label, self.resolution = (
            Column.of(table[name]) for name in ("subject", "label", "resolution")
        )
        self.target: str = (table.schema.metadata or {}).get(b"target", LABEL.encode()).decode()
        self.kind: TaskKind = next((kind for kind in get_args(TaskKind) if kind in table.column_names), "class")

    def __len__(self) -> int:
        return len(self.recording)

    @cached_property
    def signal_keys(self) -> Integers:
        """One number for each window's place in its recording, which is the same whichever device sent it."""
        table = self.source.table
        return table["key"].to_numpy() if "key" in table.column_names else signal_keys(self.recording, self.start)

    @cached_property
    def keys(self) -> Integers:
        """One number that identifies each window: its signal key, plus a hash of its device if one has sent it."""
        hashes = [0 if name == NO_SUBJECT else digest(name.encode()) for name in self.device.names]
        return self.signal_keys + np.array([*hashes, 0], np.int64)[self.device.codes]

    @cached_property
    def own_recording(self) -> Integers:
        """One number for each window's recording, which differs between two devices that have both sent it."""
        return self.keys - self.signal_keys + self.recording

    @cached_property
    def device(self) -> Column:
        """The device that sent each window."""
        return Column.of(self.source.table["device"])

    @cached_property
    def tags(self) -> dict[str, Mask]:
        """For a task of tags, the windows that have each."""
        lists = self.source.table["tags"].combine_chunks()
        rows, tags = lists.value_parent_indices().to_numpy(), Column.of(lists.flatten())
        return {
            name: np.bincount(rows[tags.codes == code], minlength=len(self)) > 0 for code, name in enumerate(tags.names)
        }

    @cached_property
    def numbers(self) -> Samples:
        """For a task of a number, each window's, or NaN."""
        return np.asarray(self.source.table["number"].to_numpy())

    @cached_property
    def weights(self) -> Integers:
        """How many windows each one stands for, up to 100. That is 1 unless it went in a trigger's random share."""
        if "weight" not in self.source.table.column_names:
            return np.broadcast_to(np.int64(1), len(self))
        return np.asarray(self.source.table["weight"].to_numpy().clip(1, _MOST_WEIGHT).round(), np.int64)

    @cached_property
    def unlabelled(self) -> Mask:
        """The windows whose truth is not known. That does not include those whose class the user has left out."""
        table, lacks = self.source.table, self.label.codes < 0
        return lacks & ~table["left_out"].to_numpy() if "left_out" in table.column_names else lacks

    def balanced_by(self, train: Mask) -> Integers:
        """Return the codes of the labels by which training balances its draws. A tag is rare by `train` alone."""
        if self.kind != "tags":
            return self.label.codes
        codes = np.zeros(len(self), np.int64)
        for code, has in enumerate(sorted(self.tags.values(), key=lambda each: -each[train].sum()), start=1):
            codes[has] = code
        return codes

    def at(self, *resolutions: Resolution) -> Mask:
        """Return the mask of the windows that are stored at one of these resolutions."""
        return self.resolution.is_in(list(map(str, resolutions)))

    def feeding(self, view: View) -> Mask:
        """Return the mask of the windows from whose resolution a model's input in this view can be made."""
        resolutions = map(parse_resolution, self.resolution.names)
        return self.at(*(each for each in resolutions if view in each.method.views(self.stream)))

    def resolutions(self, mask: Mask) -> list[Resolution]:
        """Return the resolutions at which the windows in a mask are stored, the finest first."""
        return finest_first(list(map(parse_resolution, self.resolution.among(mask))), self.stream)

    def picked(self, pick: Pick) -> Mask:
        """Return the mask of the windows that match a pick such as subject=7,8. Refuse values that none has."""
        columns = {"subject": self.subject, "label": self.label, "device": self.device}
        paths = Column.of(self.source.table["fields"])
        fields = [json.loads(text) for text in paths.names]
        try:
            pick.check([*fields, *({name: each} for name, column in columns.items() for each in column.names)])
        except MixresError as error:
            if self.sampled_from:
                raise MixresError(f"{error} That is in a sample, which a recipe's max_windows can enlarge.") from None
            raise
        if pick.field in columns:
            return columns[pick.field].is_in(pick.values)
        return np.array([*map(pick, fields), False])[paths.codes]


def signal_keys(recordings: Integers, starts: Integers) -> Integers:
    """Hash each window's recording and start into one 64-bit number. Runs store these, so it must never change."""
    return recordings + starts * START_FACTOR


def digest(content: bytes) -> int:
    """Hash bytes into a signed 64-bit number. Runs store these too."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def finest_first(resolutions: list[Resolution], stream: Stream) -> list[Resolution]:
    """Return the distinct resolutions, sorted from the finest to the coarsest."""
    return sorted(set(resolutions), key=lambda each: (each.fineness(stream), str(each)), reverse=True)
