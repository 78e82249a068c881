"""Parquet tables, a batch of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyarrow import parquet, types

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import check_width
from mixres_shared.recordings.recording import ReadOptions, Recording
from mixres_shared.recordings.table.cells import column_kind, parse_number
from mixres_shared.recordings.table.columns import Chunk, Column, Table, with_names_as_text
from mixres_shared.recordings.table.names import unit_in
from mixres_shared.recordings.table.table import open_table

_BATCH_CELLS = 1 << 17


def open_parquet(path: Path, options: ReadOptions) -> Recording:
    """Open a Parquet file that has one row for each sample."""
    with _open(path) as file:
        if b'"epoch"' in (file.metadata.metadata or {}).get(b"mixres", b""):
            raise MixresError("it is a batch, not a recording; `ingest import` takes batches, apart from recordings")
        schema = file.schema_arrow
        check_width(len(schema))
        first = next(file.iter_batches(batch_size=100, use_threads=False), None)
    if first is None:
        raise MixresError("the table has no rows of samples")
    columns = [_column(index, field, first.column(index)) for index, field in enumerate(schema)]
    columns = with_names_as_text(columns, options)

    def chunks() -> Iterator[Chunk]:
        with _open(path) as file:
            # One row group at a time: a reader over several keeps what it has already returned.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(_BATCH_CELLS // len(columns), [group], use_threads=False):
                    yield [_values(batch.column(column.index), column) for column in columns]

    metadata = [b": ".join(item).decode(errors="replace")[:4096] for item in (schema.metadata or {}).items()]
    return open_table(path, Table(columns, chunks, metadata), options, [])


def _open(path: Path) -> Any:
    return parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)


def _column(index: int, field: Any, first_values: Any) -> Column:
    name = field.name.strip()
    if types.is_timestamp(field.type) or types.is_duration(field.type) or types.is_time(field.type):
        local = getattr(field.type, "tz", None) is None
        return Column(index, name, field.type.unit, "number", typed_time=True, local=local)
    metadata = field.metadata or {}
    unit = (metadata.get(b"unit") or metadata.get(b"units") or b"").decode(errors="replace") or unit_in(name)
    if types.is_integer(field.type) or types.is_floating(field.type) or types.is_boolean(field.type):
        return Column(index, name, unit, "number")
    return Column(index, name, unit, column_kind(_strings(first_values)))


def _values(array: Any, column: Column) -> NDArray[Any]:
    if column.kind != "number":
        return np.array(_strings(array), dtype=object)
    if column.typed_time:
        array = array.view(f"int{array.type.bit_width}")
    if not types.is_primitive(array.type):  # Decimals, and numbers saved as strings.
        return np.array([parse_number(cell) for cell in _strings(array)], dtype=np.float64)
    return np.array(array.to_numpy(zero_copy_only=False), dtype=np.float64)


def _strings(array: Any) -> list[str]:
    return ["" if value is None else str(value) for value in array.to_pylist()]
