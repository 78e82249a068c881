"""`ingest policy`: from the settings for the fleet and for single devices to one signed policy for each device."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from mixres_ingest.fleet.ledger import Ledger, Members, Row, Setting, Signer, note
from mixres_ingest.store.store import Store
from mixres_shared.amounts import about_bytes, parse_budget, parse_seconds, parse_share, spell_seconds
from mixres_shared.errors import MixresError, explain
from mixres_shared.names import check_name
from mixres_shared.picks import natural_order
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.wire.documents import Policy, StreamPolicy
from mixres_shared.wire.signed import Targets

_log = logging.getLogger(__name__)

_DUTY_PERIOD_SECONDS = 600
_DEVICES_A_DOCUMENT = 20
"""Each of them is sent all their names."""
_Layers = dict[tuple[str | None, str | None], dict[str, Any]]
"""By device and stream. None stands for all."""


def _duty_cycle(text: str) -> dict[str, float]:
    on, _, period = text.partition("/")
    if period:
        return {"on_seconds": parse_seconds(on), "period_seconds": parse_seconds(period)}
    try:
        return {"on_seconds": parse_share(text) * _DUTY_PERIOD_SECONDS, "period_seconds": _DUTY_PERIOD_SECONDS}
    except MixresError:
        raise MixresError(f"Cannot read the duty cycle {text[:40]!r}. Write it like 1min/10min, or 10%.") from None


def _send(text: str) -> bool:
    if text not in ("summaries", "predictions"):
        raise MixresError(f"Send either `summaries`, with any predictions, or `predictions` alone; not {text[:40]!r}.")
    return text == "summaries"


KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "resolution": ("resolution", lambda text: str(parse_resolution(text))),
    "full_share": ("full_share", parse_share),
    "budget": ("budget", parse_budget),
    "duty_cycle": ("duty_cycle", _duty_cycle),
    "batch_delay": ("batch_delay_seconds", parse_seconds),
    "send": ("summaries", _send),
}
"""As users write them; as a policy holds them, and how they are read."""


def set_policy(
    store: Store,
    members: Members,
    signer: Callable[[], Signer],
    given: Mapping[str, object],
    *,
    devices: Sequence[str],
    stream: str | None,
    streams: Mapping[str, Mapping[str, object]],
    reset: bool,
) -> list[int]:
    """Returns the numbers of the policies that were signed."""
    named = members.named(devices)
    settings = [
        Setting(
            devices=named, stream=None if stream is None else check_name(stream), changes=_changes(given), reset=reset
        )
    ]
    settings += [
        Setting(devices=named, stream=check_name(name), changes=_changes(own), reset=False)
        for name, own in streams.items()
    ]
    if not reset and not any(each.changes for each in settings):
        raise MixresError(f"Name something to set: {', '.join(KEYS)}.")
    for setting in settings:
        _check(setting, store, members)
    ledger, numbers = Ledger(store.control), list[int]()

    def rows() -> list[Row]:
        layers = _layers([*ledger.settings, *settings])
        signed = [] if named else [(Targets(), _effective(layers, None))]
        alike: defaultdict[bytes, list[str]] = defaultdict(list)
        for device in named or _overridden(layers):
            alike[_effective(layers, device).encode()].append(device)
        for content, own in alike.items():  # after the fleet's, as a device follows the highest that is for it
            groups = (own[first : first + _DEVICES_A_DOCUMENT] for first in range(0, len(own), _DEVICES_A_DOCUMENT))
            signed += [(Targets(devices=tuple(group)), Policy.decode(content)) for group in groups]
        numbers[:] = range(first := ledger.next_number("policy", members.sightings), first + len(signed))
        documents = [signer().row("policy", number, None, *each) for number, each in zip(numbers, signed, strict=True)]
        return [*(note("setting", each) for each in settings), *documents]

    ledger.add(rows)
    _warn_of_ceilings(ledger, members, numbers)
    return numbers


def _changes(given: Mapping[str, object]) -> dict[str, Any]:
    texts = {key.replace("-", "_"): str(value).strip() for key, value in given.items() if value is not None}
    if unknown := texts.keys() - KEYS.keys():
        raise MixresError(
            f"A stream's policy has no key '{min(unknown)}'. It takes resolution, full_share, duty_cycle and send."
        )
    return {KEYS[key][0]: None if text.lower() == "none" else KEYS[key][1](text) for key, text in texts.items()}


def _warn_of_ceilings(ledger: Ledger, members: Members, numbers: list[int]) -> None:
    limited = []
    for name, sighting in members.listening().items():
        if (entry := ledger.policy_for(name)) and entry.number in numbers:
            policy = Policy.decode(entry.content)
            own = (
                policy.of_stream(stream) for stream, state in sighting.heartbeat.streams.items() if state.has_ceiling
            )
            limited += [name] if any(each.resolution or each.full_share for each in own) else []
    if limited:
        _log.warning(
            "%s may refuse the whole policy but for its budget, for passing a ceiling. "
            "To spare a device that: ingest policy --device NAME --resolution none --full-share none",
            ", ".join(sorted(limited, key=natural_order)[:20]),
        )


def describe_policies(ledger: Ledger) -> list[dict[str, Any]]:
    """What is in force: for the fleet, and for each device that has settings of its own."""
    layers = _layers(ledger.settings)
    described = []
    for device in [None, *_overridden(layers)] if ledger.settings else ():
        policy, entry = _effective(layers, device), ledger.policy_for(device or "")
        for stream, own in [(None, policy), *((name, policy.of_stream(name)) for name in policy.streams)]:
            described.append({"number": entry and entry.number, "device": device, "stream": stream, **_spelled(own)})
    return described


def _spelled(policy: StreamPolicy) -> dict[str, str | None]:
    budget, delay = (policy.budget, policy.batch_delay_seconds) if isinstance(policy, Policy) else (None, None)
    cycle = policy.duty_cycle
    return {
        "resolution": policy.resolution,
        "full_share": None if policy.full_share is None else f"{100 * policy.full_share:g}%",
        "budget": f"{about_bytes(budget.bytes).replace(' ', '')}/{spell_seconds(budget.seconds)}" if budget else None,
        "duty_cycle": f"{spell_seconds(cycle.on_seconds)}/{spell_seconds(cycle.period_seconds)}" if cycle else None,
        "batch_delay": spell_seconds(delay) if delay else None,
        "send": {None: None, True: "summaries", False: "predictions"}[policy.summaries],
    }


def _check(setting: Setting, store: Store, members: Members) -> None:
    if setting.stream and setting.changes.keys() - StreamPolicy.model_fields.keys():
        raise MixresError("A budget and a batch delay are for a whole device. Set them without --stream.")
    streams = members.streams(setting.devices)
    if setting.stream and streams and setting.stream not in streams and not setting.reset:
        raise MixresError(f"None of those devices has the stream '{setting.stream}'. They have {', '.join(streams)}.")
    if text := setting.changes.get("resolution"):
        forms = defaultdict(list)
        for stream in store.definitions().values():
            forms[stream.name].append(stream)
        for name in forms.keys() & set([setting.stream] if setting.stream else streams):
            problems = []
            for form in forms[name]:
                try:
                    parse_resolution(text).shape(form)
                except MixresError as error:
                    problems.append(error)
            if len(problems) == len(forms[name]):
                raise problems[0]


def _layers(settings: Sequence[Setting]) -> _Layers:
    layers: _Layers = {}
    for setting in settings:
        whose: Sequence[str | None] = setting.devices or (None,)
        for device in whose:
            if setting.reset:
                layers = {
                    key: own for key, own in layers.items() if key[0] != device or setting.stream not in (None, key[1])
                }
            own = layers.get((device, setting.stream), {}) | setting.changes
            # Only a device's `none` has something to override: it lifts what the fleet has set.
            keeps_none = device is not None and setting.stream is None
            layers[device, setting.stream] = {
                key: value for key, value in own.items() if keeps_none or value is not None
            }
    return {key: own for key, own in layers.items() if own}


def _overridden(layers: _Layers) -> list[str]:
    return sorted({device for device, _ in layers if device}, key=natural_order)


def _effective(layers: _Layers, device: str | None) -> Policy:
    """A device's settings outrank the fleet's, and within each, a stream's outrank those for all streams."""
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
