import io
import json

import pyarrow.parquet as pq

from making import EPOCH, batch


def test_a_batch_is_a_plain_parquet_file_with_a_json_header():
    file = pq.ParquetFile(io.BytesIO(batch(7, label="walk")))
    header = json.loads(file.metadata.metadata[b"mixres"])
    assert (header["format"], header["epoch"], header["number"]) == (2, EPOCH, 7)
    assert file.read()["label"].to_pylist() == ["walk"] * 3
    assert "time" not in file.schema_arrow.names
