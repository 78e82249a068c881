"""`ingest export`: a dataset as one Parquet file of decoded values, which needs no code of ours to read."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mixres_ingest.datasets.dataset import Dataset
from mixres_shared.disk import PARTIAL_SUFFIX, sync
from mixres_shared.errors import MixresError
from mixres_shared.stream import Samples

_GROUP_VALUES = 2**21
_DESCRIBING = pa.schema(
    [
        *((name, pa.string()) for name in ("device", "subject", "label")),
        ("time", pa.timestamp("us", "UTC")),
        *((name, pa.int64()) for name in ("recording", "start", "length")),
        ("fields", pa.string()),
        ("held_out", pa.bool_()),
        ("resolution", pa.string()),
        ("shape", pa.list_(pa.int32())),
    ]
)


def export(dataset: Dataset, path: str | os.PathLike[str]) -> int:
    """Write a dataset to a new Parquet file, and return the number of windows.

    Each window is one row, with a list of decoded values for each channel. The file holds people's data, so only this
    user can read it.

    >>> from mixres_ingest import Fleet, export
    >>> export(Fleet("fleet").dataset(), "windows.parquet")
    48
    """
    path = Path(path)
    if path.exists():
        raise MixresError(f"{path} exists, and is left as it is. Name another file.")
    names = {name.casefold() for name in _DESCRIBING.names}
    schema = _DESCRIBING
    for name in dataset.stream.channels:
        while not name or name.casefold() in names:  # SQL engines ignore case
            name = f"channel_{name}"
        names.add(name.casefold())
        schema = schema.append(pa.field(name, pa.list_(pa.float64())))
    about = {"format": 1, "version": dataset.version, "stream": dataset.stream.model_dump()}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch(mode=0o600)
        with (
            partial.open("wb") as file,
            pq.ParquetWriter(file, schema.with_metadata({"mixres": json.dumps(about)}), compression="zstd") as writer,
        ):
            for group in _groups(dataset):
                writer.write_table(_rows(dataset, group, schema))
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return len(dataset.windows)


def _groups(dataset: Dataset) -> Iterator[dict[int, Samples]]:
    group: dict[int, Samples] = {}
    size = 0
    for index, values in dataset.values():
        group[index], size = values, size + values.size + 100
        if size >= _GROUP_VALUES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _rows(dataset: Dataset, group: dict[int, Samples], schema: pa.Schema) -> pa.Table:
    windows = [dataset.windows[index] for index in group]
    own = {
        "fields": [json.dumps(each.fields) for each in windows],
        "shape": [each.shape[1:] for each in group.values()],
    }
    columns = [own.get(name) or [getattr(each, name) for each in windows] for name in _DESCRIBING.names]
    ends = np.cumsum([0, *(values[0].size for values in group.values())], dtype=np.int32)
    channels = np.hstack([values.reshape(len(values), -1) for values in group.values()])
    return pa.table([*columns, *(pa.ListArray.from_arrays(ends, channel) for channel in channels)], schema=schema)
