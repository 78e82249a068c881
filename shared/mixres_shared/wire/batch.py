"""A batch: rows of summaries or predictions as one lean Parquet file, with its header in the file's metadata."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import Field

from mixres_shared.signal.resolution import Resolution, Summary, parse_resolution
from mixres_shared.stream import Origin, Stream
from mixres_shared.wire.message import Message, add_digest

TableName = Literal["summaries", "predictions"]
HEADER_KEY = "mixres"
MAX_BATCH_ROWS = 20_000
MAX_BATCH_VALUES = 2**23
MAX_BATCH_BYTES = 32 * 2**20
BATCH_TARGET_BYTES = 110_000
"""A device seals a batch at about this size, so that it nearly always fits one message."""
BATCH_DELAY_SECONDS = 300

_PAGE_BYTES = 240_000
"""zstd sizes its tables by its input: at level 19, 5 MB for a page under 256 KiB and 30 MB for one of 1 MiB."""
_COUNTERS = ("start", "time")
_LISTS = ("steps", "offsets", "codes")


def _required(name: str, kind: pa.DataType) -> pa.Field:
    return pa.field(name, kind, nullable=False)


def _required_list(name: str, kind: pa.DataType) -> pa.Field:
    return _required(name, pa.list_(_required("element", kind)))


_WINDOW_COLUMNS = [
    _required("recording", pa.int64()),
    _required("start", pa.int64()),
    _required("length", pa.int32()),
    pa.field("time", pa.timestamp("us", "UTC")),
    pa.field("subject", pa.string()),
    pa.field("label", pa.string()),
    pa.field("fields", pa.string()),
    pa.field("missing", pa.int32()),
    pa.field("clipped", pa.int32()),
    _required("resolution", pa.string()),
]
SCHEMAS: dict[TableName, pa.Schema] = {
    "summaries": pa.schema(
        [
            *_WINDOW_COLUMNS,
            _required_list("steps", pa.float64()),
            _required_list("offsets", pa.int64()),
            _required_list("codes", pa.int32()),
        ]
    ),
    "predictions": pa.schema(
        [
            *_WINDOW_COLUMNS,
            _required("release", pa.int64()),
            _required("prediction", pa.string()),
            _required("confidence", pa.float32()),
        ]
    ),
}


@dataclass(frozen=True, slots=True)
class Prediction:
    origin: Origin
    resolution: Resolution
    release: int
    label: str
    confidence: float


def summary_rows(summaries: Sequence[Summary]) -> pa.RecordBatch:
    quantised = [summary.quantised for summary in summaries]
    lists = {
        "steps": _list_column([each.steps for each in quantised]),
        "offsets": _list_column([each.offsets for each in quantised]),
        "codes": _list_column([each.codes for each in quantised]),
    }
    return pa.RecordBatch.from_pydict(_window_columns(summaries) | lists, SCHEMAS["summaries"])


def prediction_rows(predictions: Sequence[Prediction]) -> pa.RecordBatch:
    answers = {
        "release": [each.release for each in predictions],
        "prediction": [each.label for each in predictions],
        "confidence": [each.confidence for each in predictions],
    }
    return pa.RecordBatch.from_pydict(_window_columns(predictions) | answers, SCHEMAS["predictions"])


def _window_columns(items: Sequence[Summary] | Sequence[Prediction]) -> dict[str, Any]:
    origins = [item.origin for item in items]
    return {
        "recording": [each.recording for each in origins],
        "start": [each.start for each in origins],
        "length": [each.length for each in origins],
        "time": [each.time_us for each in origins],
        "subject": [each.subject for each in origins],
        "label": [each.label for each in origins],
        "fields": [json.dumps(each.fields, separators=(",", ":")) if each.fields else None for each in origins],
        "missing": [each.missing or None for each in origins],
        "clipped": [each.clipped or None for each in origins],
        "resolution": [str(item.resolution) for item in items],
    }


def _list_column(arrays: Sequence[NDArray[Any]]) -> pa.ListArray:
    ends = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
    values = pa.array(np.concatenate(arrays))
    return pa.ListArray.from_arrays(ends, values, pa.list_(_required("element", values.type)))


class BatchHeader(Message):
    table: TableName
    epoch: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    number: int = Field(ge=0, lt=2**63)
    stream: Stream


def encode_batch(header: BatchHeader, rows: pa.Table) -> bytes:
    """The same rows always give the same bytes. Columns that hold nothing are left out."""
    rows = rows.select([name for name in rows.column_names if rows[name].null_count < len(rows)]).combine_chunks()
    encodings = {name: "DELTA_BINARY_PACKED" for name in _COUNTERS if name in rows.column_names}
    encodings["length"], level = "BYTE_STREAM_SPLIT", 19
    if header.table == "summaries":
        encodings |= {f"{name}.list.element": "BYTE_STREAM_SPLIT" for name in _LISTS}
        encodings["codes.list.element"], level = _entropy_coding(rows)
    file = io.BytesIO()
    with pq.ParquetWriter(
        file,
        rows.schema,
        compression="zstd",
        compression_level=level,
        column_encoding=encodings,
        data_page_size=_PAGE_BYTES,
        use_dictionary=False,
        write_statistics=False,
        store_schema=False,
    ) as writer:
        writer.write_table(rows)
        writer.add_key_value_metadata({HEADER_KEY: header.header()})
    return add_digest(file.getvalue())


def _entropy_coding(summaries: pa.Table) -> tuple[str, int]:
    """Choose Parquet's encoding for a batch's codes, and zstd's level.

    Small codes leave three bytes in four empty, and zstd packs the fourth near its entropy. Large ones come from
    finely sampled signals, where differences pack better if neighbours are alike, and hard searching gains little.
    """
    codes = summaries["codes"].chunk(0)  # not flattened, as that would load pyarrow.compute, which takes 9 MB
    largest = np.asarray(codes.values)[codes.offsets[0].as_py() : codes.offsets[-1].as_py()].max(initial=0)
    if largest >= 64 and parse_resolution(summaries["resolution"][0].as_py()).quantiser.has_smooth_codes:
        return "DELTA_BINARY_PACKED", 3
    return "BYTE_STREAM_SPLIT", 19
