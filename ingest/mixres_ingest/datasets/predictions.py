"""`ingest export --what predictions|bouts|daily`: what the devices' models have said, as CSV or Parquet."""

import csv
import io
import os
from datetime import datetime, tzinfo
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mixres_ingest.datasets.bouts import bouts, by_window, daily_totals
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.store.storage import FleetLocation, open_storage
from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick
from mixres_shared.recordings.table.zones import find_zone

FORMS = ("predictions", "bouts", "daily")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def read_predictions(store: Store) -> pa.Table:
    """Return every stored prediction, each under the subject who had its device at the time."""
    rows = store.predictions.read(store.predictions.schema.names)
    return rows.set_column(rows.column_names.index("subject"), "subject", Timelines(store.labels).subjects(rows))


def export_predictions(
    fleet: FleetLocation,
    path: str | os.PathLike[str],
    *,
    what: str = "bouts",
    min_confidence: float = 0.0,
    timezone: str | None = None,
    stream: str | None = None,
    selection: Selection | None = None,
) -> int:
    """Write what a `Fleet`'s devices have predicted to a new .csv or .parquet file, and return the number of rows.

    `what` is "predictions" for a row a window, "bouts" for runs of one label, or "daily" for each day's totals. A
    prediction below `min_confidence` counts as "unknown". Days are those of `timezone`, by default UTC. A selection's
    labels are the predicted ones.

    >>> from mixres_ingest import Fleet, export_predictions
    >>> export_predictions(Fleet("fleet"), "bouts.csv", what="bouts", min_confidence=0.6)
    2
    """
    path, zone = Path(path), find_zone(timezone or "UTC")
    if what not in FORMS:
        raise MixresError(f"Predictions export as {', '.join(FORMS)}; not as {what!r}.")
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise MixresError(f"End the name of {path} with .csv or .parquet.")
    if path.exists():
        raise MixresError(f"{path} exists, and is left as it is. Name another file.")
    if not len(rows := read_predictions(Store(open_storage(fleet.folder)))):
        raise MixresError(
            "The store has no predictions. Devices send them once `trainer deploy` has given them a model."
        )
    if stream:
        Pick("stream", (stream,)).check({"stream": name} for name in rows["stream"].unique().to_pylist())
        rows = rows.filter(pc.field("stream") == stream)
    rows = by_window(rows, (selection or Selection()).with_days_in(zone), min_confidence)
    if what != "predictions":
        rows = bouts(rows) if what == "bouts" else daily_totals(bouts(rows), zone)
    rows = Selection(labels=selection.labels if selection else ()).apply(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, _csv(rows, zone) if path.suffix.lower() == ".csv" else _parquet(rows), secret=True)
    return len(rows)


def _parquet(rows: pa.Table) -> bytes:
    file = io.BytesIO()
    pq.write_table(rows, file, compression="zstd")
    return file.getvalue()


def _csv(rows: pa.Table, zone: tzinfo) -> bytes:
    def cell(value: object) -> object:
        if isinstance(value, datetime):
            return value.astimezone(zone).isoformat(timespec="milliseconds")
        if isinstance(value, float):
            return round(value, 6)
        # A spreadsheet would run such text as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value

    writer = csv.writer(file := io.StringIO())
    writer.writerow(rows.column_names)
    for piece in rows.to_batches(10_000):
        writer.writerows(map(cell, row) for row in zip(*piece.to_pydict().values(), strict=True))
    text = file.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # without the mark, Excel misreads UTF-8
