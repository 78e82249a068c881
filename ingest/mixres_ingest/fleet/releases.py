"""Signing a model as a release, and an earlier one as a rollback."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from mixres_ingest.fleet.ledger import Entry, Ledger, Members, Rollout, Row, Signer, note
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.picks import natural_order
from mixres_shared.wire.documents import MAX_MODEL_BYTES, Manifest, Policy
from mixres_shared.wire.signed import Targets

SOAK_SECONDS = 600.0
_MOST_NAMED = 1000
_OVERHEAD = 1.002
"""Of the pieces' headers and the asking for them."""


@dataclass(frozen=True)
class Release:
    number: int | None
    """None for a dry run."""
    stream: str
    model_bytes: int
    devices: list[str]
    """The known ones that it is for."""
    total_bytes: int
    """To reach those. A device that holds the model already fetches nothing."""
    slowest_seconds: float
    """What the tightest byte budget among them makes of that; 0 if none has one."""
    restores: int | None = None


def release(
    ledger: Ledger,
    members: Members,
    signer: Callable[[], Signer] | None,
    content: bytes,
    *,
    devices: Sequence[str],
    percent: float | None,
    stages: Sequence[float],
    soak_seconds: float,
    run: str | None,
) -> Release:
    """Without a `signer` it is a dry run."""
    if len(content) > MAX_MODEL_BYTES:
        raise MixresError(f"The model has {len(content):,} bytes; a release may have {MAX_MODEL_BYTES:,}.")
    try:
        model = Model(content)
        manifest, stream = Manifest.of(content, model), model.stream.name
    except MixresError as error:
        raise MixresError(f"The model cannot be released, as {error}.") from None
    percents = [*stages, 100.0 if percent is None else percent]
    percents = percents[:-1] if len(percents) > 1 and percents[-1] == percents[-2] else percents
    if percents != sorted(set(percents)) or not 0 < percents[0] <= percents[-1] <= 100:
        raise MixresError("Percentages are above 0 and at most 100, and stages rise, as in --stages 10,50.")
    if not 0 <= soak_seconds < math.inf:
        raise MixresError("The soak time cannot be negative.")
    if len(named := members.named(devices) or ()) > _MOST_NAMED:
        raise MixresError(f"A release may name {_MOST_NAMED:,} devices. Use --percent for more.")

    # One model always has the same order, so a wider release of it includes those that run it already.
    targets = Targets(devices=tuple(named) or None, salt=manifest.model_sha256[:8])
    bounds = [_bound(targets, members, stream, each) for each in percents]
    targets = targets.model_copy(update={"below": bounds[-1] if percents[-1] < 100 else None})
    rollout = Rollout(stages=sorted(set(bounds)), soak_seconds=soak_seconds, is_cautious=percents != [100], run=run)
    if signer:
        signer()  # so that a missing key leaves no model behind
        ledger.add_model(content)
    return _sign(ledger, members, signer, stream, manifest, targets, rollout)


def rollback(
    ledger: Ledger,
    members: Members,
    signer: Callable[[], Signer] | None,
    *,
    stream: str | None,
    to: int | None,
    devices: Sequence[str],
) -> Release:
    """By default to the model before the latest one, and for the devices that the latest was for."""
    stream = stream or (None if to is None else ledger.release(to).document.stream)
    history = [each for each in ledger.signed["release"] if stream in (None, each.document.stream)]
    if len(streams := sorted({each.document.stream or "" for each in history})) > 1:
        raise MixresError(f"Several streams have releases. Choose one with --stream: {', '.join(streams)}.")
    if not history:
        raise MixresError(f"There is no release{f' of {stream!r}' if stream else ''} to roll back.")
    named = members.named(devices)
    if to is None:  # what was done for other devices, or to take a model from only some, is no part of this history
        own = [each for each in history if any(map(each.document.targets.includes, named))] if named else []
        history = (
            own
            or [
                each
                for each in history
                if not (ledger.rollouts[each.number].restores and each.document.targets.devices)
            ]
            or history
        )
    earlier = _earlier(ledger, history) if to is None else ledger.release(to)
    if earlier not in history:
        raise MixresError(f"Release {to} is for the stream '{earlier.document.stream}', not '{stream}'.")
    targets = Targets(devices=tuple(named)) if named else history[-1].document.targets if to is None else Targets()
    if to is None and not _was_for(earlier.document.targets, targets, members, streams[0]):
        raise MixresError(
            f"The model before is that of release {earlier.number}, which only some of these devices were given. "
            f"To send it to all the fleet, add --to {earlier.number}; to go back on some devices, add --device."
        )
    before = ledger.rollouts[earlier.number]
    rollout = Rollout(run=before.run, restores=before.restores or earlier.number)
    return _sign(ledger, members, signer, streams[0], earlier.manifest, targets, rollout)


def _earlier(ledger: Ledger, history: list[Entry]) -> Entry:
    """Going back twice goes further back, and never to a model that was halted or rolled back from."""
    latest = history[-1]
    left = [latest, *(before for before, each in pairwise(history) if ledger.rollouts[each.number].restores)]
    shunned, place = {each.manifest.model_sha256 for each in left}, ledger.rollouts[latest.number].restores
    candidates = [
        each
        for each in history
        if each.number < (place or latest.number)
        and each.manifest.model_sha256 not in shunned
        and not ledger.rollouts[each.number].halted
    ]
    if not candidates:
        raise MixresError(
            f"No earlier model of '{latest.document.stream}' is left. Deploy another, or name one with --to."
        )
    # One that only some devices had is no fallback for all.
    proven = [each for each in candidates if each.document.targets.is_everyone]
    return (proven or candidates)[-1]


def _was_for(earlier: Targets, now: Targets, members: Members, stream: str) -> bool:
    """Whether an earlier release was for each of the named or known devices that a rollback is for."""
    names = [name for name in now.devices or members.listening(stream) if now.includes(name)]
    return all(map(earlier.includes, names)) if names else earlier.devices is None


def _bound(targets: Targets, members: Members, stream: str, percent: float) -> float:
    """The rank below which that share of the known devices lies, rounded up, and one that is online at least."""
    known = sorted(
        (targets.rank(name), each.is_online)
        for name, each in members.listening(stream).items()
        if targets.includes(name)
    )
    if not known or percent == 100:
        return percent / 100
    first_online = next((place for place, (_, is_online) in enumerate(known) if is_online), 0)
    count = max(math.ceil(round(percent / 100 * len(known), 9)), first_online + 1)
    return (known[count - 1][0] + (known[count][0] if count < len(known) else 1)) / 2


def _sign(
    ledger: Ledger,
    members: Members,
    signer: Callable[[], Signer] | None,
    stream: str,
    manifest: Manifest,
    targets: Targets,
    rollout: Rollout,
) -> Release:
    for name in targets.devices or ():
        if name in members.sightings and name not in members.listening(stream):
            raise MixresError(
                f"{name} lacks the stream '{stream}' or the fleet's release_key, and so would not take it."
            )
    numbers: list[int] = []

    def rows() -> list[Row]:
        assert signer is not None
        numbers.append(ledger.next_number("release", members.sightings))
        return [signer().row("release", numbers[-1], stream, targets, manifest), note("rollout", rollout, numbers[-1])]

    alike = {each.number for each in ledger.signed["release"] if each.manifest.model_sha256 == manifest.model_sha256}
    known = {name: each for name, each in members.listening(stream).items() if targets.includes(name)}
    lacking = [name for name, each in known.items() if each.heartbeat.streams[stream].release not in alike]
    size = round(manifest.model_bytes * _OVERHEAD)
    budgets = [
        own for name in lacking if (entry := ledger.policy_for(name)) and (own := Policy.decode(entry.content).budget)
    ]
    slowest = max((size * each.seconds / each.bytes for each in budgets), default=0.0)
    total = len(lacking) * size + len(known) * (len(manifest.encode()) + 500)
    if signer:
        ledger.add(rows)
    number = numbers[-1] if numbers else None
    return Release(
        number, stream, manifest.model_bytes, sorted(known, key=natural_order), total, slowest, rollout.restores
    )
