"""Policies: from the settings that users give for the fleet and for single devices, to a signed policy for each device.

Settings lie in layers. A device's own outrank the fleet's, and within each, a stream's outrank those for all streams.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from mixres_ingest.datasets.codebooks import fitted_to
from mixres_ingest.datasets.dataset import Dataset
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.fleet.ledger import Ledger, Publisher, Row, Setting, Signer, unsigned_row
from mixres_shared.amounts import about_bytes, parse_budget, parse_seconds, parse_share, spell_seconds
from mixres_shared.errors import MixresError, explain
from mixres_shared.names import check_name
from mixres_shared.picks import natural_order
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.wire.documents import Policy, StreamPolicy
from mixres_shared.wire.rules import Schedule, Trigger, parse_duty_cycle
from mixres_shared.wire.signed import Targets

_log = logging.getLogger(__name__)

_MOST_TARGETS = 20
"""How many devices one policy may name. It is few, because each of them is sent all their names."""
_Layers = dict[tuple[str | None, str | None], dict[str, Any]]
"""The settings of each layer, keyed by device and stream. None stands for all devices, or for all streams."""


def _parse_send(text: str) -> bool:
    """Parse the `send` key, and return whether summaries are sent."""
    if text not in ("summaries", "predictions"):
        raise MixresError(f"Send either `summaries`, with any predictions, or `predictions` alone; not {text[:40]!r}.")
    return text == "summaries"


KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "resolution": ("resolution", lambda text: str(parse_resolution(text))),
    "full_share": ("full_share", parse_share),
    "budget": ("budget", parse_budget),
    "duty_cycle": ("duty_cycle", parse_duty_cycle),
    "batch_delay": ("batch_delay_seconds", parse_seconds),
    "send": ("summaries", _parse_send),
    "schedule": ("schedule", lambda text: str(Schedule.parse(text))),
    "trigger": ("trigger", lambda text: str(Trigger.parse(text))),
}
"""For each key that users write: the field of a policy that it sets, and the function that parses its text."""


def set_policy(
    publisher: Publisher,
    given: Mapping[str, object],
    *,
    devices: Sequence[str],
    stream: str | None,
    streams: Mapping[str, Mapping[str, object]],
    reset: bool,
) -> list[int]:
    """Record new settings, sign the policies that follow from them, and return those policies' numbers.

    `given` has values for some of `KEYS`, and the other arguments are those of `Fleet.set_policy`.
    """
    named, stream = publisher.devices.named(devices), None if stream is None else check_name(stream)
    settings = [Setting(devices=named, stream=stream, changes=_parse_changes(given), reset=reset)]
    settings += [
        Setting(devices=named, stream=check_name(name), changes=_parse_changes(streams[name])) for name in streams
    ]
    if not reset and not any(each.changes for each in settings):
        raise MixresError(f"Name something to set: {', '.join(KEYS)}.")
    for setting in settings:
        _check(setting, publisher)
    settings = [_with_codebook(each, publisher) for each in settings]

    def make_rows(signer: Signer, first_number: int) -> list[Row]:
        layers = _layers([*publisher.ledger.settings, *settings])
        signed = [] if named else [(Targets(), _effective(layers, None))]
        alike: defaultdict[bytes, list[str]] = defaultdict(list)
        for device in named or _devices_with_settings(layers):
            alike[_effective(layers, device).encode()].append(device)
        # Devices' own policies come after the fleet's, since a device follows the highest number that is for it.
        for content, own in alike.items():
            groups = (own[first : first + _MOST_TARGETS] for first in range(0, len(own), _MOST_TARGETS))
            signed += [(Targets(devices=tuple(group)), Policy.decode(content)) for group in groups]
        documents = [signer.row("policy", number, None, *each) for number, each in enumerate(signed, first_number)]
        return [*(unsigned_row("setting", each) for each in settings), *documents]

    numbers = publisher.publish("policy", make_rows)
    _warn_of_ceilings(publisher, numbers)
    return numbers


def _parse_changes(given: Mapping[str, object]) -> dict[str, Any]:
    """Parse users' keys into a policy's fields. A key that was not given is left out, and "none" becomes None."""
    texts = {key.replace("-", "_"): str(value).strip() for key, value in given.items() if value is not None}
    if unknown := texts.keys() - KEYS.keys():
        raise MixresError(
            f"A stream's policy has no key '{min(unknown)}'. "
            "It takes resolution, full_share, duty_cycle, schedule, trigger and send."
        )
    return {KEYS[key][0]: None if text.lower() == "none" else KEYS[key][1](text) for key, text in texts.items()}


def _warn_of_ceilings(publisher: Publisher, numbers: list[int]) -> None:
    """Warn of devices that may refuse one of the new policies, because it could exceed their own ceiling."""
    limited = []
    for name, sighting in publisher.devices.listening().items():
        if (entry := publisher.ledger.policy_for(name)) and entry.number in numbers:
            capped = (stream for stream, state in sighting.heartbeat.streams.items() if state.has_ceiling)
            if any(each.resolution or each.full_share for each in map(Policy.decode(entry.content).of_stream, capped)):
                limited.append(name)
    if limited:
        _log.warning(
            "The policy may exceed the ceiling of %s, and such a device takes only its budget. "
            "To exempt one, run: ingest policy --device NAME --resolution none --full-share none",
            ", ".join(sorted(limited, key=natural_order)[:20]),
        )


def describe_policies(ledger: Ledger) -> list[dict[str, Any]]:
    """Return the settings in force, as rows for the fleet, for each device that has its own, and for their streams."""
    layers = _layers(ledger.settings)
    described = []
    for device in [None, *_devices_with_settings(layers)] if ledger.settings else ():
        policy, entry = _effective(layers, device), ledger.policy_for(device or "")
        for stream, own in [(None, policy), *((name, policy.of_stream(name)) for name in policy.streams)]:
            described.append(
                {"number": entry and entry.number, "device": device, "stream": stream, **_format_settings(own)}
            )
    return described


def _format_settings(policy: StreamPolicy) -> dict[str, str | None]:
    """Return a policy's settings by the keys, and in the forms, that users write."""
    budget, delay = (policy.budget, policy.batch_delay_seconds) if isinstance(policy, Policy) else (None, None)
    cycle = policy.duty_cycle
    return {
        "resolution": policy.resolution,
        "full_share": None if policy.full_share is None else f"{100 * policy.full_share:g}%",
        "budget": f"{about_bytes(budget.bytes).replace(' ', '')}/{spell_seconds(budget.seconds)}" if budget else None,
        "duty_cycle": f"{spell_seconds(cycle.on_seconds)}/{spell_seconds(cycle.period_seconds)}" if cycle else None,
        "batch_delay": spell_seconds(delay) if delay else None,
        "send": {None: None, True: "summaries", False: "predictions"}[policy.summaries],
        "schedule": policy.schedule,
        "trigger": policy.trigger,
    }


def _check(setting: Setting, publisher: Publisher) -> None:
    """Refuse a setting for a stream that its devices lack, or a resolution that fits no stored form of a stream."""
    if setting.stream and setting.changes.keys() - StreamPolicy.model_fields.keys():
        raise MixresError("A budget and a batch delay are for a whole device. Set them without --stream.")
    streams = publisher.devices.streams(setting.devices)
    if setting.stream and streams and setting.stream not in streams and not setting.reset:
        raise MixresError(f"None of those devices has the stream '{setting.stream}'. They have {', '.join(streams)}.")
    if text := setting.changes.get("resolution"):
        definitions = publisher.store.definitions().values()
        for name in [setting.stream] if setting.stream else streams:
            forms, problems = [each for each in definitions if each.name == name], []
            for form in forms:
                try:
                    parse_resolution(text).shape(form)
                except MixresError as error:
                    problems.append(error)
            if forms and len(problems) == len(forms):
                raise problems[0]


def _with_codebook(setting: Setting, publisher: Publisher) -> Setting:
    """Fit a codebook for a setting whose resolution lacks one, if the store has enough windows of its stream."""
    if not (resolution := parse_resolution(setting.changes.get("resolution") or "full")).lacks_codebook:
        return setting
    stored = {each.name for each in publisher.store.definitions().values()}
    names = [setting.stream] if setting.stream else list(publisher.devices.streams(setting.devices) or stored)
    if len(names) > 1:
        raise MixresError(f"A codebook is fitted to one stream. Name it with --stream: {', '.join(sorted(names))}.")
    fitted = None
    with suppress(MixresError):  # the stream has no windows, or none of a form that suits the resolution
        fitted = fitted_to(Dataset(publisher.store, next(iter(names), None), None, Selection()), resolution)
    if fitted is None:
        _log.warning(
            "The store has too few windows to fit a codebook for %s, so devices go without one. "
            "Run this again once they have sent for some minutes.",
            resolution,
        )
    return setting.model_copy(update={"changes": setting.changes | {"resolution": str(fitted or resolution)}})


def _layers(settings: Sequence[Setting]) -> _Layers:
    """Replay settings in order, and return the layers that still hold anything."""
    layers: _Layers = {}
    for setting in settings:
        whose: Sequence[str | None] = setting.devices or (None,)
        for device in whose:
            if setting.reset:
                layers |= {key: {} for key in layers if key[0] == device and setting.stream in (None, key[1])}
            own = layers.get((device, setting.stream), {}) | setting.changes
            # `none` is kept only for a whole device, where it lifts what the fleet has set. Elsewhere it unsets.
            if device is None or setting.stream is not None:
                own = {key: value for key, value in own.items() if value is not None}
            layers[device, setting.stream] = own
    return {key: own for key, own in layers.items() if own}


def _devices_with_settings(layers: _Layers) -> list[str]:
    return sorted({device for device, _ in layers if device}, key=natural_order)


def _effective(layers: _Layers, device: str | None) -> Policy:
    """Merge the layers into one device's policy, or into the fleet's if `device` is None."""
    own = layers.get((device, None), {}) if device else {}
    streams = {}
    for stream in sorted({stream for whose, stream in layers if stream and whose in (None, device)}):
        inherited = {key: value for key, value in layers.get((None, stream), {}).items() if key not in own}
        if keys := inherited | layers.get((device, stream), {}):
            streams[stream] = keys
    try:
        return Policy.model_validate(layers.get((None, None), {}) | own | {"streams": streams})
    except ValidationError as error:
        raise MixresError(f"The policy is wrong: {explain(error)}.") from None
