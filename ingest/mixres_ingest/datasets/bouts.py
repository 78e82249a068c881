"""Devices' predictions: one for each window, as bouts of one label, and as daily totals."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.datasets.selection import Selection
from mixres_ingest.store.sql import Sql

UNKNOWN = "unknown"
_CLOCK_JUMP_SECONDS = 2.0
_WHOSE = ["subject", "stream", "device"]


def by_window(sql: Sql, predictions: pa.Table, selection: Selection, min_confidence: float) -> pa.Table:
    """Return one prediction for each selected window, that of the latest release to have classified it.

    `label` is the prediction, or "unknown" below `min_confidence`. The selection's labels are left to the caller, since
    a window of another label is what ends a bout.
    """
    condition, values = replace(selection, labels=()).condition()
    resolutions = selection.check("resolution", predictions["resolution"].unique().drop_null().to_pylist())
    return sql.read(
        f"""
        WITH latest AS (
            SELECT *, min(time) OVER (PARTITION BY device, recording) AS began FROM predictions
            QUALIFY row_number() OVER (PARTITION BY stream, device, recording, start ORDER BY release DESC) = 1
        )
        SELECT subject, stream, device, time, length * period AS seconds,
            if(confidence < $least::FLOAT, $unknown, prediction) AS label, coalesce(confidence, 1) AS confidence,
            release, resolution, recording, start * period AS start_seconds
        FROM latest
        WHERE {condition} AND (len($resolutions::TEXT[]) = 0 OR list_contains($resolutions::TEXT[], resolution))
        -- Within a recording, the order is that of its samples, whatever the clock did.
        ORDER BY subject, stream, device, began, recording, start
        """,
        predictions=predictions,
        least=min_confidence,
        unknown=UNKNOWN,
        resolutions=resolutions,
        **values,
    )


def bouts(windows: pa.Table) -> pa.Table:
    """Join the rows of `by_window` into bouts: runs of one label that touch or overlap. Each moment counts once."""
    starts, seconds = windows["start_seconds"].to_numpy(), windows["seconds"].to_numpy()
    times = windows["time"].cast(pa.int64()).fill_null(0).to_numpy() / 1e6
    steps = np.diff(starts)
    goes_on = (steps <= seconds[:-1] + 1e-6) & (np.abs(np.diff(times) - steps * (times[1:] > 0)) < _CLOCK_JUMP_SECONDS)
    for name in (*_WHOSE, "recording"):
        goes_on &= _same_as_next(windows[name])
    own = np.append(np.where(goes_on, steps, seconds[:-1]), seconds[-1])
    firsts = np.flatnonzero(np.append(True, ~(goes_on & _same_as_next(windows["label"]))))
    counts, lengths, first = np.diff(firsts, append=len(windows)), np.add.reduceat(own, firsts), windows.take(firsts)
    ends = pc.add(first["time"], pa.array(np.rint(lengths * 1e6).astype(np.int64), pa.duration("us")))
    confidence = np.add.reduceat(windows["confidence"].to_numpy().astype(float), firsts) / counts
    return pa.table(
        {name: first[name] for name in (*_WHOSE, "label")}
        | {"start": first["time"], "end": ends, "seconds": lengths.round(6), "windows": counts}
        | {"confidence": confidence.round(4), "recording": first["recording"], "start_seconds": first["start_seconds"]}
    )


def daily_totals(found: pa.Table, zone: tzinfo) -> pa.Table:
    """Return the seconds and the number of bouts for each subject, stream, day and label.

    Where two devices of one subject overlap, the bout that began first counts. Bouts without a time have no day.
    """
    totals: Counter[tuple[str, str, date | None, str]] = Counter()
    begun: Counter[tuple[str, str, date | None, str]] = Counter()
    covered: dict[tuple[str, str], float] = {}
    rows = found.select(["subject", "stream", "label", "start", "seconds"]).sort_by("start")
    rows = rows.set_column(3, "start", rows["start"].cast(pa.int64()))
    for subject, stream, label, start_us, seconds in zip(*rows.to_pydict().values(), strict=True):
        parts: list[tuple[date | None, float]] = [(None, seconds)]
        if start_us is not None:
            start, end = max(start_us / 1e6, covered.get((subject, stream), 0.0)), start_us / 1e6 + seconds
            if seconds and start >= end:
                continue
            covered[subject, stream], parts = max(start, end), list(_by_day(start, end, zone))
        begun[subject, stream, parts[0][0], label] += 1
        for day, part in parts:
            totals[subject, stream, day, label] += part  # type: ignore[assignment]
    names = ("subject", "stream", "day", "label")
    table = pa.Table.from_pylist(
        [
            dict(zip(names, key, strict=True)) | {"seconds": round(total, 3), "bouts": begun[key]}
            for key, total in totals.items()
        ]
    )
    return table.set_column(2, "day", table["day"].cast(pa.date32())).sort_by([(name, "ascending") for name in names])


def _by_day(start: float, end: float, zone: tzinfo) -> Iterator[tuple[date, float]]:
    while True:
        day = datetime.fromtimestamp(start, zone).date()
        midnight = datetime.combine(day + timedelta(days=1), time(), zone).timestamp()
        yield day, max(0.0, min(end, midnight) - start)
        if end <= midnight:
            return
        start = midnight


def _same_as_next(column: pa.ChunkedArray) -> np.typing.NDArray[np.bool_]:
    same: np.typing.NDArray[np.bool_] = pc.equal(column[1:], column[:-1]).to_numpy().astype(bool)
    return same
