"""A dataset: one stream's windows at one version of the store, each once, at its best resolution."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store import Store
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Samples, Stream

_DESCRIBING = ["device", "recording", "start", "length", "time", "subject", "label", "fields", "resolution", "held_out"]


@dataclass(frozen=True, slots=True)
class StoredWindow:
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


def group_definitions(rows: pa.Table) -> dict[str, tuple[Stream, list[str]]]:
    """Each stream, with the stored definitions that are it. One that changed shape is `name@id`, for each."""
    groups: defaultdict[str, list[list[Stream]]] = defaultdict(list)
    texts = {Stream.model_validate_json(text): text for text in rows["definition"].unique().to_pylist()}
    for stream in sorted(texts, key=lambda each: (-sum(map(bool, each.units)), texts[each])):
        group = next((each for each in groups[stream.name] if each[0].matches(stream)), None)
        if group is None:
            groups[stream.name].append(group := [])
        group.append(stream)
    found = {}
    for name, variants in sorted(groups.items()):
        for group in variants:
            suffix = f"@{hashlib.sha256(texts[group[0]].encode()).hexdigest()[:6]}" if len(variants) > 1 else ""
            found[name + suffix] = (group[0], [texts[each] for each in group])
    return found


class Dataset:
    """Made by `Fleet.dataset`. What arrives later does not change it."""

    def __init__(self, store: Store, stream: str | None, version: int | None) -> None:
        self._table = store.summaries
        latest = self._table.version()
        streams = group_definitions(self._table.read(["definition"], version=version))
        if latest is None or not streams:
            raise MixresError(
                f"The store {self._table.folder.parent} is empty. Add recordings with `ingest import`, "
                "or let devices send to `ingest serve`."
            )
        self.version = latest if version is None else version
        self.stream, definitions = streams[_choose(streams, stream)]
        self._where = pc.field("definition").isin(definitions)

    @cached_property
    def windows(self) -> list[StoredWindow]:
        """In an order that does not depend on how they arrived. A held-out copy makes a window held out."""
        rows = self._table.read(_DESCRIBING, self._where, version=self.version)
        texts = rows["resolution"].unique().to_pylist()
        fineness = {text: (parse_resolution(text).fineness(self.stream), text) for text in texts}
        copies = defaultdict(list)
        for row in rows.to_pylist():
            copies[row["recording"], row["start"]].append(row)
        windows = []
        for key in sorted(copies):
            best = max(copies[key], key=lambda row: (fineness[row["resolution"]], row["device"]))
            best["label"] = best["label"] or min(filter(None, (row["label"] for row in copies[key])), default=None)
            best["held_out"] = any(row["held_out"] for row in copies[key])
            windows.append(StoredWindow(**best | {"fields": json.loads(best["fields"] or "{}")}))
        return windows

    def values(self) -> Iterator[tuple[int, Samples]]:
        """Each window's index in `windows` and its decoded values, [channels, ...], in the store's order."""
        wanted = {
            (each.device, each.recording, each.start, each.resolution): at for at, each in enumerate(self.windows)
        }
        key, lists = ["device", "recording", "start", "resolution"], ["shape", "steps", "offsets", "codes"]
        for rows in self._table.scan(key + lists, self._where, version=self.version):
            columns = [_split(rows[name]) for name in lists]
            for row, identity in enumerate(zip(*(rows[name].to_pylist() for name in key), strict=True)):
                if (index := wanted.pop(identity, None)) is not None:
                    shape, steps, offsets, codes = (column[row] for column in columns)
                    yield (index, ((codes.reshape(len(steps), -1) + offsets[:, None]) * steps[:, None]).reshape(shape))


def _split(column: pa.ListArray) -> list[np.typing.NDArray[Any]]:
    return np.split(column.flatten().to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])


def _choose(streams: dict[str, tuple[Stream, list[str]]], name: str | None) -> str:
    fitting = [key for key in streams if name in (None, key, key.partition("@")[0])]
    if len(fitting) == 1:
        return fitting[0]
    choices = "; ".join(f"{key} ({streams[key][0]})" for key in fitting or streams)
    problem = "The store holds several streams" if fitting else f"The store has no stream '{name}'"
    raise MixresError(f"{problem}. Choose one with --stream: {choices}.")
