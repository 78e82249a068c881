"""What the store holds and who sent it, as plain data."""

from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.dataset import group_definitions
from mixres_ingest.roster import Roster
from mixres_ingest.store import Store
from mixres_shared.picks import natural_order

_WINDOW = ["stream", "recording", "start"]


def fleet_status(store: Store, roster: Roster) -> dict[str, Any]:
    rows = store.summaries.read([*_WINDOW, "device", "definition", "label", "resolution", "wire_bytes"])
    predictions = _totals(store.predictions.read(["device"]), "device", [], "count_all")
    streams = []
    for name, (stream, definitions) in group_definitions(rows).items():
        own = rows.filter(pc.field("definition").isin(definitions))
        labels = _count_windows(own, "label")
        streams.append(
            {
                "name": name,
                "description": str(stream),
                "windows": len(own.group_by(_WINDOW).aggregate([])),
                "unlabelled": labels.pop(None, 0),
                "labels": labels,
                "resolutions": _count_windows(own, "resolution"),
            }
        )
    windows, wire_bytes = _count_windows(rows, "device"), _totals(rows, "device", "wire_bytes", "sum")
    summaries = _totals(rows, "device", [], "count_all")
    devices = []
    for name in sorted({*windows, *predictions, *roster.devices}, key=natural_order):
        sighting = roster.devices.get(name)
        devices.append(
            {
                "name": name,
                "windows": windows.get(name, 0),
                "summaries": summaries.get(name, 0),
                "wire_bytes": wire_bytes.get(name, 0),
                "predictions": predictions.get(name, 0),
                "last_heard": sighting and datetime.fromtimestamp(int(sighting.heard), UTC).isoformat(),
                **(sighting.heartbeat.model_dump(exclude={"probe"}) if sighting else {}),
            }
        )
    return {
        "windows": sum(stream["windows"] for stream in streams),
        "summaries": len(rows),
        "predictions": sum(predictions.values()),
        "streams": streams,
        "devices": devices,
    }


def _totals(rows: pa.Table, by: str, of: str | list[str], how: str) -> dict[Any, int]:
    grouped = rows.group_by(by).aggregate([(of, how)]).sort_by(by)
    return dict(zip(grouped[by].to_pylist(), grouped.drop_columns(by).column(0).to_pylist(), strict=True))


def _count_windows(rows: pa.Table, by: str) -> dict[Any, int]:
    return _totals(rows.group_by([by, *_WINDOW]).aggregate([]), by, [], "count_all")
