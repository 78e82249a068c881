"""Reading a batch that anyone may have written, within fixed limits."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mixres_ingest.receive.parquet_limits import MAX_EXPANDED_BYTES, check_expansion
from mixres_ingest.receive.validation import require
from mixres_shared.wire.batch import HEADER_KEY, MAX_BATCH_BYTES, MAX_BATCH_ROWS, SCHEMAS, BatchHeader, TableName
from mixres_shared.wire.message import Invalid

_UNREADABLE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class OpenedBatch:
    header: BatchHeader
    payload: bytes
    reader: pq.ParquetReader


def open_batch(payload: bytes) -> OpenedBatch:
    """Read only the footer, which is enough to know the batch. The caller has checked the digest."""
    require(len(payload) <= MAX_BATCH_BYTES, f"it is over {MAX_BATCH_BYTES:,} bytes")
    try:
        reader = _open(payload)
        header = (reader.metadata.metadata or {}).get(HEADER_KEY.encode(), b"")
    except _UNREADABLE:
        raise Invalid("it is not a Parquet file") from None
    require(header, f"its metadata has no key '{HEADER_KEY}'")
    return OpenedBatch(BatchHeader.from_header(header), payload, reader)


def read_rows(batch: OpenedBatch) -> pa.Table:
    """The columns that the batch has, each of its proper type. Their values are not checked yet."""
    reader, metadata = batch.reader, batch.reader.metadata
    require(1 <= metadata.num_rows <= MAX_BATCH_ROWS, f"a batch holds 1 to {MAX_BATCH_ROWS:,} rows")
    try:
        schema = _proper_schema(reader.schema_arrow, batch.header.table)
        if dictionaries := check_expansion(batch.payload, metadata):
            reader = _open(batch.payload, read_dictionary=dictionaries)
        rows = reader.read_all(use_threads=False)
        require(len(rows) == metadata.num_rows, "its footer miscounts its rows")
        if rows.schema.equals(schema):
            return rows
        rows.validate(full=True)
        chunks = (chunk for column in rows.columns if pa.types.is_dictionary(column.type) for chunk in column.chunks)
        text = sum(pc.sum(pc.binary_length(each.dictionary).take(each.indices)).as_py() or 0 for each in chunks)
        require(text <= MAX_EXPANDED_BYTES, f"its text expands past {MAX_EXPANDED_BYTES:,} bytes")
        return rows.cast(schema)
    except Invalid:
        raise
    except _UNREADABLE:
        raise Invalid("its Parquet data cannot be read, or has nulls where none may be") from None


def _open(payload: bytes, **options: object) -> pq.ParquetReader:
    reader = pq.ParquetReader()  # a ParquetFile takes twice as long to open
    reader.open(pa.BufferReader(payload), thrift_container_size_limit=1000, **options)
    return reader


_seen: dict[str, list[tuple[pa.Schema, pa.Schema]]] = {name: [] for name in SCHEMAS}
"""The schemas that were accepted last, each with its proper form. A fleet sends only a few."""


def _proper_schema(found: pa.Schema, table: TableName) -> pa.Schema:
    for known, proper in _seen[table]:
        if found.equals(known):
            return proper
    wanted = SCHEMAS[table]
    require(len(set(found.names)) == len(found.names), "two of its columns have the same name")
    for each in wanted:
        require(each.nullable or each.name in found.names, f"it lacks the column '{each.name}'")
    for each in found:
        require(each.name in wanted.names, f"it has the unknown column {each.name[:40]!r}")
        proper_type = _plain(wanted.field(each.name).type)
        require(_plain(each.type) == proper_type, f"its column '{each.name}' should hold {proper_type}")
    proper = pa.schema([wanted.field(name) for name in found.names])
    _seen[table] = [(found.remove_metadata(), proper), *_seen[table][:15]]
    return proper


def _plain(kind: pa.DataType) -> pa.DataType:
    """Arrow has several types for what Parquet stores in one way."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(kind.value_type)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) else kind
