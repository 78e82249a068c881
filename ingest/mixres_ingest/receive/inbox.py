"""The queue of messages that have arrived and await handling."""

import threading
from collections import OrderedDict, deque

from mixres_shared.wire.transport import Topic, parse_topic

MAX_BYTES = 128 * 2**20
MAX_DEVICE_MESSAGES = 400
"""How many messages one device may have waiting. It is enough for all the parts of the largest batch."""
_OVERHEAD_BYTES = 500
"""The memory that a message is taken to need besides its payload."""


class Inbox:
    """A bounded queue that serves devices in turn, so that a device that floods it delays only itself.

    One thread may put while another takes. A message that does not fit is dropped, and its device sends it again.
    """

    def __init__(self) -> None:
        self.size = 0
        """The bytes that are waiting."""
        self.dropped = 0
        self._queues: OrderedDict[str, deque[tuple[Topic, bytes]]] = OrderedDict()
        self._changed = threading.Condition()

    def put(self, topic_text: str, payload: bytes) -> None:
        """Queue a message, or count it as dropped if there is no room or its topic is not one of ours."""
        topic, size = parse_topic(topic_text), len(payload) + _OVERHEAD_BYTES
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
        """Return the oldest message of the device whose turn it is, or None if none comes within `timeout` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._queues, timeout):
                return None
            device, queue = self._queues.popitem(last=False)
            topic, payload = queue.popleft()
            self.size -= len(payload) + _OVERHEAD_BYTES
            if queue:
                self._queues[device] = queue
            return topic, payload
