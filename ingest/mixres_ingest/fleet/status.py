"""The fleet's status as plain data: what the store holds, who sent it, and how each device is doing."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.dataset import is_first_copy, merge_copies
from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.policies import describe_policies
from mixres_ingest.fleet.requests import describe_requests
from mixres_ingest.fleet.rollouts import describe_releases
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.quarantine import Quarantine
from mixres_ingest.store.roster import Sighting, last_sightings
from mixres_ingest.store.store import Store
from mixres_shared.amounts import about_seconds
from mixres_shared.picks import natural_order

_OVERDUE_SECONDS = 900
_CLOCK_SECONDS = 60
_TOTALS = ("windows", "summaries", "wire_bytes", "predictions")


def describe_device(name: str, sighting: Sighting | None, ledger: Ledger) -> dict[str, Any]:
    """Return a device's state as its last heartbeat reports it, as data that JSON can hold.

    `marks` has a sentence for each of "offline", "stalled" and "behind" that applies. `notes` has its refusals, and
    says if its clock is wrong.
    """
    if sighting is None:
        return {"last_heard": None, "marks": {}, "notes": [], "streams": {}, "releases": {}, "counts": {}}
    heartbeat, marks = sighting.heartbeat, {}
    if not sighting.is_online:
        ago = about_seconds(time.time() - sighting.heard)
        marks["offline"] = f"it stopped {ago} ago" if heartbeat.stopping else f"silent for {ago}"
    elif stalled := [stream for stream, state in heartbeat.streams.items() if state.stalled]:
        marks["stalled"] = f"{', '.join(stalled)} gives no windows"
    lags = [
        f"it lacks release {wanted.number}"
        for stream, state in heartbeat.streams.items()
        if (wanted := ledger.release_for(name, stream)) and wanted.number > state.release
    ]
    if (policy := ledger.policy_for(name)) and policy.number > heartbeat.policy:
        lags.append(f"it lacks policy {policy.number}")
    for kind in ("release", "policy"):
        if (number := max(heartbeat.numbers(kind), default=0)) > ledger.last_number(kind):
            lags.append(f"it has {kind} {number}, which a restored store has forgotten: sign a new one")
    if lags and not heartbeat.has_key:
        lags = ["it has no release_key, so it takes no release or policy"]
    if heartbeat.overdue_seconds > _OVERDUE_SECONDS:
        lags.append(f"its oldest batch has waited {about_seconds(heartbeat.overdue_seconds)}")
    if lags:
        marks["behind"] = "; ".join(lags)

    offset = None if heartbeat.time is None else round(heartbeat.time - sighting.heard, 1)
    notes = [f"refused {each.kind} {each.number or '?'}: {each.reason}" for each in heartbeat.refusals]
    if offset and abs(offset) > _CLOCK_SECONDS:
        notes.append(f"its clock is {about_seconds(abs(offset))} {'ahead' if offset > 0 else 'behind'}")
    streams = {
        stream: state.model_dump(exclude={"idle_seconds", "highest"})
        | {"last_window": None if state.idle_seconds is None else _utc(sighting.heard - state.idle_seconds)}
        for stream, state in heartbeat.streams.items()
    }
    return {
        "last_heard": _utc(sighting.heard),
        "marks": marks,
        "notes": notes,
        "clock_offset_seconds": offset,
        "streams": streams,
        "releases": {stream: state.release for stream, state in heartbeat.streams.items()},
        "refusals": [each.model_dump(exclude={"payload"}) for each in heartbeat.refusals],
        **heartbeat.model_dump(include={"policy", "spooled", "overdue_seconds", "counts"}),
    }


def _utc(seconds: float) -> str:
    return datetime.fromtimestamp(max(0, int(seconds)), UTC).isoformat()


def fleet_status(store: Store, enrolled: dict[str, bool]) -> dict[str, Any]:
    """Return the report that `ingest status --json` prints. `enrolled` is what `read_enrolments` returns."""
    catalogue = Catalogue(store)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    streams = []
    for name, stored in catalogue.streams.items():
        rows = merge_copies(catalogue.rows(stored, "held_out", "wire_bytes"))
        lengths, labels = rows["length"].filter(is_first_copy(rows)), _totals_by(rows, "label")
        for device, share in _totals_by(rows, "device").items():
            totals[device].update(share)
        for each in rows["device"].value_counts().to_pylist():
            totals[each["values"]]["summaries"] += each["counts"]
        streams.append(
            {
                "name": name,
                "description": str(stored.stream),
                "windows": len(lengths),
                "raw_bytes": 2 * len(stored.stream.channels) * pc.sum(lengths).as_py(),
                "unlabelled": labels.pop(None, {"windows": 0, "wire_bytes": 0}),
                "labels": labels,
                "resolutions": _totals_by(rows, "resolution"),
            }
        )
    for piece in store.predictions.scan(["device"]):
        for each in piece["device"].value_counts().to_pylist():
            totals[each["values"]]["predictions"] += each["counts"]

    sightings, erasures, ledger = last_sightings(store.storage), Erasures(store), Ledger(store.control)
    devices = [
        {"name": name, **{key: totals[name][key] for key in _TOTALS}, "revoked": enrolled.get(name) is False}
        | describe_device(name, sightings.get(name), ledger)
        for name in sorted({*totals, *sightings, *enrolled}, key=natural_order)
        if name in totals or not erasures.has("device", name)
    ]
    return {
        "version": catalogue.version,
        "windows": sum(stream["windows"] for stream in streams),
        **{key: sum(device[key] for device in devices) for key in _TOTALS[1:]},
        "stored_bytes": sum(file.size for file in store.summaries.log.files()),
        "raw_bytes": sum(stream["raw_bytes"] for stream in streams),
        "quarantined": len(Quarantine(store.storage).batches()),
        "streams": streams,
        "devices": devices,
        "releases": describe_releases(ledger, sightings),
        "policies": describe_policies(ledger),
        "requests": describe_requests(ledger, sightings),
    }


def _totals_by(rows: pa.Table, by: str) -> dict[Any, dict[str, int]]:
    """Return the windows and the wire bytes for each value of a column. The rows must be sorted by window."""
    is_first, rows = is_first_copy(rows), rows.select([by, "recording", "start", "wire_bytes"])
    # Grouping by window takes much memory, so only the few windows that have several copies are grouped.
    is_alone = is_first & np.append(is_first[1:], True)
    copies = rows.filter(~is_alone).group_by([by, "recording", "start"]).aggregate([("wire_bytes", "sum")])
    alone = rows.select([by, "wire_bytes"]).filter(is_alone).rename_columns([by, "wire_bytes_sum"])
    windows = pa.concat_tables([alone, copies.select(alone.column_names)])
    grouped = windows.group_by(by).aggregate([([], "count_all"), ("wire_bytes_sum", "sum")]).sort_by(by)
    return {
        row[by]: {"windows": row["count_all"], "wire_bytes": row["wire_bytes_sum_sum"]} for row in grouped.to_pylist()
    }
