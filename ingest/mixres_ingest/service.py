"""`ingest serve`: the loop between the broker and the store."""

import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from mixres_ingest.console.page import Page
from mixres_ingest.console.server import Metrics, monitor
from mixres_ingest.fleet.api import Fleet
from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.responder import Responder
from mixres_ingest.fleet.trust.keys import ensure_identity
from mixres_ingest.fleet.trust.mosquitto import OwnBroker
from mixres_ingest.receive.broker import embedded_broker
from mixres_ingest.receive.inbox import Inbox
from mixres_ingest.receive.intake import Intake
from mixres_ingest.store.roster import Roster, last_sightings
from mixres_ingest.store.storage import Storage, open_storage
from mixres_ingest.store.store import Store
from mixres_ingest.store.upkeep import Upkeep
from mixres_shared.disk import locked
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import DEFAULT_PORT, Broker, Connection
from mixres_shared.names import name_from
from mixres_shared.security import Credentials
from mixres_shared.terminal import printable
from mixres_shared.wire.control import Fetch, Heartbeat, Receipt
from mixres_shared.wire.transport import Assembler, Topic, split

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.25
_WORTH_A_COMMIT_BYTES = 2**20
_COMMIT_BYTES = 32 * 2**20
_STUCK_SECONDS = 60
_UPKEEP_SECONDS = 2.0
_COMPLAINTS_A_MINUTE = 20
_PathLike = str | os.PathLike[str]


def serve(
    fleet: Fleet,
    *,
    broker: str | None = None,
    port: int | None = None,
    share: bool = False,
    http: str | None = None,
    ca: _PathLike | None = None,
    certificate: _PathLike | None = None,
    key: _PathLike | None = None,
    username: str | None = None,
    password_file: _PathLike | None = None,
    stop: threading.Event | None = None,
    on_ready: Callable[[dict[str, str]], None] | None = None,
    trusted_network: bool = False,
) -> None:
    """Receive batches and hand out what has been signed, until `stop` is set. Any number of these may serve one store.

    Joins the broker at the URL `broker`, else the fleet's own Mosquitto, else starts the embedded one on loopback at
    `port`. `on_ready` is called with the URLs of the `broker` and of `http`, once devices will be heard.
    A `broker` without TLS is refused unless it is on loopback, or `trusted_network` is true.
    """
    given = {"ca": ca, "certificate": certificate, "key": key, "username": username, "password_file": password_file}
    credentials = Credentials.model_validate(given)
    if broker:
        Broker.parse(broker).check_transport(trusted_network=trusted_network)
    elif share or trusted_network or any(given.values()):
        raise MixresError("--share, --trusted-network and credentials are for a broker that you name with --broker.")
    with ExitStack() as stack:
        storage, name = open_storage(fleet.folder), ensure_identity(fleet.folder).name
        own = OwnBroker.read(fleet.folder) if broker is None and port is None else None
        if own:
            address, credentials, share = stack.enter_context(own.running()), own.ingest_credentials, True
        elif broker:
            address = Broker.parse(broker)
        else:
            address = stack.enter_context(embedded_broker(DEFAULT_PORT if port is None else port))
        topics = [str(Topic(name, "up", "+", kind)) for kind in ("batch", "heartbeat", "fetch")]
        # A batch's parts must all reach one worker, so every worker takes them all.
        topics = [*(f"$share/mixres/{each}" if share else each for each in topics), str(Topic(name, "up", "+", "part"))]
        inbox = Inbox()
        connection = Connection(
            address, credentials, subscriptions=topics, deliver=inbox.put, trusted_network=trusted_network
        )
        service = _Service(name, storage, _take_worker_name(fleet.folder, stack), connection, inbox)
        http_url = stack.enter_context(monitor(http, service.metrics, service.problem, Page(name, storage)))
        stack.enter_context(connection)
        if not connection.wait_until_ready(10):
            advice = "Start it, or leave out --broker to use the embedded one" if broker else "See its log above"
            raise MixresError(f"{connection.describe_problem()}. {'Check it' if credentials.is_given else advice}.")
        if on_ready:
            on_ready({"broker": str(address), "http": http_url})
        service.run(stop or threading.Event())


def _take_worker_name(folder: Path, stack: ExitStack) -> str:
    """The same after a restart, and unlike that of any other worker that is running."""
    for number in itertools.count(1):
        with suppress(MixresError):
            stack.enter_context(locked(folder / f"serve-{number}.lock", if_taken="taken"))
            break
    return f"{name_from(socket.gethostname())}-{number}"


class _Service:
    def __init__(self, fleet_name: str, storage: Storage, worker: str, connection: Connection, inbox: Inbox) -> None:
        self.metrics = Metrics()
        self._name = fleet_name
        self._storage = storage
        self._connection = connection
        self._inbox = inbox
        store = Store(storage)
        store.sync()
        self._intake = Intake(store)
        self._roster = Roster(storage, worker)
        self._answering = Responder(Ledger(store.control), self._roster)
        self._assembler = Assembler(max_bytes=96 * 2**20)
        self._was_connected = True
        self._last_turn = self._last_commit = self._last_refresh = time.monotonic()
        self._next_chores = 0.0
        self._dropped = 0
        self._complained_of: set[str] = set()
        self._forget_complaints = 0.0

    def problem(self) -> str | None:
        if not self._connection.ready.is_set():
            return self._connection.describe_problem()
        return "ingest is stuck" if time.monotonic() - self._last_turn > _STUCK_SECONDS else self._intake.problem

    def run(self, stop: threading.Event) -> None:
        ended = threading.Event()
        upkeep = threading.Thread(target=self._keep_up, args=(ended,), daemon=True)
        upkeep.start()
        try:
            while not stop.is_set():
                self._take_messages()
                if self._intake.waiting_bytes:
                    with self.metrics.commit_seconds.time():
                        for device, receipt in self._intake.commit():
                            self._send_receipt(device, receipt)
                    self._last_commit = time.monotonic()
                self._last_turn = time.monotonic()
                if self._last_turn >= self._next_chores:
                    self._do_chores()
            self._do_chores()
        finally:
            ended.set()
            upkeep.join(30)

    def _take_messages(self) -> None:
        """Take what has come, so that a busy fleet shares commits and a quiet one does not wait."""
        message = self._inbox.take(0.2)
        deadline = time.monotonic() + _COMMIT_SECONDS
        while message is not None:
            self._handle(*message)
            now, waiting = time.monotonic(), self._intake.waiting_bytes
            if now > deadline or waiting > _COMMIT_BYTES:
                return
            rest = self._last_commit + _COMMIT_SECONDS - now if waiting < _WORTH_A_COMMIT_BYTES else 0.0
            message = self._inbox.take(max(0.005, rest))

    def _handle(self, topic: Topic, payload: bytes) -> None:
        self.metrics.received_bytes.inc(len(payload))
        try:
            match self._assembler.add(topic.device, topic.kind, payload):
                case ("batch", batch):
                    if receipt := self._intake.offer(topic.device, batch):
                        self._send_receipt(topic.device, receipt)
                case ("heartbeat", encoded):
                    heartbeat = Heartbeat.decode(encoded)
                    if heartbeat.probe:  # so that a device that starts just after a deploy hears of it
                        self._offer_news(unless_within=0.05)
                    for message in self._answering.on_heartbeat(topic.device, heartbeat):
                        self._send(*message)
                case ("fetch", encoded):
                    for message in self._answering.on_fetch(topic.device, Fetch.decode(encoded)):
                        self._send(*message)
        except (MixresError, OSError) as error:
            if topic.kind in ("heartbeat", "fetch"):
                self._complain(topic.device, f"passed over a {topic.kind}: {error}")
            else:
                self._send_receipt(topic.device, Receipt(status="retry", reason=str(error)[:500]))

    def _offer_news(self, *, unless_within: float) -> None:
        if time.monotonic() - self._last_refresh >= unless_within:
            for message in self._answering.refresh():
                self._send(*message)
            self._last_refresh = time.monotonic()

    def _do_chores(self) -> None:
        began = time.monotonic()
        with suppress(OSError, MixresError):  # a store that is full or away is reported when a batch meets it
            self._offer_news(unless_within=0)
            self._intake.erasures.refresh()
            self._roster.forget(lambda device: self._intake.erasures.has("device", device))
            self._roster.save()
            for message in self._answering.steer(lambda: last_sightings(self._storage)):
                self._send(*message)
        self.metrics.devices.set(sum(each.is_online for each in self._roster.devices.values()))
        self.metrics.inbox_bytes.set(self._inbox.size)
        self.metrics.dropped.inc((dropped := self._inbox.dropped) - self._dropped)
        self._dropped = dropped
        if self._connection.ready.is_set() != self._was_connected:
            self._was_connected = not self._was_connected
            if self._was_connected:
                _log.info("connected to the broker again")
            else:
                _log.warning("%s. Trying again; devices keep their batches.", self._connection.describe_problem())
        self._next_chores = time.monotonic() + max(1.0, 20 * (time.monotonic() - began))

    def _keep_up(self, ended: threading.Event) -> None:
        """On a thread of its own, so that merging files never holds up a receipt."""
        store = Store(self._storage)
        jobs = [Upkeep(table) for table in (store.summaries, store.predictions, store.labels)]
        while not ended.wait(_UPKEEP_SECONDS):
            try:
                self.metrics.merges.inc(sum(job.run() for job in jobs))
            except (OSError, MixresError) as error:
                _log.warning("cannot merge the store's small files now: %s", error)
                ended.wait(60)

    def _complain(self, device: str, complaint: str) -> None:
        """Once a minute for each device, and only for so many."""
        if time.monotonic() >= self._forget_complaints:
            self._complained_of, self._forget_complaints = set(), time.monotonic() + 60
        if device not in self._complained_of and len(self._complained_of) < _COMPLAINTS_A_MINUTE:
            self._complained_of.add(device)
            _log.warning("%s: %s", device, printable(complaint))

    def _send_receipt(self, device: str, receipt: Receipt) -> None:
        self.metrics.receipts.labels(receipt.status).inc()
        if receipt.status != "stored" and receipt.reason != self._intake.problem:
            verb = "rejected a batch" if receipt.status == "rejected" else "asked for a batch again"
            self._complain(device, f"{verb}: {receipt.reason}")
        self._send(device, "receipt", receipt.encode())

    def _send(self, device: str, kind: str, payload: bytes) -> None:
        for sent_kind, piece in split(kind, payload):
            if not self._connection.publish(str(Topic(self._name, "down", device, sent_kind)), piece):
                return
