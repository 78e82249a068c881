"""The fleet's status as plain data: what the store holds, who sent it, and how each device is doing."""

import time
from datetime import UTC, datetime
from typing import Any

from mixres_ingest.datasets.catalogue import Catalogue, StoredStream
from mixres_ingest.fleet.forgetting import devices_yet_to_forget, unconfirmed, unknown
from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.policies import describe_policies
from mixres_ingest.fleet.requests import describe_requests
from mixres_ingest.fleet.rollouts import describe_releases
from mixres_ingest.store.agents import run_at_once
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.quarantine import Quarantine
from mixres_ingest.store.roster import Sighting, last_sightings
from mixres_ingest.store.snapshot import Snapshot, take_snapshot
from mixres_ingest.store.store import Store
from mixres_shared.amounts import about_seconds
from mixres_shared.picks import natural_order

_OVERDUE_SECONDS = 900
_CLOCK_SECONDS = 60
_LOSS_MARK_SECONDS = 7 * 86_400
_TOTALS = ("windows", "summaries", "wire_bytes", "predictions")


def describe_device(name: str, sighting: Sighting | None, ledger: Ledger, erasures: Erasures) -> dict[str, Any]:
    """Return a device's state as its last heartbeat reports it, as data that JSON can hold.

    `marks` has a sentence for each of "offline", "stalled", "behind", "duplicate", "erasing", "unerased", "restored"
    and "lost" that applies. `notes` has its refusals, and says if its clock is wrong.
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
    if run_at_once(sighting.agents.values()):
        marks["duplicate"] = "two agents are running under this name: stop one, or give it a name of its own"
    marks |= _disagreements(name, sighting, erasures)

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


def _disagreements(name: str, sighting: Sighting, erasures: Erasures) -> dict[str, str]:
    """Return the marks that say where a device and the store disagree on what is erased or stored."""
    heartbeat, marks = sighting.heartbeat, {}
    if due := ", ".join(str(each.number) for each in unconfirmed(erasures, name, heartbeat.erasures)):
        marks["erasing"] = f"it has not confirmed erasure {due}" + ("" if heartbeat.agent else ": upgrade its agent")
    if forgotten := ", ".join(map(str, unknown(erasures, heartbeat.erasures))):
        marks["unerased"] = (
            f"it has carried out erasure {forgotten}, which a restored store has forgotten: "
            "whoever that was must be erased again"
        )
    if sighting.missing:
        marks["restored"] = f"a restored store lacks at least {sighting.missing:,} of the batches that it delivered"
    if heartbeat.lost_in_restore and time.time() - (sighting.last_loss or 0) < _LOSS_MARK_SECONDS:
        marks["lost"] = f"a restore has lost {heartbeat.lost_in_restore:,} of its rows, which it no longer has"
    return marks


def _utc(seconds: float) -> str:
    return datetime.fromtimestamp(max(0, int(seconds)), UTC).isoformat()


def fleet_status(store: Store, enrolled: dict[str, bool]) -> dict[str, Any]:
    """Return the report that `ingest status --json` prints. `enrolled` is what `read_enrolments` returns."""
    snapshot = take_snapshot(store)
    streams = [_describe_stream(snapshot, *each) for each in Catalogue(snapshot).streams.items()]
    totals, erasures = device_totals(snapshot), snapshot.erasures
    sightings, ledger = last_sightings(store.storage), Ledger(store.control)
    devices = [
        {"name": name, **totals.get(name, dict.fromkeys(_TOTALS, 0)), "revoked": enrolled.get(name) is False}
        | describe_device(name, sightings.get(name), ledger, erasures)
        for name in sorted({*totals, *sightings, *enrolled}, key=natural_order)
        if not erasures.has("device", name)
    ]
    return {
        "version": str(snapshot.version),
        "windows": sum(stream["windows"] for stream in streams),
        **{key: sum(device[key] for device in devices) for key in _TOTALS[1:]},
        "stored_bytes": sum(file.size for file in store.summaries.log.files()),
        "raw_bytes": sum(stream["raw_bytes"] for stream in streams),
        "quarantined": len(Quarantine(store.storage).batches()),
        "unfinished_erasures": len(erasures.pending),
        "unconfirmed_erasures": [
            {"number": number, "devices": names}
            for number, names in (devices_yet_to_forget(store.storage, erasures) if erasures.records else {}).items()
        ],
        "streams": streams,
        "devices": devices,
        "releases": describe_releases(ledger, sightings),
        "policies": describe_policies(ledger),
        "requests": describe_requests(ledger, sightings),
    }


def device_totals(snapshot: Snapshot) -> dict[str, dict[str, int]]:
    """Return the windows, summaries, wire bytes and predictions of each device that has any.

    An imported copy of a device's window counts as a summary of "(imported)", and as a window of that device.
    """
    rows = snapshot.sql.rows(
        """
        SELECT name, sum(windows)::BIGINT AS windows, sum(summaries)::BIGINT AS summaries,
            sum(wire_bytes)::BIGINT AS wire_bytes, sum(predictions)::BIGINT AS predictions
        FROM (
            SELECT device AS name, coalesce(windows, 0) AS windows, 0 AS summaries, 0 AS wire_bytes, predictions
            FROM totals
            UNION ALL SELECT sender, 0, summaries, wire_bytes, 0 FROM totals
        )
        WHERE name IS NOT NULL GROUP BY name
        """
    )
    return {row.pop("name"): row for row in rows if any(row[key] for key in _TOTALS)}


def _describe_stream(snapshot: Snapshot, name: str, stored: StoredStream) -> dict[str, Any]:
    """Return a stream's windows and wire bytes, in all and by label and resolution."""

    def by(column: str, counted: str) -> dict[Any, dict[str, int]]:
        query = f"""
            SELECT {column} AS key, sum({counted})::BIGINT AS windows, sum(wire_bytes)::BIGINT AS wire_bytes
            FROM totals WHERE summaries > 0 AND list_contains($ids, definition) GROUP BY key ORDER BY key
        """
        return {row.pop("key"): row for row in snapshot.sql.rows(query, ids=stored.definitions)}

    labels, samples = by("label", "windows"), by("stream", "samples")[stored.stream.name]["windows"]
    return {
        "name": name,
        "description": str(stored.stream),
        "windows": sum(each["windows"] for each in labels.values()),
        "raw_bytes": 2 * len(stored.stream.channels) * samples,
        "unlabelled": labels.pop(None, {"windows": 0, "wire_bytes": 0}),
        "labels": labels,
        "resolutions": by("resolution", "copies"),
    }
