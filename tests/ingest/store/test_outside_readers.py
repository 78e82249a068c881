import duckdb
import polars
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, QueryBuilder

from making import batch

NOON = 1706702400


def test_every_reader_finds_the_same_rows_by_version_device_and_time(fleet, deliver, open_store):
    deliver(batch(0, at=NOON), batch(1, at=NOON))
    table = open_store().summaries
    assert table.rewrite(table.log.files(), sort=True)
    deliver(batch(2, at=NOON + 0.0007), batch(3), device="other")
    path = str(fleet.folder / "store/summaries")
    delta, last = DeltaTable(path), pa.scalar(round((NOON + 8 * 2.56 + 0.0007) * 1e6), pa.timestamp("us", "UTC"))
    cases = [
        ("version > 1", pc.field("version") > 1, polars.col("version") > 1, 9),
        ("version > 4", pc.field("version") > 4, polars.col("version") > 4, 3),
        ("device = 'other'", pc.field("device") == "other", polars.col("device") == "other", 6),
        (f"time >= '{last}'", pc.field("time") >= last, polars.col("time") >= last.as_py(), 1),
        ("time IS NULL", pc.field("time").is_null(), polars.col("time").is_null(), 3),
    ]
    for text, in_arrow, in_polars, expected in cases:
        query = f"SELECT count(*) FROM summaries WHERE {text}"
        counts = [
            delta.to_pyarrow_dataset().count_rows(in_arrow),
            pa.table(QueryBuilder().register("summaries", delta).execute(query).read_all())[0][0].as_py(),
            duckdb.read_parquet(delta.file_uris()).query("summaries", query).fetchall()[0][0],
            polars.scan_delta(path).filter(in_polars).collect().height,
        ]
        assert counts == [expected] * 4, text
