"""The stage between the inbox and the intake, which joins a message's parts and reads a batch's Parquet.

Reading takes half of ingest's time and needs nothing from the store. So it has a thread of its own, which reads the
next batches while the last ones are being committed.
"""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa

from mixres_ingest.receive.inbox import Inbox
from mixres_ingest.receive.validation import open_batch, read_rows
from mixres_shared.errors import MixresError
from mixres_shared.wire.batch import BatchHeader
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, check_digest
from mixres_shared.wire.reference import Definition, UnknownStream, spelt_out
from mixres_shared.wire.transport import Assembler, Topic, without_heartbeat

AHEAD_BYTES = 24 * 2**20
"""The reader waits once the messages that it has read take this much memory."""
_PARTS_BYTES = 96 * 2**20
_MESSAGE_BYTES = 2000
"""The memory that a message is taken to need besides its payload and its rows."""


@dataclass(slots=True)
class ReadBatch:
    """A batch, as far as it could be read. It has either its `rows`, whose values are not checked yet, or a `fault`."""

    payload: bytes
    digest: str | None = None
    header: BatchHeader | None = None
    rows: pa.Table | None = None
    fault: Damaged | NewerFormat | Invalid | None = None
    size: int = 0
    """Roughly how much memory it will take once its rows have the store's columns."""
    had_reference: bool = False
    """Whether it came with a reference for its stream, which `payload` has spelt out."""


def read_batch(payload: bytes, definitions: Mapping[str, Definition] | None = None) -> ReadBatch:
    """Check a batch's digest, and read its header and its rows. It may refer to one of these streams' `definitions`."""
    batch = ReadBatch(payload, size=len(payload))
    try:
        batch.payload = spelt_out(payload, definitions or {})
        batch.had_reference, payload = batch.payload is not payload, batch.payload
        batch.digest = check_digest(payload)
        batch.header = (opened := open_batch(payload)).header
        batch.rows = rows = read_rows(opened)
        batch.size += rows.get_total_buffer_size() + 100 * len(rows)
    except UnknownStream as error:
        batch.digest, batch.fault = error.digest, error
    except (Damaged, NewerFormat, Invalid) as error:
        batch.fault = error
    return batch


@dataclass(frozen=True, slots=True)
class Arrival:
    """A whole message from a device. Its content is a batch, any other payload, or why its parts are bad."""

    device: str
    kind: str
    content: ReadBatch | bytes | MixresError
    size: int


class Reader:
    """Takes messages from an inbox on one thread, with `run`, and hands them over whole to another, with `take`.

    `definitions` has the streams that a batch may refer to, and the other thread may add to it.
    """

    def __init__(self, inbox: Inbox, definitions: Mapping[str, Definition]) -> None:
        self.received_bytes, self._definitions = 0, definitions
        self._inbox, self._assembler = inbox, Assembler(max_bytes=_PARTS_BYTES)
        self._ready: list[Arrival] = []
        self._size = 0
        self._changed = threading.Condition()

    @property
    def is_behind(self) -> bool:
        """Whether any message is waiting, read or not."""
        return bool(self._size or self._inbox.size)

    def run(self, ended: threading.Event) -> None:
        """Read messages until `ended` is set."""
        while not ended.is_set():
            with self._changed:
                has_room = self._changed.wait_for(lambda: self._size < AHEAD_BYTES, 0.2)
            if has_room and (message := self._inbox.take(0.2)) and (arrivals := list(self._read(*message))):
                with self._changed:
                    self._ready += arrivals
                    self._size += sum(each.size for each in arrivals)
                    self._changed.notify()

    def take(self, timeout: float) -> list[Arrival]:
        """Return all the messages that are ready, oldest first, or none if none is within `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready, timeout)
            taken, self._ready, self._size = self._ready, [], 0
            self._changed.notify()
            return taken

    def _read(self, topic: Topic, payload: bytes) -> Iterator[Arrival]:
        """Yield the message that a payload is or completes, if any, after the heartbeat that may ride on a batch."""
        self.received_bytes += len(payload)
        device, kind = topic.device, topic.kind
        try:
            whole = self._assembler.add(device, kind, payload)
        except MixresError as error:
            yield Arrival(device, kind, error, _MESSAGE_BYTES)
            return
        match whole:
            case ("batch", payload):
                payload, heartbeat = without_heartbeat(payload)
                if heartbeat:
                    yield Arrival(device, "heartbeat", heartbeat, len(heartbeat) + _MESSAGE_BYTES)
                batch = read_batch(payload, self._definitions)
                yield Arrival(device, "batch", batch, batch.size + _MESSAGE_BYTES)
            case (kind, payload):
                yield Arrival(device, kind, payload, len(payload) + _MESSAGE_BYTES)
