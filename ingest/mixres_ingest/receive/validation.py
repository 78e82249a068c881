"""Checking batches' values. Nothing is stored that a dataset could not decode."""

import json
import math

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store.erasures import ERASED
from mixres_ingest.store.store import IMPORTED
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.quantiser import LARGEST_VALUE, Quantised
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import MAX_TEXT_LENGTH, Stream
from mixres_shared.wire.batch import SCHEMAS, TableName
from mixres_shared.wire.message import Invalid

_MAX_FIELDS_LENGTH = 16_384
_MAX_RESOLUTIONS = 64
_LISTS = ["steps", "offsets", "codes"]
_LATEST_TIME_US = 253_402_300_800 * 10**6 - 1


def check_rows(found: pa.Table, table: TableName, stream: Stream) -> pa.Table:
    """The rows of one batch or of many alike, with every column of their table. Raises Invalid."""
    schema, found = SCHEMAS[table], found.combine_chunks()
    try:
        found.validate(full=True)
    except pa.ArrowException:
        raise Invalid("its text is not UTF-8, or its columns are inconsistent") from None
    columns = [
        found[each.name] if each.name in found.column_names else pa.nulls(len(found), each.type) for each in schema
    ]
    rows = pa.Table.from_arrays(columns, schema=schema)
    for column, each in zip(rows.columns, schema, strict=True):
        nested = pc.list_flatten(column).null_count if pa.types.is_list(each.type) else 0
        require(each.nullable or not (column.null_count or nested), f"its column '{each.name}' has nulls")
    _check_windows(rows, stream)
    resolutions = _resolutions(rows["resolution"], stream)
    if table == "summaries":
        for each in resolutions:
            own = rows.select(_LISTS).filter(pc.equal(rows["resolution"], str(each))) if resolutions[1:] else rows
            _check_summaries(own, each, stream)
    else:
        require(_within(rows["confidence"], 0, 1), "a confidence is not between 0 and 1")
        require(_within(pc.utf8_length(rows["prediction"]), 1, MAX_TEXT_LENGTH), "a prediction is empty or too long")
    return rows


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def _within(column: pa.ChunkedArray, low: float, high: float) -> bool:
    if column.null_count == len(column):
        return True
    values = column.drop_null().to_numpy()
    return bool(low <= values.min() and values.max() <= high)


def _check_windows(rows: pa.Table, stream: Stream) -> None:
    require(_within(rows["start"], 0, 2**62), "a window starts before its recording")
    require(_within(rows["length"], 1, math.prod(stream.shape)), "a length does not fit the stream's window")
    require(_within(rows["time"].cast(pa.int64()), 0, _LATEST_TIME_US), "a time is not between 1970 and 9999")
    for name in ("missing", "clipped"):
        require(_within(rows[name], 0, 2**31), f"a count of {name} values is negative")
    for name, most in (("subject", MAX_TEXT_LENGTH), ("label", MAX_TEXT_LENGTH), ("fields", _MAX_FIELDS_LENGTH)):
        require(_within(pc.utf8_length(rows[name]), 1, most), f"a {name} is not 1 to {most} characters long")
    require(
        not {ERASED, IMPORTED} & set(rows["subject"].unique().to_pylist()), "a subject has a name that ingest reserves"
    )
    for text in rows["fields"].unique().drop_null().to_pylist():
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        is_flat = isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values())
        require(is_flat, "`fields` is not a JSON object of strings")


def _resolutions(column: pa.ChunkedArray, stream: Stream) -> list[Resolution]:
    texts = column.unique().to_pylist()
    require(len(texts) <= _MAX_RESOLUTIONS, f"it mixes over {_MAX_RESOLUTIONS} resolutions")
    found = []
    for text in texts:
        try:
            found.append(parse_resolution(text[:MAX_TEXT_LENGTH]))
            found[-1].shape(stream)
        except MixresError as error:
            raise Invalid(str(error)) from None
        require(str(found[-1]) == text, f"the resolution {text[:80]!r} is not in its filled-in form")
    return found


def _check_summaries(rows: pa.Table, resolution: Resolution, stream: Stream) -> None:
    counts = {name: pc.list_value_length(rows[name]).to_numpy() for name in _LISTS}
    for name in ("steps", "offsets"):
        is_right = (counts[name] == len(stream.channels)).all()
        require(is_right, f"the number of {name} does not fit the stream and the resolution")
    windows = Quantised(*(pc.list_flatten(rows[name]).to_numpy() for name in _LISTS))
    require(((windows.steps > 0) & (windows.steps < LARGEST_VALUE)).all(), "a step is not a positive number")
    shape, floor = resolution.shape(stream), resolution.method.floor
    if fault := resolution.quantiser.find_fault(windows, counts["codes"], shape, floor):
        raise Invalid(fault)
