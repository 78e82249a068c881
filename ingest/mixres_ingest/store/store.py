"""The store's four tables, their columns, and how a batch's rows become stored rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store.storage import Storage
from mixres_ingest.store.table import Table
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Stream
from mixres_shared.wire.batch import SCHEMAS, TableName

IMPORTED = "(imported)"
"""The device name that imported recordings are stored under. No real device can have it."""

_TIME = pa.timestamp("us", "UTC")
_SOURCE = [("device", pa.string()), ("stream", pa.string()), ("definition", pa.dictionary(pa.int32(), pa.string()))]
_ARRIVAL = [
    ("epoch", pa.string()),
    ("number", pa.int64()),
    ("digest", pa.string()),
    ("received", _TIME),
    ("wire_bytes", pa.int64()),
]
_ONLY_SUMMARIES = [("shape", pa.list_(pa.int32())), ("held_out", pa.bool_())]


def _schema(name: TableName, own: list[tuple[str, pa.DataType]]) -> pa.Schema:
    """Return a table's stored columns: a row's source, the batch's columns, the table's own, and how it arrived."""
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
_LABELS = pa.schema(
    [
        ("subject", pa.string()),
        ("device", pa.string()),
        ("stream", pa.string()),
        ("start", _TIME),
        ("end", _TIME),
        ("label", pa.string()),
        ("created", _TIME),
    ]
)
"""The rows of diaries. One with a device says which subject had it then, and one without gives a subject's label."""


class Store:
    """A fleet's tables. Use one Store from one thread.

    `summaries` and `predictions` hold what devices send, and `labels` the rows of diaries. `control` holds releases,
    policies, requests, models and erasures.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.summaries = Table(storage, "summaries", _STORED["summaries"])
        self.predictions = Table(storage, "predictions", _STORED["predictions"])
        self.labels = Table(storage, "labels", _LABELS)
        self.control = Table(storage, "control", _CONTROL)
        self.device_tables: dict[TableName, Table] = {"summaries": self.summaries, "predictions": self.predictions}
        """The tables that batches go to, by the name in a batch's header."""

    def sync(self) -> None:
        """Make everything in a local store survive a power cut, even if it has only just been copied here."""
        for table in (self.summaries, self.predictions, self.labels, self.control):
            if self.storage.folder and table.log.refresh():
                log = f"{table.name}/_delta_log"
                files = [f"{table.name}/{each.name}" for each in table.log.files()]
                entries = [f"{log}/{each.base_name}" for each in self.storage.listing(log)]
                for name in (*files, *entries, log, table.name, ""):
                    with suppress(FileNotFoundError):  # another worker has cleaned it up
                        self.storage.sync(name)

    def definitions(self, version: int | None = None) -> dict[str, Stream]:
        """Return the streams that have summaries at a version, by default the latest, keyed by their stored JSON."""
        texts: set[str] = set()
        for rows in self.summaries.scan(["definition"], version=version):
            texts.update(rows["definition"].unique().dictionary_decode().to_pylist())
        return {text: Stream.model_validate_json(text) for text in sorted(texts)}


@dataclass(frozen=True, slots=True)
class Sender:
    """The device and the batch that a number of consecutive rows came from. Imported rows have no batch."""

    device: str
    rows: int
    epoch: str | None = None
    number: int | None = None
    digest: str | None = None
    wire_bytes: int = 0


def stored_rows(
    table: TableName, rows: pa.Table, stream: Stream, senders: Sequence[Sender], *, held_out: bool = False
) -> pa.Table:
    """Extend rows that have a batch's columns to the store's, so that each can be decoded and traced by itself.

    `senders` cover the rows in order. Each batch's wire bytes are divided evenly among its rows.
    """
    schema, count = _STORED[table], len(rows)
    counts = np.array([each.rows for each in senders])
    owner = np.arange(len(senders)).repeat(counts)
    columns = {name: rows[name] for name in rows.column_names}
    for name in ("device", "epoch", "number", "digest"):
        columns[name] = pa.array([getattr(each, name) for each in senders], schema.field(name).type).take(owner)
    for name, value in (("stream", stream.name), ("received", datetime.now(UTC)), ("held_out", held_out)):
        columns[name] = pa.repeat(value, count)
    columns["definition"] = pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [stream.model_dump_json()])
    columns["subject"] = pc.coalesce(rows["subject"], columns["device"])
    columns["missing"], columns["clipped"] = rows["missing"].fill_null(0), rows["clipped"].fill_null(0)
    share, extra = np.divmod([each.wire_bytes for each in senders], counts)
    columns["wire_bytes"] = share[owner] + (np.arange(count) - (counts.cumsum() - counts)[owner] < extra[owner])
    if table == "summaries":
        texts = rows["resolution"].unique()
        shapes = [(len(stream.channels), *parse_resolution(text).shape(stream)) for text in texts.to_pylist()]
        columns["shape"] = pa.array(shapes, pa.list_(pa.int32())).take(pc.index_in(rows["resolution"], texts))
    return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)
