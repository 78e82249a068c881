"""Answering heartbeats: when a device may send, and which releases it lacks. No socket is involved."""

import time
from collections.abc import Iterator

from mixres_ingest.store.releases import Releases
from mixres_ingest.store.roster import Roster
from mixres_shared.wire.control import MAX_WAIT_SECONDS, Answer, Heartbeat

ADMITTED_PER_SECOND = 100
"""Devices with a backlog, once a second's worth have been let in at once."""
ONLINE_SECONDS = 900
_RESEND_SECONDS = 5.0
_SLOW_LINK_BYTES_PER_SECOND = 50_000

Messages = Iterator[tuple[str, str, bytes]]
"""Each is a device, a kind and a payload."""


class Answering:
    def __init__(self, releases: Releases, roster: Roster) -> None:
        self._releases = releases
        self._roster = roster
        self._resend_after: dict[tuple[str, str], tuple[int, float]] = {}
        self._next_turn = 0.0
        self._turns: dict[str, float] = {}

    def on_heartbeat(self, device: str, heartbeat: Heartbeat) -> Messages:
        self._roster.note(device, heartbeat)
        return self._bring_up_to_date(device, heartbeat, must_answer=heartbeat.probe)

    def refresh(self) -> Messages:
        """Offer what was deployed since to the devices that are online."""
        now = time.monotonic()
        self._turns = {device: turn for device, turn in self._turns.items() if turn > now - 1}
        if self._releases.refresh():
            for device, sighting in self._roster.devices.items():
                if time.time() - sighting.heard < ONLINE_SECONDS:
                    yield from self._bring_up_to_date(device, sighting.heartbeat, must_answer=False)

    def _bring_up_to_date(self, device: str, heartbeat: Heartbeat, *, must_answer: bool) -> Messages:
        latest = {stream: self._releases.latest(device, stream) for stream in heartbeat.releases}
        wanted = {stream: document.number for stream, document in latest.items() if document}
        missing = {stream: number for stream, number in wanted.items() if heartbeat.lacks(stream, number)}
        if must_answer or missing:  # a device that is told of a release keeps asking until it has it
            wait = self._wait(device) if must_answer and heartbeat.spooled else 0.0
            yield device, "answer", Answer(releases=wanted, wait_seconds=wait).encode()
        for stream in wanted.keys() - missing.keys():
            self._resend_after.pop((device, stream), None)
        for stream, number in missing.items():
            if (number, time.monotonic()) >= self._resend_after.get((device, stream), (0, 0.0)):
                payload = self._releases.payload(number)
                pause = _RESEND_SECONDS + len(payload) / _SLOW_LINK_BYTES_PER_SECOND
                self._resend_after[device, stream] = (number, time.monotonic() + pause)
                yield device, "release", payload

    def _wait(self, device: str) -> float:
        """Each device gets one turn, however often it asks."""
        now = time.monotonic()
        if device not in self._turns:
            self._turns[device] = self._next_turn = max(self._next_turn, now - 1) + 1 / ADMITTED_PER_SECOND
        return round(min(max(0.0, self._turns[device] - now), MAX_WAIT_SECONDS), 2)
