"""What rows cost on the wire, found by encoding them as a device does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mixres_shared.signal.resolution import Summary
from mixres_shared.stream import Stream
from mixres_shared.wire.batch import BatchHeader, Prediction, TableName, encode_batch, prediction_rows, summary_rows


class Cost(NamedTuple):
    row_bytes: float
    batch_bytes: float
    """What a batch takes whatever it holds: Parquet's footer, and the header."""


def summary_cost(summaries: Sequence[Summary], stream: Stream) -> Cost:
    """Of these in one batch."""
    first = summaries[0]
    blank = replace(first, quantised=first.quantised._replace(codes=np.zeros(1, np.int32)))
    return _cost("summaries", summary_rows(summaries), summary_rows([blank]), stream)


def prediction_cost(predictions: Sequence[Prediction], stream: Stream) -> Cost:
    return _cost("predictions", prediction_rows(predictions), prediction_rows(predictions[:1]), stream)


def _cost(table: TableName, rows: pa.RecordBatch, least: pa.RecordBatch, stream: Stream) -> Cost:
    header = BatchHeader(table=table, epoch="0123456789abcdef", number=100, stream=stream)
    size, overhead = (len(encode_batch(header, pa.table(each))) for each in (rows, least))
    return Cost(max(0, size - overhead) / len(rows), overhead)
