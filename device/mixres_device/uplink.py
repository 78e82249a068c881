"""The device's end of the conversation with ingest: batches and heartbeats up, receipts and releases down."""

import logging
import time
from collections import Counter

from mixres_device.config import DeviceConfig
from mixres_device.delivery import Delivery
from mixres_device.releases import Releases
from mixres_device.spool.spool import Spool
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import Connection
from mixres_shared.wire.control import Answer, Heartbeat, Receipt
from mixres_shared.wire.message import check_digest
from mixres_shared.wire.parts import MAX_WHOLE_BYTES, Assembler, split
from mixres_shared.wire.topics import Topic, parse_topic

_log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 300


class Uplink:
    def __init__(self, config: DeviceConfig, connection: Connection, spool: Spool, releases: Releases) -> None:
        self.sent_bytes: Counter[str] = Counter()
        """Payloads by what they carried, resends included: summaries, predictions or heartbeats."""
        self.last_progress = time.monotonic()
        """When a batch was last settled, or part of a release came; or when the wait that ingest asked for ends."""
        self.retry_reason: str | None = None
        self._config = config
        self._connection = connection
        self._spool = spool
        self._releases = releases
        self._delivery = Delivery()
        self._assembler = Assembler(max_bytes=MAX_WHOLE_BYTES + 2**20)
        self._session = 0
        self._wanted: dict[str, int] = {}
        self._last_heartbeat = Heartbeat()
        self._next_heartbeat = 0.0

    @property
    def is_heard(self) -> bool:
        return self._connection.ready.is_set() and self._delivery.is_heard

    @property
    def lacks_release(self) -> bool:
        state = Heartbeat(releases=self._releases.numbers(), refusals=self._releases.refusals)
        return any(state.lacks(stream, number) for stream, number in self._wanted.items())

    def step(self, timeout: float) -> None:
        """Wait for a message at most that long, then send whatever is due."""
        if (message := self._connection.receive(timeout)) and (topic := parse_topic(message[0])):
            try:
                self._handle(topic.kind, message[1])
            except MixresError as error:
                _log.warning("%s passed over a %s: %s", self._config.name, topic.kind, error)
        if not self._connection.ready.is_set():
            return
        now, last = time.monotonic(), self._last_heartbeat
        if self._session != self._connection.sessions:
            self._session = self._connection.sessions
            self._delivery.on_connected(now)
        has_news = (last.releases, last.refusals) != (self._releases.numbers(), self._releases.refusals)
        if self._delivery.should_probe(now, lacks_release=self.lacks_release):
            self.send_heartbeat(probe=True)
        elif self._delivery.is_heard and (has_news or now >= self._next_heartbeat):
            self.send_heartbeat()
        for batch in self._delivery.due(self._spool.batches(), now):
            if payload := self._spool.payload(batch):
                batch.maybe_sent = True
                self._delivery.on_sent(batch, check_digest(payload), now)
                self._send("batch", payload, batch.table)

    def send_heartbeat(self, *, probe: bool = False) -> None:
        self._last_heartbeat = Heartbeat(
            probe=probe,
            releases=self._releases.numbers(),
            refusals=self._releases.refusals,
            spooled=self._spool.waiting_rows(),
            counts={name: count for name, count in self._spool.tally.counts().items() if not name.startswith("stored")},
        )
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        self._send("heartbeat", self._last_heartbeat.encode(), "heartbeats")

    def _handle(self, kind: str, payload: bytes) -> None:
        if kind == "part":
            self.last_progress = time.monotonic()
        match self._assembler.add("ingest", kind, payload):
            case ("receipt", receipt):
                self._on_receipt(Receipt.decode(receipt))
            case ("answer", encoded):
                answer, now = Answer.decode(encoded), time.monotonic()
                self._wanted = answer.releases
                self._delivery.on_answer(now, answer.wait_seconds)
                if answer.wait_seconds:
                    self.last_progress = now + answer.wait_seconds
            case ("release", release):
                self._releases.offer(release)

    def _on_receipt(self, receipt: Receipt) -> None:
        if receipt.status == "retry":
            self.retry_reason = receipt.reason
        if batch := self._delivery.on_receipt(receipt, time.monotonic()):
            self._spool.remove(batch, receipt.status)
            self.last_progress, self.retry_reason = time.monotonic(), None
            if receipt.status == "rejected":
                _log.warning(
                    "ingest rejected %d rows of %s, and keeps them in quarantine: %s",
                    batch.rows,
                    self._config.name,
                    receipt.reason,
                )

    def _send(self, kind: str, payload: bytes, counted_as: str) -> None:
        for sent_kind, piece in split(kind, payload):
            if not self._connection.publish(str(Topic(self._config.fleet, "up", self._config.name, sent_kind)), piece):
                return
            self.sent_bytes[counted_as] += len(piece)
