"""A batch: one lean Parquet file, with its header in the file's key-value metadata."""

import io
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from mixres_shared.stream import Stream
from mixres_shared.wire.message import Message, add_digest
from mixres_shared.wire.rows import TableName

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
        # Small codes leave three bytes in four empty, and zstd packs the fourth near its entropy. Large ones
        # come from finely sampled signals, where neighbours are alike and hard searching gains little; but
        # neighbouring cosine coefficients are not alike.
        codes = rows["codes"].chunk(0)  # not flattened, as that would load pyarrow.compute, which takes 9 MB
        largest = np.asarray(codes.values)[codes.offsets[0].as_py() : codes.offsets[-1].as_py()].max(initial=0)
        if largest >= 64 and "@dct" not in rows["resolution"][0].as_py():
            encodings["codes.list.element"], level = "DELTA_BINARY_PACKED", 3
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
