"""Messages that await handling, taken from each device in turn, so that one that floods delays only itself."""

import threading
from collections import OrderedDict, deque

from mixres_shared.wire.transport import Topic, parse_topic

MAX_BYTES = 128 * 2**20
MAX_DEVICE_MESSAGES = 400
"""Enough for the parts of the largest batch."""
_BOOKKEEPING_BYTES = 500


class Inbox:
    """What does not fit is dropped, and its device sends it again."""

    def __init__(self) -> None:
        self.size = 0
        self.dropped = 0
        self._queues: OrderedDict[str, deque[tuple[Topic, bytes]]] = OrderedDict()
        self._changed = threading.Condition()

    def put(self, topic_text: str, payload: bytes) -> None:
        topic, size = parse_topic(topic_text), len(payload) + _BOOKKEEPING_BYTES
        with self._changed:
            waiting = len(self._queues.get(topic.device, ())) if topic else 0
            # Half the room is kept for devices that have nothing waiting.
            if not topic or waiting >= MAX_DEVICE_MESSAGES or self.size + size > MAX_BYTES // (2 if waiting else 1):
                self.dropped += 1
                return
            self._queues.setdefault(topic.device, deque()).append((topic, payload))
            self.size += size
            self._changed.notify()

    def take(self, timeout: float) -> tuple[Topic, bytes] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._queues, timeout):
                return None
            device, queue = self._queues.popitem(last=False)
            topic, payload = queue.popleft()
            self.size -= len(payload) + _BOOKKEEPING_BYTES
            if queue:
                self._queues[device] = queue
            return topic, payload
