"""The audit finds the batches that ingest once confirmed and now lacks, as after a restore from a backup.

Each probe claims the last few confirmed batches. If ingest answers that some are missing, the next heartbeat claims
all that the device remembers, with a token. Only the answer that repeats this token is acted on, and only once, so an
answer that comes late or twice can never make a stored batch count as lost.
"""

import logging
import secrets
from typing import Any

from mixres_device.spool.spool import Spool
from mixres_shared.wire.control import MAX_CLAIMED_EDGES, MAX_CLAIMED_EPOCHS, Answer

_log = logging.getLogger(__name__)

_PROBE_EPOCHS = 2
_PROBE_EDGES = 16
_MOST_AUDITS = 8
"""One run of the agent makes no more, so that a store which confirms batches and never has them cannot drain it."""


class Audit:
    """Makes the claims that heartbeats carry, and acts on ingest's answers to them."""

    def __init__(self, device: str, spool: Spool) -> None:
        self.is_due = False
        """Whether the next probe should claim all that the device remembers."""
        self._device, self._spool = device, spool
        self._audits = 0
        self._token = secrets.token_hex(4)

    def claim(self) -> dict[str, Any]:
        """Return the keys that the next probe carries."""
        if self._audits >= _MOST_AUDITS:
            return {}
        if not self.is_due:
            recent = self._spool.stored_numbers(_PROBE_EPOCHS)
            return {"stored": {epoch: edges[-_PROBE_EDGES:] for epoch, edges in recent.items()}}
        self.is_due, stored, room = False, {}, MAX_CLAIMED_EDGES
        for epoch, edges in self._spool.stored_numbers(MAX_CLAIMED_EPOCHS).items():
            if room:
                stored[epoch] = edges[-room:]
                room -= len(stored[epoch])
        return {"stored": stored, "audit": self._token}

    def on_answer(self, answer: Answer) -> None:
        """Act on what ingest says that it lacks."""
        if not answer.missing or self._audits >= _MOST_AUDITS:
            return
        if answer.audit != self._token:
            self.is_due = self._spool.has_stored(answer.missing)
            return
        self.is_due, self._token, self._audits = False, secrets.token_hex(4), self._audits + 1
        queued, lost = self._spool.take_back(answer.missing)
        _log.warning(
            "ingest lacks rows of %s that it had confirmed, as after a restore: %s go again, and %s are lost",
            *(self._device, f"{queued:,}", f"{lost:,}"),
        )
