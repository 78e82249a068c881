"""Ingest's answers to devices: when they may send, the signed documents that they lack, and pieces of models."""

import time
from collections.abc import Callable, Iterator, Mapping

from mixres_ingest.fleet.ledger import Ledger, SignedDocument
from mixres_ingest.fleet.rollouts import needs_steering, steer
from mixres_ingest.store.roster import Roster, Sighting
from mixres_shared.wire.control import MAX_WAIT_SECONDS, Answer, Fetch, Heartbeat, Piece

ADMITTED_PER_SECOND = 100
"""How many devices with a backlog may start sending each second. The first second's worth start at once."""
_RESEND_SECONDS = 3.0
_PROMPT_SECONDS = 30.0

Messages = Iterator[tuple[str, str, bytes]]
"""Messages to send, each as (device, kind, payload)."""


class Responder:
    """Decides what to send in answer to heartbeats and fetches. It yields messages, and touches no socket."""

    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger = ledger
        self._roster = roster
        self._quiet_until: dict[tuple[str, str], float] = {}
        self._next_turn = 0.0
        self._turns: dict[str, float] = {}

    def on_heartbeat(self, device: str, heartbeat: Heartbeat) -> Messages:
        """Record a heartbeat, and return the messages that bring its device up to date."""
        self._roster.note(device, heartbeat)
        if heartbeat.stopping:
            return iter(())
        return self._bring_up_to_date(device, heartbeat, must_answer=heartbeat.probe)

    def on_fetch(self, device: str, fetch: Fetch) -> Messages:
        """Yield the pieces of a model that a device asks for, or tell it that the release is halted or unknown."""
        if fetch.number not in self._ledger.rollouts:  # another worker may have offered a release that is new here
            yield from self.refresh()
        if fetch.number not in self._ledger.rollouts or self._ledger.rollouts[fetch.number].halted:
            yield device, "answer", Answer(halted=[fetch.number]).encode()
        elif (release := self._ledger.release(fetch.number)).document.targets.includes(device):
            model = self._ledger.model(release.manifest.model_sha256)
            for offset in range(fetch.offset, len(model), fetch.piece_bytes)[: fetch.pieces]:
                piece = Piece(number=fetch.number, offset=offset)
                yield device, "piece", piece.encode(model[offset : offset + fetch.piece_bytes])

    def refresh(self) -> Messages:
        """Read the ledger, and offer any new documents to the devices that are online."""
        now = time.monotonic()
        self._turns = {device: turn for device, turn in self._turns.items() if turn > now - 1}
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
        if self._ledger.refresh():
            yield from self._update_online_devices()

    def steer(self, all_sightings: Callable[[], Mapping[str, Sighting]]) -> Messages:
        """Widen or halt rollouts, and yield the messages that follow from that.

        `all_sightings` reads every worker's roster, so it is called only if some rollout needs a decision.
        """
        if releases := needs_steering(self._ledger, self._roster.devices):
            sightings, before = all_sightings(), self._ledger.version
            for release in releases:
                steer(self._ledger, release, sightings)
                yield from self._prompt_soaked(release, sightings)
            if self._ledger.version != before:
                yield from self._update_online_devices()

    def _update_online_devices(self) -> Messages:
        for device, sighting in self._roster.devices.items():
            if sighting.is_online:
                yield from self._bring_up_to_date(device, sighting.heartbeat, must_answer=False)

    def _bring_up_to_date(self, device: str, heartbeat: Heartbeat, *, must_answer: bool) -> Messages:
        """Yield the documents that a device lacks, then an answer if it asked for one or has something to learn."""
        ledger = self._ledger
        own = ledger.requests_of.get(device, [])
        refused = max((each.number for each in own if heartbeat.refusal(each.fingerprint)), default=0)
        requests = [each for each in own if each.number > refused and heartbeat.lacks(each.document, each.fingerprint)]
        # The policy goes first, so that a budget is in force before a model is fetched.
        wanted = [ledger.policy_for(device), *(ledger.release_for(device, stream) for stream in heartbeat.streams)]
        missing = [each for each in wanted if each and heartbeat.lacks(each.document, each.fingerprint)]
        missing += [] if heartbeat.answering else requests[:1]
        fetching = [state.fetching for state in heartbeat.streams.values() if state.fetching]
        halted = [number for number in fetching if number in ledger.rollouts and ledger.rollouts[number].halted]
        for entry in missing:
            if self._is_due(device, entry.fingerprint, _RESEND_SECONDS):
                yield device, entry.document.kind, entry.payload
        # A device that is told that something is pending keeps asking until it has it.
        if must_answer or missing or halted:
            wait = self._seconds_to_turn(device) if must_answer and heartbeat.spooled else 0.0
            yield device, "answer", Answer(pending=bool(missing or requests), halted=halted, wait_seconds=wait).encode()

    def _prompt_soaked(self, release: SignedDocument, sightings: Mapping[str, Sighting]) -> Messages:
        """Ask devices whose soak time has ended to report now, so that a stage need not wait for their heartbeats."""
        rollout = self._ledger.rollouts[release.number]
        for device, sighting in sightings.items() if rollout.is_staging else ():
            state = sighting.heartbeat.streams.get(release.document.stream or "")
            if state and state.release == release.number and sighting.is_online:
                is_over = 0 < rollout.soak_seconds - state.release_seconds < time.time() - sighting.heard - 0.1
                if is_over and self._is_due(device, "soak", _PROMPT_SECONDS):
                    yield device, "answer", Answer(pending=True).encode()

    def _is_due(self, device: str, what: str, pause: float) -> bool:
        """Return whether `what` may be sent to a device now. If so, it may not be sent again for `pause` seconds."""
        now = time.monotonic()
        if is_due := now >= self._quiet_until.get((device, what), now):
            self._quiet_until[device, what] = now + pause
        return is_due

    def _seconds_to_turn(self, device: str) -> float:
        """Return how long a device must wait to send its backlog. It gets one turn, however often it asks."""
        now = time.monotonic()
        if device not in self._turns:
            self._turns[device] = self._next_turn = max(self._next_turn, now - 1) + 1 / ADMITTED_PER_SECOND
        return round(min(max(0.0, self._turns[device] - now), MAX_WAIT_SECONDS), 2)
