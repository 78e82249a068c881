"""The store's tables and their columns."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.table import Table
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Stream
from mixres_shared.wire.rows import SCHEMAS, TableName

IMPORTED = "(imported)"
"""The device of imported recordings. No real device can have this name."""

_TIME = pa.timestamp("us", "UTC")
_SOURCE = [("device", pa.string()), ("stream", pa.string()), ("definition", pa.string())]
_ARRIVAL = [
    ("epoch", pa.string()),
    ("number", pa.int64()),
    ("digest", pa.string()),
    ("received", _TIME),
    ("wire_bytes", pa.int64()),
]
_ONLY_SUMMARIES = [("shape", pa.list_(pa.int32())), ("held_out", pa.bool_())]


def _schema(name: TableName, own: list[tuple[str, pa.DataType]]) -> pa.Schema:
    from_wire = [
        (column.name, pa.list_(column.type.value_type) if pa.types.is_list(column.type) else column.type)
        for column in SCHEMAS[name]
    ]
    return pa.schema([*_SOURCE, *from_wire, *own, *_ARRIVAL])


_STORED: dict[TableName, pa.Schema] = {
    "summaries": _schema("summaries", _ONLY_SUMMARIES),
    "predictions": _schema("predictions", []),
}
_CONTROL = pa.schema(
    [
        ("kind", pa.string()),
        ("stream", pa.string()),
        ("number", pa.int64()),
        ("created", _TIME),
        ("document", pa.string()),
        ("payload", pa.binary()),
    ]
)


class Store:
    def __init__(self, folder: Path) -> None:
        self.summaries = Table(folder / "summaries", _STORED["summaries"])
        self.predictions = Table(folder / "predictions", _STORED["predictions"])
        self.control = Table(folder / "control", _CONTROL)
        self.from_devices: dict[TableName, Table] = {"summaries": self.summaries, "predictions": self.predictions}

    def definitions(self, stream: str) -> list[Stream]:
        """Every definition under which the store holds summaries of that stream."""
        found: set[str] = set()
        for rows in self.summaries.scan(["definition"], pc.field("stream") == stream):
            found.update(rows["definition"].unique().to_pylist())
        return [Stream.model_validate_json(text) for text in sorted(found)]


def stored_rows(
    table: TableName,
    rows: pa.Table,
    *,
    device: str,
    stream: Stream,
    held_out: bool = False,
    batch: tuple[str, int, str] | None = None,
    wire_bytes: int = 0,
) -> pa.Table:
    """Rows with a batch's columns, each made self-contained. `batch` is its epoch, number and digest."""
    count = len(rows)
    epoch, number, digest = batch or (None, None, None)
    constants = {
        "device": device,
        "stream": stream.name,
        "definition": stream.model_dump_json(),
        "held_out": held_out,
        "epoch": epoch,
        "number": number,
        "digest": digest,
        "received": datetime.now(UTC),
    }
    columns = {name: rows[name] for name in rows.column_names}
    columns["subject"] = rows["subject"].fill_null(device)
    columns["missing"], columns["clipped"] = rows["missing"].fill_null(0), rows["clipped"].fill_null(0)
    columns["wire_bytes"] = pa.array(np.diff(np.arange(count + 1) * wire_bytes // count))
    if table == "summaries":
        texts = rows["resolution"].unique()
        shapes = [(len(stream.channels), *parse_resolution(text).shape(stream)) for text in texts.to_pylist()]
        columns["shape"] = pa.array(shapes, pa.list_(pa.int32())).take(pc.index_in(rows["resolution"], texts))
    schema = _STORED[table]
    arrays = [
        columns[each.name] if each.name in columns else pa.repeat(pa.scalar(constants[each.name], each.type), count)
        for each in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)
