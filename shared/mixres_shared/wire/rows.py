"""The columns of batches, and how summaries and predictions become rows of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixres_shared.signal.resolution import Resolution, Summary
from mixres_shared.stream import Origin

TableName = Literal["summaries", "predictions"]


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
