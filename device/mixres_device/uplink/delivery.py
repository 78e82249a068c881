"""Delivery decides when to send which batch, and when only to probe. It knows neither sockets nor clocks."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from mixres_device.spool.batch import Batch
from mixres_shared.wire.control import Receipt

MAX_IN_FLIGHT = 4
_RECEIPT_SECONDS = 5.0
_SLOW_LINK_BYTES_PER_SECOND = 20_000
_LONGEST_PAUSE_SECONDS = 300.0
_LONGEST_PROBE_PAUSE_SECONDS = 60.0


@dataclass
class _Attempt:
    digest: str
    tries: int = 0
    deadline: float | None = None
    """When to stop waiting for the receipt. It is None while the batch is not in flight."""
    not_before: float = 0.0


class Delivery:
    """Tracks the batches in flight, and retries them after pauses that grow.

    `now` is in seconds, by any steady clock.
    """

    def __init__(self, jitter: random.Random | None = None) -> None:
        self.is_heard = False
        """Whether ingest is known to be listening."""
        self._jitter = jitter or random.Random()
        self._attempts: dict[Batch, _Attempt] = {}
        self._probes = 0
        self._next_probe = 0.0
        self._retries = 0
        self._paused_until = 0.0

    def on_connected(self, now: float) -> None:
        """Begin again with a probe, since what was in flight on the last connection may be lost."""
        self.is_heard, self._probes, self._next_probe = False, 0, now
        for attempt in self._attempts.values():
            attempt.deadline = None

    def should_probe(self, now: float, *, is_pending: bool = False) -> bool:
        """Return whether to send a probe now, which is a heartbeat that ingest answers.

        The caller must then send it.
        """
        if self.is_heard and not is_pending:
            self._probes = 0
            return False
        if now < self._next_probe:
            return False
        self._next_probe = now + self._pause(self._probes, _LONGEST_PROBE_PAUSE_SECONDS)
        self._probes += 1
        return True

    def on_answer(self, now: float, wait_seconds: float = 0.0) -> None:
        """Note that ingest has answered a probe, and how long it wants the device to hold its batches."""
        self.is_heard = True
        self._paused_until = max(self._paused_until, now + wait_seconds)

    def due(self, batches: Iterable[Batch], now: float) -> list[Batch]:
        """Return which of the spool's batches to send now. The caller reports each through `on_sent`."""
        batches = list(batches)
        self._attempts = {batch: self._attempts[batch] for batch in batches if batch in self._attempts}
        for attempt in self._attempts.values():
            if attempt.deadline is not None and now >= attempt.deadline:
                attempt.deadline, self.is_heard = None, False
                attempt.not_before = now + self._pause(attempt.tries - 1, _LONGEST_PAUSE_SECONDS)
        if not self.is_heard or now < self._paused_until:
            return []
        held = {batch for batch, each in self._attempts.items() if each.deadline is not None or now < each.not_before}
        return [batch for batch in batches if batch not in held][: max(0, MAX_IN_FLIGHT - len(self._in_flight()))]

    def on_begun(self, batch: Batch, digest: str) -> None:
        """Note that a batch has begun to go.

        If ingest kept parts of an earlier try, its receipt may precede its last part.
        """
        self._attempts.setdefault(batch, _Attempt(digest))

    def on_sent(self, batch: Batch, digest: str, now: float) -> None:
        """Note that all of a batch has gone, and start waiting for its receipt."""
        attempt = self._attempts.setdefault(batch, _Attempt(digest))
        queued_bytes = batch.size + sum(each.size for each in self._in_flight())
        patience = _RECEIPT_SECONDS + queued_bytes / _SLOW_LINK_BYTES_PER_SECOND
        attempt.deadline = now + patience * 2 ** min(attempt.tries, 4)
        attempt.tries += 1

    def on_receipt(self, receipt: Receipt, now: float) -> Batch | None:
        """Return the batch that a receipt settles for good, if any. Only the batch's exact digest can do that."""
        batch = next((each for each, attempt in self._attempts.items() if attempt.digest == receipt.batch), None)
        if batch is None:
            return None
        self.is_heard = True
        if receipt.status != "retry":
            del self._attempts[batch]
            self._retries = 0
            return batch
        attempt = self._attempts[batch]
        attempt.deadline, attempt.not_before = None, now + self._pause(attempt.tries, _LONGEST_PAUSE_SECONDS)
        if now >= self._paused_until:  # the cause may be a full disk, which would refuse the others too
            self._paused_until = now + self._pause(self._retries, _LONGEST_PROBE_PAUSE_SECONDS)
            self._retries += 1
        return None

    def _in_flight(self) -> list[Batch]:
        return [batch for batch, attempt in self._attempts.items() if attempt.deadline is not None]

    def _pause(self, failures: int, longest: float) -> float:
        return min(2.0 ** min(failures, 20), longest) * self._jitter.uniform(0.5, 1.0)
