"""`ingest serve`: the loop between the broker and the store."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from mixres_ingest.broker import embedded_broker
from mixres_ingest.fleet import Fleet
from mixres_ingest.intake import Intake
from mixres_ingest.keys import ensure_identity
from mixres_ingest.quarantine import Quarantine
from mixres_ingest.releases import Releases
from mixres_ingest.roster import Roster
from mixres_ingest.store import Store
from mixres_shared.disk import locked
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import DEFAULT_PORT, Broker, Connection
from mixres_shared.wire.control import Answer, Heartbeat, Receipt
from mixres_shared.wire.parts import Assembler, split
from mixres_shared.wire.topics import Topic, parse_topic

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.25
_COMMIT_BYTES = 32 * 2**20
_ONLINE_SECONDS = 900
_RESEND_SECONDS = 5.0
_SLOW_LINK_BYTES_PER_SECOND = 50_000


def serve(
    fleet: Fleet,
    *,
    broker: str | None = None,
    port: int = DEFAULT_PORT,
    stop: threading.Event | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Receive batches and hand out releases until `stop` is set.

    Joins the broker at the URL `broker`, or else starts the embedded one on loopback at `port`.
    `on_ready` is called with the broker's URL once devices will be heard.
    """
    with ExitStack() as stack:
        busy = f"Another `ingest serve` is using {fleet.folder}. Stop it, or use another --fleet."
        stack.enter_context(locked(fleet.folder / "serve.lock", if_taken=busy))
        name = ensure_identity(fleet.folder).name
        address = Broker.parse(broker) if broker else stack.enter_context(embedded_broker(port))
        connection = Connection(address, subscriptions=[str(Topic(name, "up", "+", "+"))])
        service = _Service(fleet, name, connection)
        stack.enter_context(connection)
        if not connection.wait_until_ready(10):
            raise MixresError(
                f"{connection.describe_problem()}. Start it, or leave out --broker to use the embedded one."
            )
        if on_ready:
            on_ready(str(address))
        service.run(stop or threading.Event())


class _Service:
    def __init__(self, fleet: Fleet, name: str, connection: Connection) -> None:
        store = Store(fleet.folder / "store")
        self._name = name
        self._connection = connection
        self._intake = Intake(store, Quarantine(fleet.folder / "quarantine"))
        self._releases = Releases(store.control)
        self._roster = Roster(fleet.folder / "roster.json")
        self._assembler = Assembler(max_bytes=128 * 2**20)
        self._resend_after: dict[tuple[str, str], tuple[int, float]] = {}
        self._was_connected = True

    def run(self, stop: threading.Event) -> None:
        next_chores = 0.0
        while not stop.is_set():
            self._take_messages()
            for device, receipt in self._intake.commit():
                self._send(device, "receipt", receipt.encode())
            if time.monotonic() >= next_chores:
                self._do_chores()
                next_chores = time.monotonic() + 1
        self._roster.save()

    def _take_messages(self) -> None:
        """Take what has come, so that a busy fleet shares commits and a quiet one does not wait."""
        message = self._connection.receive(0.2)
        deadline = time.monotonic() + _COMMIT_SECONDS
        while message is not None:
            if topic := parse_topic(message[0]):
                self._handle(topic, message[1])
            if time.monotonic() > deadline or self._intake.waiting_bytes > _COMMIT_BYTES:
                return
            message = self._connection.receive(0.005)

    def _handle(self, topic: Topic, payload: bytes) -> None:
        try:
            match self._assembler.add(topic.device, topic.kind, payload):
                case ("batch", batch):
                    if receipt := self._intake.offer(topic.device, batch):
                        self._send(topic.device, "receipt", receipt.encode())
                case ("heartbeat", heartbeat):
                    self._on_heartbeat(topic.device, Heartbeat.decode(heartbeat))
        except (MixresError, OSError) as error:
            _log.warning("passed over a %s from %s: %s", topic.kind, topic.device, error)
            if topic.kind != "heartbeat":
                self._send(topic.device, "receipt", Receipt(status="retry", reason=str(error)[:500]).encode())

    def _on_heartbeat(self, device: str, heartbeat: Heartbeat) -> None:
        self._roster.note(device, heartbeat)
        if heartbeat.probe:
            self._refresh_releases()
        self._bring_up_to_date(device, heartbeat, must_answer=heartbeat.probe)

    def _bring_up_to_date(self, device: str, heartbeat: Heartbeat, *, must_answer: bool) -> None:
        latest = {stream: self._releases.latest(device, stream) for stream in heartbeat.releases}
        wanted = {stream: document.number for stream, document in latest.items() if document}
        missing = {stream: number for stream, number in wanted.items() if heartbeat.lacks(stream, number)}
        if must_answer or missing:  # a device that is told of a release keeps asking until it has it
            self._send(device, "answer", Answer(releases=wanted).encode())
        for stream in wanted.keys() - missing.keys():
            self._resend_after.pop((device, stream), None)
        for stream, number in missing.items():
            if (number, time.monotonic()) >= self._resend_after.get((device, stream), (0, 0.0)):
                payload = self._releases.payload(number)
                self._send(device, "release", payload)
                pause = _RESEND_SECONDS + len(payload) / _SLOW_LINK_BYTES_PER_SECOND
                self._resend_after[device, stream] = (number, time.monotonic() + pause)

    def _refresh_releases(self) -> None:
        if self._releases.refresh():
            for device, sighting in self._roster.devices.items():
                if time.time() - sighting.heard < _ONLINE_SECONDS:
                    self._bring_up_to_date(device, sighting.heartbeat, must_answer=False)

    def _do_chores(self) -> None:
        with suppress(OSError):  # a full disk is reported when a batch meets it
            self._roster.save()
        self._refresh_releases()
        if self._connection.ready.is_set() != self._was_connected:
            self._was_connected = not self._was_connected
            if self._was_connected:
                _log.info("connected to the broker again")
            else:
                _log.warning("%s. Trying again; devices keep their batches.", self._connection.describe_problem())

    def _send(self, device: str, kind: str, payload: bytes) -> None:
        for sent_kind, piece in split(kind, payload):
            if not self._connection.publish(str(Topic(self._name, "down", device, sent_kind)), piece):
                return
