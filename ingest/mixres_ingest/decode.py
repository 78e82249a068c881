"""Reading a batch that anyone may have written. Nothing is stored that a dataset could not decode."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import MAX_TEXT_LENGTH, Stream
from mixres_shared.wire.batch import HEADER_KEY, MAX_BATCH_BYTES, MAX_BATCH_ROWS, MAX_BATCH_VALUES, BatchHeader
from mixres_shared.wire.message import Invalid
from mixres_shared.wire.rows import SCHEMAS

_MAX_FIELDS_LENGTH = 16_384
_MAX_RESOLUTIONS = 64
_LARGEST_VALUE = float(np.finfo(np.float32).max)
_LATEST_TIME_US = 253_402_300_800 * 10**6


@dataclass(frozen=True)
class OpenedBatch:
    header: BatchHeader
    file: pq.ParquetFile


def open_batch(payload: bytes) -> OpenedBatch:
    """Read only the footer, which is enough to know the batch. The caller has checked the digest."""
    if len(payload) > MAX_BATCH_BYTES:
        raise Invalid(f"it is over {MAX_BATCH_BYTES:,} bytes")
    try:
        file = pq.ParquetFile(pa.BufferReader(payload), thrift_container_size_limit=1000)
    except (pa.ArrowException, OSError, ValueError):
        raise Invalid("it is not a Parquet file") from None
    header = (file.metadata.metadata or {}).get(HEADER_KEY.encode())
    if header is None:
        raise Invalid(f"its metadata has no key '{HEADER_KEY}'")
    return OpenedBatch(BatchHeader.from_header(header), file)


def read_rows(batch: OpenedBatch) -> pa.Table:
    """The batch's rows, checked, with every column of its table."""
    schema = SCHEMAS[batch.header.table]
    try:
        _check_columns(batch.file.schema_arrow, schema)
        _check_size(batch.file.metadata)
        found = batch.file.read(use_threads=False)
        found.validate(full=True)
        _require(len(found) == batch.file.metadata.num_rows, "its footer miscounts its rows")
        columns = [
            found[each.name] if each.name in found.column_names else pa.nulls(len(found), each.type) for each in schema
        ]
        for column, each in zip(columns, schema, strict=True):
            nested = pc.list_flatten(column).null_count if pa.types.is_list(each.type) else 0
            _require(each.nullable or not (column.null_count or nested), f"its column '{each.name}' has nulls")
        rows = pa.Table.from_arrays(columns, schema=schema).combine_chunks()
    except Invalid:
        raise
    except (pa.ArrowException, OSError, ValueError):
        raise Invalid("its Parquet data cannot be read") from None
    _check_windows(rows, batch.header.stream)
    sizes = _summary_sizes(rows["resolution"], batch.header.stream)
    if batch.header.table == "summaries":
        _check_summaries(rows, sizes, len(batch.header.stream.channels))
    else:
        _require(_within(rows["confidence"], 0, 1), "a confidence is not between 0 and 1")
        _require(_within(pc.utf8_length(rows["prediction"]), 1, MAX_TEXT_LENGTH), "a prediction is empty or too long")
    return rows


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def _within(column: pa.ChunkedArray, low: float, high: float) -> bool:
    values = column.drop_null().to_numpy()
    return bool(((values >= low) & (values <= high)).all())


def _check_columns(found: pa.Schema, schema: pa.Schema) -> None:
    _require(len(set(found.names)) == len(found.names), "two of its columns have the same name")
    for each in schema:
        _require(each.nullable or each.name in found.names, f"it lacks the column '{each.name}'")
    for each in found:
        _require(each.name in schema.names, f"it has the unknown column {each.name[:40]!r}")
        given, wanted = each.type, schema.field(each.name).type
        if pa.types.is_list(given) and pa.types.is_list(wanted):
            given, wanted = given.value_type, wanted.value_type
        _require(given == wanted, f"its column '{each.name}' should hold {wanted}")


def _check_size(metadata: pq.FileMetaData) -> None:
    _require(1 <= metadata.num_rows <= MAX_BATCH_ROWS, f"a batch holds 1 to {MAX_BATCH_ROWS:,} rows")
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    columns = [group.column(index) for group in groups for index in range(group.num_columns)]
    _require(
        sum(column.num_values for column in columns) <= MAX_BATCH_VALUES
        and sum(column.total_uncompressed_size for column in columns) <= 8 * MAX_BATCH_VALUES,
        f"it expands to over {MAX_BATCH_VALUES:,} values",
    )


def _check_windows(rows: pa.Table, stream: Stream) -> None:
    _require(_within(rows["start"], 0, 2**62), "a window starts before its recording")
    _require(_within(rows["length"], 1, math.prod(stream.shape)), "a length does not fit the stream's window")
    _require(_within(rows["time"].cast(pa.int64()), 0, _LATEST_TIME_US), "a time is not between 1970 and 9999")
    for name in ("missing", "clipped"):
        _require(_within(rows[name], 0, 2**31), f"a count of {name} values is negative")
    for name, most in (("subject", MAX_TEXT_LENGTH), ("label", MAX_TEXT_LENGTH), ("fields", _MAX_FIELDS_LENGTH)):
        _require(_within(pc.utf8_length(rows[name]), 1, most), f"a {name} is not 1 to {most} characters long")
    for text in rows["fields"].unique().drop_null().to_pylist():
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        is_flat = isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values())
        _require(is_flat, "`fields` is not a JSON object of strings")


def _summary_sizes(resolutions: pa.ChunkedArray, stream: Stream) -> np.typing.NDArray[np.int64]:
    """For each row, how many values one channel has at its resolution."""
    texts = resolutions.unique()
    _require(len(texts) <= _MAX_RESOLUTIONS, f"it mixes over {_MAX_RESOLUTIONS} resolutions")
    sizes = []
    for text in texts.to_pylist():
        try:
            resolution = parse_resolution(text[:MAX_TEXT_LENGTH])
            sizes.append(math.prod(resolution.shape(stream)))
        except MixresError as error:
            raise Invalid(str(error)) from None
        _require(str(resolution) == text, f"the resolution {text[:80]!r} is not in its filled-in form")
    by_row: np.typing.NDArray[np.int64] = np.array(sizes)[pc.index_in(resolutions, texts).to_numpy()]
    return by_row


def _check_summaries(rows: pa.Table, sizes: np.typing.NDArray[np.int64], channels: int) -> None:
    for name, wanted in (("steps", channels), ("offsets", channels), ("codes", channels * sizes)):
        is_right = (pc.list_value_length(rows[name]).to_numpy() == wanted).all()
        _require(is_right, f"the number of {name} does not fit the stream and the resolution")
    steps, offsets, codes = (pc.list_flatten(rows[name]).to_numpy() for name in ("steps", "offsets", "codes"))
    _require(((steps > 0) & (steps < _LARGEST_VALUE)).all(), "a step is not a positive number")
    firsts = np.cumsum(sizes.repeat(channels)) - sizes.repeat(channels)
    for extreme in (np.minimum, np.maximum):
        levels = np.abs(offsets.astype(np.float64) + extreme.reduceat(codes, firsts))
        _require(((levels < 2.0**63) & (levels * steps < _LARGEST_VALUE)).all(), "a value is out of range")
