"""What is known of each window, as columns, so that millions of them take little memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixres_shared.picks import Pick, natural_order
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Samples, Stream

Mask = NDArray[np.bool_]
"""One flag a window."""
Integers = NDArray[np.int64]

NO_SUBJECT = "(imported)"
"""What the store calls the subject of imported recordings that name none."""


class Source(Protocol):
    """A `Dataset`, or `Arrays`."""

    @property
    def stream(self) -> Stream: ...

    @property
    def version(self) -> str | None: ...

    @property
    def table(self) -> pa.Table: ...

    def values(self) -> Iterator[tuple[int, Samples]]: ...


@dataclass(frozen=True)
class Column:
    names: list[str]
    codes: Integers
    """For each window, its place in `names`, or -1."""

    @classmethod
    def of(cls, texts: pa.ChunkedArray) -> Self:
        names = sorted(texts.unique().drop_null().to_pylist(), key=natural_order)
        return cls(names, pc.index_in(texts, pa.array(names, pa.string())).fill_null(-1).to_numpy().astype(np.int64))

    def among(self, mask: Mask) -> list[str]:
        return [self.names[code] for code in np.unique(self.codes[mask]) if code >= 0]

    def is_in(self, names: list[str] | tuple[str, ...]) -> Mask:
        return np.array([*(name in names for name in self.names), False])[self.codes]


class Windows:
    def __init__(self, source: Source) -> None:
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

    def __len__(self) -> int:
        return len(self.recording)

    @cached_property
    def keys(self) -> Integers:
        """One number for each window, by which a run remembers its split."""
        table = self.source.table
        return table["key"].to_numpy() if "key" in table.column_names else window_keys(self.recording, self.start)

    @cached_property
    def device(self) -> Column:
        return Column.of(self.source.table["device"])

    def at(self, *resolutions: Resolution) -> Mask:
        return self.resolution.is_in(list(map(str, resolutions)))

    def resolutions(self, mask: Mask) -> list[Resolution]:
        return finest_first(list(map(parse_resolution, self.resolution.among(mask))), self.stream)

    def picked(self, pick: Pick) -> Mask:
        own = {"subject": self.subject, "label": self.label, "device": self.device}
        paths = Column.of(self.source.table["fields"])
        fields = [json.loads(text) for text in paths.names]
        pick.check([*fields, *({name: each} for name, column in own.items() for each in column.names)])
        if pick.field in own:
            return own[pick.field].is_in(pick.values)
        return np.array([*map(pick, fields), False])[paths.codes]


def window_keys(recordings: Integers, starts: Integers) -> Integers:
    """Fold each window's recording and start into one number."""
    return recordings + starts * 0x1E3779B97F4A7C15


def finest_first(resolutions: list[Resolution], stream: Stream) -> list[Resolution]:
    return sorted(set(resolutions), key=lambda each: (each.fineness(stream), str(each)), reverse=True)
