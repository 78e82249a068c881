"""What a device's last heartbeat says of it, and whether it is offline, stalled or behind."""

import time
from datetime import UTC, datetime
from typing import Any

from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.store.roster import Sighting
from mixres_shared.amounts import about_seconds

_OVERDUE_SECONDS = 900
_CLOCK_SECONDS = 60


def describe_device(name: str, sighting: Sighting | None, ledger: Ledger) -> dict[str, Any]:
    """`marks` has a sentence for each of `offline`, `stalled` and `behind` that applies. `notes` has the rest."""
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
