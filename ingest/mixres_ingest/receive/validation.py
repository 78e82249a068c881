"""Reading and checking a batch that anyone may have written, within fixed limits of time and memory.

There are three steps, and each raises Invalid with a reason for the receipt. `open_batch` reads the footer, which is
enough to recognise a repeat. `read_rows` reads the columns and unpacks them. `check_rows` checks their values, so that
nothing is stored that a dataset could not decode.
"""

import json
import math
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mixres_ingest.receive.parquet_limits import MAX_EXPANDED_BYTES, check_expansion
from mixres_ingest.store.erasures import ERASED
from mixres_ingest.store.store import IMPORTED
from mixres_shared.annotation import LABEL, MAX_TAGS, SUBJECT, Source
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.quantiser import LARGEST_VALUE, Quantised
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import MAX_TEXT_LENGTH, Stream
from mixres_shared.wire.batch import (
    HEADER_KEY,
    MAX_BATCH_BYTES,
    MAX_BATCH_ROWS,
    SCHEMAS,
    BatchHeader,
    TableName,
    schema_of,
)
from mixres_shared.wire.folding import unfold
from mixres_shared.wire.message import Invalid
from mixres_shared.wire.packing import unpack_rows

_MAX_FIELDS_LENGTH = 16_384
_MAX_RESOLUTIONS = 64
_LISTS = ["steps", "offsets", "codes"]
_LATEST_TIME_US = 253_402_300_800 * 10**6 - 1
_UNREADABLE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)
_accepted_schemas: dict[str, list[tuple[pa.Schema, pa.Schema]]] = {name: [] for name in SCHEMAS}
"""For each table, the last schemas that were accepted, with their proper forms. A fleet sends only a few."""


@dataclass(frozen=True)
class OpenedBatch:
    """A batch whose header and Parquet footer have been read, but none of its rows."""

    header: BatchHeader
    payload: bytes
    reader: pq.ParquetReader


def open_batch(payload: bytes) -> OpenedBatch:
    """Read a batch's footer and the header in it. The caller has already checked the payload's digest."""
    _require(len(payload) <= MAX_BATCH_BYTES, f"it is over {MAX_BATCH_BYTES:,} bytes")
    try:
        reader = _open(payload)
        header = (reader.metadata.metadata or {}).get(HEADER_KEY.encode(), b"")
    except _UNREADABLE:
        raise Invalid("it is not a Parquet file") from None
    _require(header, f"its metadata has no key '{HEADER_KEY}'")
    return OpenedBatch(BatchHeader.from_header(header), payload, reader)


def read_rows(batch: OpenedBatch) -> pa.Table:
    """Read a batch's rows, and unpack them if they are packed. Their values are not checked yet."""
    return unpack_rows(read_columns(batch), batch.header.stream)


def read_columns(batch: OpenedBatch) -> pa.Table:
    """Read the columns that a batch has, in its file or folded in its header, each with its proper type."""
    wanted = schema_of(batch.header.table, (rows := _read_file(batch)).column_names)
    names = (rows := unfold(rows, batch.header.runs, wanted)).column_names
    for each in wanted:
        _require(each.nullable or each.name in names, f"it lacks the column '{each.name}'")
    return rows


def _read_file(batch: OpenedBatch) -> pa.Table:
    reader, metadata = batch.reader, batch.reader.metadata
    _require(1 <= metadata.num_rows <= MAX_BATCH_ROWS, f"a batch holds 1 to {MAX_BATCH_ROWS:,} rows")
    try:
        schema = _check_schema(reader.schema_arrow, batch.header.table)
        if dictionaries := check_expansion(batch.payload, metadata):
            reader = _open(batch.payload, read_dictionary=dictionaries)
        rows = reader.read_all(use_threads=False)
        _require(len(rows) == metadata.num_rows, "its footer miscounts its rows")
        if rows.schema.equals(schema):
            return rows
        rows.validate(full=True)
        chunks = (chunk for column in rows.columns if pa.types.is_dictionary(column.type) for chunk in column.chunks)
        text = sum(pc.sum(pc.binary_length(each.dictionary).take(each.indices)).as_py() or 0 for each in chunks)
        _require(text <= MAX_EXPANDED_BYTES, f"its text expands past {MAX_EXPANDED_BYTES:,} bytes")
        return rows.cast(schema)
    except Invalid:
        raise
    except _UNREADABLE:
        raise Invalid("its Parquet data cannot be read, or has nulls where none may be") from None


def check_rows(found: pa.Table, table: TableName, stream: Stream) -> pa.Table:
    """Check the values of one batch, or of several that share a stream and columns.

    Returns the rows with every column of their table. An optional column that they left out is all nulls, except that
    an annotation's `target` and `source` get their defaults.
    """
    schema, found = SCHEMAS[table], found.combine_chunks()
    try:
        found.validate(full=True)
    except pa.ArrowException:
        raise Invalid("its text is not UTF-8, or its columns are inconsistent") from None
    given = dict(zip(found.column_names, found.columns, strict=True))
    columns = [given[each.name] if each.name in given else pa.nulls(len(found), each.type) for each in schema]
    rows = pa.Table.from_arrays(columns, schema=schema)
    for column, each in zip(rows.columns, schema, strict=True):
        nested = pc.list_flatten(column).null_count if pa.types.is_list(each.type) else 0
        _require(each.nullable or not (column.null_count or nested), f"its column '{each.name}' has nulls")
    _check_spans(rows)
    if table == "annotations":
        rows = _with_defaults(rows)
        _check_annotations(rows)
        return rows
    _check_windows(rows, stream)
    resolutions = _check_resolutions(rows["resolution"], stream)
    if table == "summaries":
        for each in resolutions:
            own = rows.select(_LISTS).filter(pc.equal(rows["resolution"], str(each))) if resolutions[1:] else rows
            check_summaries(own, each, stream)
    else:
        _require(_within(rows["confidence"], 0, 1), "a confidence is not between 0 and 1")
        _require(_within(pc.utf8_length(rows["prediction"]), 1, MAX_TEXT_LENGTH), "a prediction is empty or too long")
    return rows


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def _open(payload: bytes, **options: object) -> pq.ParquetReader:
    reader = pq.ParquetReader()  # a ParquetFile takes twice as long to open
    reader.open(pa.BufferReader(payload), thrift_container_size_limit=1000, **options)
    return reader


def _check_schema(found: pa.Schema, table: TableName) -> pa.Schema:
    """Check a batch's columns against its table's, and return them with the table's own types."""
    for known, proper in _accepted_schemas[table]:
        if found.equals(known):
            return proper
    wanted = schema_of(table, found.names)
    _require(len(set(found.names)) == len(found.names), "two of its columns have the same name")
    for each in found:
        _require(each.name in wanted.names, f"it has the unknown column {each.name[:40]!r}")
        proper_type = _plain_type(wanted.field(each.name).type)
        _require(_plain_type(each.type) == proper_type, f"its column '{each.name}' should hold {proper_type}")
    proper = pa.schema([wanted.field(name) for name in found.names])
    _accepted_schemas[table] = [(found.remove_metadata(), proper), *_accepted_schemas[table][:15]]
    return proper


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the simplest of the Arrow types that Parquet stores in the same way as this one."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(kind.value_type)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    return pa.string() if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) else kind


def _within(column: pa.ChunkedArray, low: float, high: float) -> bool:
    """Return whether every value that is not null lies from `low` to `high`, both included."""
    if column.null_count == len(column):
        return True
    values = column.drop_null().to_numpy()
    return bool(low <= values.min() and values.max() <= high)


def _check_spans(rows: pa.Table) -> None:
    """Check the columns that every batch has, which say where a row lies and whose it is."""
    _require(_within(rows["start"], 0, 2**61), "a window starts before its recording")
    _require(_within(rows["time"].cast(pa.int64()), 0, _LATEST_TIME_US), "a time is not between 1970 and 9999")
    for name in ("subject", "label"):
        _check_text(rows[name], name)
    subjects = rows["subject"].unique().to_pylist()
    _require(ERASED not in subjects and IMPORTED not in subjects, "a subject has a name that ingest reserves")


def _check_text(column: pa.ChunkedArray, name: str, most: int = MAX_TEXT_LENGTH) -> None:
    _require(_within(pc.utf8_length(column), 1, most), f"a {name} is not 1 to {most} characters long")


def _with_defaults(annotations: pa.Table) -> pa.Table:
    """Fill in each missing target and source. An annotation that names a release is a model's."""
    sources = pc.if_else(pc.is_valid(annotations["release"]), "model", "person")
    for name, default in (("target", LABEL), ("source", sources)):
        filled = pc.coalesce(annotations[name], default)
        annotations = annotations.set_column(annotations.column_names.index(name), name, filled)
    return annotations


def _check_annotations(rows: pa.Table) -> None:
    """Check that each annotation has a target and a source, and at most one value."""
    _require(_within(rows["length"], 0, 2**60), "a span has a negative length, or an endless one")
    tags = pc.list_flatten(rows["tags"])
    for name, column in (("target", rows["target"]), ("tag", tags), ("resolution", rows["resolution"])):
        _check_text(column, name)
    _require(not tags.null_count, "a tag is null")
    _require(_within(pc.list_value_length(rows["tags"]), 0, MAX_TAGS), f"a span has over {MAX_TAGS} tags")
    _require(SUBJECT not in rows["target"].unique().to_pylist(), f"only a diary may set the target '{SUBJECT}'")
    _require({*rows["source"].unique().to_pylist()} <= {*get_args(Source)}, "a source is not diary, person or model")
    values = sum(pc.is_valid(rows[name]).to_numpy().astype(int) for name in ("label", "tags", "value"))
    _require(np.max(values) <= 1, "a span has more than one of a label, tags and a value")
    _require(_within(rows["value"], -LARGEST_VALUE, LARGEST_VALUE), "a value is not a finite number")
    _require(_within(rows["confidence"], 0, 1), "a confidence is not between 0 and 1")


def _check_windows(rows: pa.Table, stream: Stream) -> None:
    """Check the columns that describe a window."""
    _require(_within(rows["length"], 1, math.prod(stream.shape)), "a length does not fit the stream's window")
    for name in ("missing", "clipped"):
        _require(_within(rows[name], 0, 2**31), f"a count of {name} values is negative")
    _check_text(rows["fields"], "fields", _MAX_FIELDS_LENGTH)
    for text in rows["fields"].unique().drop_null().to_pylist():
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        is_flat = isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values())
        _require(is_flat, "`fields` is not a JSON object of strings")


def _check_resolutions(column: pa.ChunkedArray, stream: Stream) -> list[Resolution]:
    """Return the column's distinct resolutions. Each must fit the stream, and have its defaults filled in."""
    texts = column.unique().to_pylist()
    _require(len(texts) <= _MAX_RESOLUTIONS, f"it mixes over {_MAX_RESOLUTIONS} resolutions")
    found = []
    for text in texts:
        try:
            found.append(parse_resolution(text[:MAX_TEXT_LENGTH]))
            found[-1].shape(stream)
        except MixresError as error:
            raise Invalid(str(error)) from None
        _require(str(found[-1]) == text, f"the resolution {text[:80]!r} is not in its filled-in form")
    return found


def check_summaries(rows: pa.Table, resolution: Resolution, stream: Stream) -> None:
    """Check that summaries of one resolution have steps, offsets and codes that its quantiser can decode."""
    counts = {name: pc.list_value_length(rows[name]).to_numpy() for name in _LISTS}
    for name in ("steps", "offsets"):
        is_right = (counts[name] == len(stream.channels)).all()
        _require(is_right, f"the number of {name} does not fit the stream and the resolution")
    windows = Quantised(*(pc.list_flatten(rows[name]).to_numpy() for name in _LISTS))
    _require(((windows.steps > 0) & (windows.steps < LARGEST_VALUE)).all(), "a step is not a positive number")
    shape, floor = resolution.shape(stream), resolution.method.floor
    if fault := resolution.quantiser.find_fault(windows, counts["codes"], shape, floor):
        raise Invalid(fault)
