"""An erasure reaches devices too: what to tell each one, and which of them have confirmed it."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from mixres_ingest.store.erasures import ERASED, Erasure, Erasures
from mixres_ingest.store.roster import all_rosters, last_sightings
from mixres_ingest.store.storage import Storage
from mixres_shared.picks import natural_order
from mixres_shared.wire.forget import MAX_CONFIRMED, Forget, Scope, name_digest, recording_key, short_digest

_MOST_RUNS = 50_000
"""This keeps a message within what a device will assemble. Rows of further runs still go by their name or time."""


def unconfirmed(
    erasures: Erasures, device: str, confirmed: Mapping[str, int], met: Collection[str] = ()
) -> list[Erasure]:
    """Return the erasures that a device has yet to carry out, given those that its heartbeat confirms.

    `met` has the digests of erased subjects whose rows the device has sent since, which the record cannot know.
    """
    own = name_digest("device", device)
    due = {each.digest for each in erasures.concerning(device) if each.kind != "device" or each.digest == own}
    latest = {each.digest: each for each in erasures.records if each.digest in due or each.digest in met}
    oldest = min(confirmed.values()) if len(confirmed) >= MAX_CONFIRMED else 0  # it no longer lists those before
    return [each for each in latest.values() if oldest <= each.number != confirmed.get(short_digest(each.digest))]


def unknown(erasures: Erasures, confirmed: Mapping[str, int]) -> list[int]:
    """Return the numbers of the erasures that a device has carried out, and that the store has no record of."""
    known = {short_digest(each.digest) for each in erasures.records}
    return sorted(number for short, number in confirmed.items() if short not in known)


def forget_message(erasures: Erasures, erasure: Erasure, device: str) -> Forget:
    """Return what one device needs to know of an erasure. If someone was erased twice, it covers both times."""
    if erasure.digest == (own := name_digest("device", device)):
        return Forget(number=erasure.number, kind="device", who=own)
    records = [each for each in erasures.records if each.digest == erasure.digest and own not in each.spared]
    recordings = defaultdict(list)
    for recording, first, last in [run for each in records for run in each.recordings][:_MOST_RUNS]:
        recordings[recording_key(device, recording)].append((first, last))
    scope = Scope(spans=erasures.spans(device), spared=erasures.spared_spans(device), recordings=recordings)
    return Forget(number=erasure.number, kind="subject", who=erasure.digest, scope=scope)


def devices_yet_to_forget(storage: Storage, erasures: Erasures) -> dict[int, list[str]]:
    """Return, by an erasure's number, the devices that have been heard from and have not confirmed it.

    A device that is itself erased is listed as "(erased)", since its name is no longer kept.
    """
    waiting = defaultdict(list)
    for device, sighting in sorted(last_sightings(storage).items(), key=lambda pair: natural_order(pair[0])):
        if not erasures.has("device", device):
            for each in unconfirmed(erasures, device, sighting.heartbeat.erasures):
                waiting[each.number].append(device)
    rosters = all_rosters(storage)
    for roster in rosters:  # a worker may not have noticed the erasure yet
        roster.forget(lambda device: erasures.has("device", device))
    for digest, each in {each.digest: each for each in erasures.records}.items():
        reports = [roster.erased[digest] for roster in rosters if digest in roster.erased]
        if reports and each.number not in reports:
            waiting[each.number].append(ERASED)
    return dict(sorted(waiting.items()))
