"""Folded columns, which a batch's header holds as runs. A column costs a Parquet file over 100 bytes, however dull.

A run is a count and a value. One with a third number is of integers that rise by so much from row to row:

>>> import pyarrow as pa
>>> fold(pa.table({"start": [0, 128, 256], "label": ["sit", "sit", "walk"], "value": [0.1, 0.2, 0.3]}))[1]
{'start': [(3, 0, 128)], 'label': [(2, 'sit'), (1, 'walk')]}
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import pyarrow as pa
from pydantic import Field, StrictFloat, StrictInt

from mixres_shared.stream import Text
from mixres_shared.wire.message import Invalid

_MOST_RUNS, _MOST_COLUMNS = 32, 16
_MOST_BYTES = 220
"""A column whose runs would take more than this is cheaper as it is. No value may, which bounds what runs expand to."""
_RISING = ("start", "time")
_PYTHON_TYPES: dict[pa.DataType, type | tuple[type, ...]] = {pa.string(): str}
_PYTHON_TYPES |= dict.fromkeys((pa.float32(), pa.float64()), (int, float))
_Count = Annotated[int, Field(ge=1)]
_Run = tuple[_Count, StrictInt | StrictFloat | Text | None] | tuple[_Count, StrictInt, StrictInt]
Runs = Annotated[dict[str, Annotated[list[_Run], Field(max_length=_MOST_RUNS)]], Field(max_length=_MOST_COLUMNS)]


def fold(rows: pa.Table) -> tuple[pa.Table, Runs]:
    """Take the columns that have few runs out of a table, and return the rest and those runs.

    One column always stays, since it is what tells the number of rows.
    """
    folded = {}
    for name in rows.column_names:
        column = rows[name].chunk(0)
        if pa.types.is_primitive(column.type) or pa.types.is_string(column.type):
            values = (column.view(pa.int64()) if pa.types.is_timestamp(column.type) else column).to_pylist()
            runs = list(islice(_runs(values, rises=name in _RISING), _MOST_RUNS + 1))
            if len(runs) <= _MOST_RUNS and len(json.dumps(runs, separators=(",", ":"))) <= _MOST_BYTES:
                folded[name] = runs
    if len(folded) == rows.num_columns:
        folded.popitem()
    return rows.drop_columns(list(folded)), folded


def unfold(rows: pa.Table, folded: Runs, schema: pa.Schema) -> pa.Table:
    """Return a batch's rows with its folded columns, whose types `schema` has. Raises Invalid if they do not fit."""
    for name, runs in folded.items():
        if name in rows.column_names or name not in schema.names or sum(each[0] for each in runs) != len(rows):
            raise Invalid(f"its runs of {name[:40]!r} are of no missing column, or do not cover its rows")
        field, values = schema.field(name), list[object]()
        kind = _PYTHON_TYPES.get(field.type, int if pa.types.is_primitive(field.type) else type(None))
        if not all(
            each[1] is None or (isinstance(each[1], kind) and len(str(each[1]).encode()) <= _MOST_BYTES)
            for each in runs
        ):
            raise Invalid(f"its runs of '{name}' should hold {field.type}, of {_MOST_BYTES} bytes at most")
        for run in runs:
            values += range(run[1], run[1] + run[0] * run[2], run[2]) if len(run) == 3 and run[2] else [run[1]] * run[0]
        try:
            rows = rows.append_column(field, pa.array(values, field.type))
        except (pa.ArrowException, OverflowError, TypeError):
            raise Invalid(f"its runs of '{name}' should hold {field.type}") from None
    return rows


def _runs(values: list[Any], *, rises: bool) -> Iterator[_Run]:
    """Yield the longest runs from the first value on."""
    first = 0
    while first < len(values):
        end, value = first + 1, values[first]
        step = values[end] - value if rises and end < len(values) and None not in (value, values[end]) else 0
        while end < len(values) and values[end] == (value + step * (end - first) if step else value):
            end += 1
        yield (end - first, value, step) if step else (end - first, value)
        first = end
