"""`ingest request`: asking devices for windows at full resolution."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.dataset import best_copies, merge_copies
from mixres_ingest.datasets.selection import Selection, parse_moment
from mixres_ingest.fleet.ledger import Ledger, Members, Row, Signer
from mixres_ingest.store.roster import Sighting
from mixres_ingest.store.store import Store
from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order
from mixres_shared.wire.documents import MAX_WINDOWS, Request, Runs, to_runs
from mixres_shared.wire.signed import Targets

DEFAULT_LIMIT = 1000
_COLUMNS = pa.schema(
    {"device": pa.string(), "time": pa.timestamp("us", "UTC"), "is_full": pa.bool_()}
    | dict.fromkeys(("recording", "start", "raw_bytes"), pa.int64())
)


@dataclass(frozen=True)
class Requested:
    number: int | None
    """None for a dry run."""
    device: str
    windows: int
    """Those that the store has summaries of. The device may have more that fit."""
    raw_bytes: int
    """Of those, at 16 bits."""


def request(
    store: Store,
    members: Members,
    signer: Callable[[], Signer] | None,
    stream: str | None,
    wanted: Selection,
    limit: int,
) -> list[Requested]:
    """One for each device. Without a `signer` it is a dry run."""
    if not (wanted.labels or wanted.since or wanted.until):
        raise MixresError("Say which windows to ask for, with --label, --since or --until.")
    if not 1 <= limit <= MAX_WINDOWS:
        raise MixresError(f"A request is for 1 to {MAX_WINDOWS:,} windows a device, not {limit:,}.")
    since, until = (parse_moment(each).value if each else None for each in (wanted.since, wanted.until))
    if since is not None and until is not None and since >= until:
        raise MixresError("--since must be before --until.")
    named = members.named(wanted.devices)
    if stream is None and len(streams := members.streams(named)) != 1:
        raise MixresError(
            f"Choose a stream with --stream: {', '.join(streams)}." if streams else "No device has been heard from."
        )
    stream = stream or streams[0]
    if not (devices := [name for name in members.listening(stream) if named is None or name in named]):
        raise MixresError(f"No such device has the stream '{stream}' and the fleet's release_key.")

    stored, asks = _stored(store, stream, wanted), {}
    for device in sorted(devices, key=natural_order):
        own = stored.filter(pc.field("device") == device)  # the newest first, as the oldest leave a ring first
        listed, held = own.filter(~pc.field("is_full"))[:limit], own.filter(pc.field("is_full"))[:MAX_WINDOWS]
        # A device knows nothing of diaries, so a subject's windows can only be listed.
        described = (
            {}
            if wanted.subjects
            else {"since_us": since, "until_us": until, "labels": wanted.given("labels"), "held": _runs(held)}
        )
        if len(listed) or described:
            asks[device] = Request(**described, listed=_runs(listed), limit=limit), listed
    if not asks:
        raise MixresError("The store has no such windows that it lacks at full resolution.")
    ledger, firsts = Ledger(store.control), list[int]()

    def rows() -> list[Row]:
        assert signer is not None
        firsts.append(ledger.next_number("request", members.sightings))
        return [
            signer().row("request", number, stream, Targets(devices=(device,)), content)
            for number, (device, (content, _)) in enumerate(asks.items(), firsts[-1])
        ]

    if signer:
        ledger.add(rows)
    return [
        Requested(
            firsts[-1] + place if firsts else None,
            device,
            len(listed),
            pc.sum(listed["raw_bytes"], min_count=0).as_py(),
        )
        for place, (device, (_, listed)) in enumerate(asks.items())
    ]


def describe_requests(ledger: Ledger, sightings: Mapping[str, Sighting]) -> list[dict[str, Any]]:
    described = []
    for device, entries in ledger.requests_of.items():
        heartbeat = sightings[device].heartbeat if device in sightings else None
        replies = {reply.number: reply for reply in heartbeat.replies} if heartbeat else {}
        for entry in entries if heartbeat else ():
            reply, refusal = replies.get(entry.number), heartbeat and heartbeat.refusal(entry.fingerprint)
            state = "answered" if entry.number <= max(replies, default=0) else "refused" if refusal else "waiting"
            known = {"number": entry.number, "device": device, "stream": entry.document.stream, "state": state}
            outcome = (
                reply.model_dump() if reply else {"sent": None, "gone": None, "reason": refusal and refusal.reason}
            )
            described.append(known | {"created": entry.created.isoformat(timespec="seconds")} | outcome)
    return sorted(described, key=lambda each: each["number"])


def _stored(store: Store, name: str, wanted: Selection) -> pa.Table:
    """The windows that fit, with diaries applied, over all of the stream's forms."""
    catalogue, found = Catalogue(store), []
    for stored in catalogue.streams.values():
        if stored.stream.name == name:
            rows = best_copies(merge_copies(catalogue.rows(stored, "held_out")), stored.stream)
            rows = rows.filter(wanted.condition())
            size = pa.repeat(2 * len(stored.stream.channels) * math.prod(stored.stream.shape), len(rows))
            rows = rows.append_column("is_full", pc.equal(rows["resolution"], "full")).append_column("raw_bytes", size)
            found.append(rows.select(_COLUMNS.names))
    rows = pa.concat_tables([_COLUMNS.empty_table(), *(each.cast(_COLUMNS) for each in found)])
    return rows.sort_by([("time", "descending"), ("start", "descending")])


def _runs(rows: pa.Table) -> Runs:
    return to_runs(zip(rows["recording"].to_pylist(), rows["start"].to_pylist(), strict=True))
