"""Fetching a model piece by piece into a file. This is a state machine that knows neither sockets nor clocks."""

import hashlib
import math
from pathlib import Path

from mixres_shared.disk import sync
from mixres_shared.wire.control import MAX_PIECES, Fetch
from mixres_shared.wire.documents import Manifest
from mixres_shared.wire.transport import PART_BYTES

_FIRST_BYTES = 16_000
_PATIENCE_SECONDS = 2.0
_SLOW_LINK_BYTES_PER_SECOND = 10_000
_MOST_DOUBLINGS = 6


class Download:
    """One model on its way to the file `target`. It resumes wherever an earlier run stopped.

    It asks for twice as much each time that all has come, and begins small again when something is lost.
    """

    def __init__(self, number: int, manifest: Manifest, target: Path) -> None:
        self.number, self.manifest, self.target = number, manifest, target
        self.partial = target.with_suffix(".fetching")
        if target.exists():
            self.have = manifest.model_bytes
        else:
            self.have = min(self.partial.stat().st_size, manifest.model_bytes) if self.partial.exists() else 0
        self._may_start_again = self.have > 0
        """Whether the file began in an earlier run, so that a power cut may have damaged it."""
        self._early: dict[int, bytes] = {}
        """The pieces that came ahead of their turn, by offset."""
        self._asked_to, self._at_once, self._losses = 0, _FIRST_BYTES, 0
        self._patience = self._deadline = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether all of the model's bytes are on the disk."""
        return self.have >= self.manifest.model_bytes

    def due(self, now: float, most_bytes: int) -> Fetch | None:
        """Return what to ask for now, if anything. Once it is sent, the caller reports that through `on_asked`."""
        if self._asked_to > self.have and now >= self._deadline:
            self._asked_to, self._at_once, self._losses = 0, _FIRST_BYTES, self._losses + 1
        if self.is_whole or self._asked_to > self.have:
            return None
        size = min(self._at_once, most_bytes, min(self._early, default=self.manifest.model_bytes) - self.have)
        pieces = math.ceil(size / PART_BYTES)
        return Fetch(number=self.number, offset=self.have, piece_bytes=math.ceil(size / pieces), pieces=pieces)

    def on_asked(self, fetch: Fetch, now: float) -> None:
        """Note that a fetch was sent, and start waiting for its pieces."""
        self._asked_to = min(fetch.offset + fetch.pieces * fetch.piece_bytes, self.manifest.model_bytes)
        wait = _PATIENCE_SECONDS + fetch.piece_bytes / _SLOW_LINK_BYTES_PER_SECOND
        self._patience = wait * 2 ** min(self._losses, _MOST_DOUBLINGS)
        self._deadline = now + self._patience

    def on_connected(self) -> None:
        """Forget what was asked for on the last connection, so that it is asked for again at once."""
        self._asked_to = self._losses = 0

    def add(self, offset: int, body: bytes, now: float) -> None:
        """Take one piece of the model. Pieces may come in any order, any number of times."""
        is_ahead = offset > self.have and len(self._early) >= MAX_PIECES
        if is_ahead or not self.have < offset + len(body) <= self.manifest.model_bytes or not body:
            return
        self._early[offset] = body
        self._deadline, self._losses = now + self._patience, 0
        while self._early and (first := min(self._early)) <= self.have:
            with self.partial.open("ab") as file:
                self.have += file.write(self._early.pop(first)[self.have - first :])
        if self.have == self._asked_to:
            self._at_once = min(2 * self._at_once, MAX_PIECES * PART_BYTES)

    def finish(self) -> bool:
        """Move the whole file to `target` and return True if its digest is the signed one. Otherwise delete it."""
        path = self.target if self.target.exists() else self.partial
        with path.open("rb") as file:
            is_right = hashlib.file_digest(file, "sha256").hexdigest() == self.manifest.model_sha256
        if is_right:
            sync(path)
            path.replace(self.target)
        else:
            path.unlink()
        return is_right

    def start_again(self) -> bool:
        """Start afresh after a wrong digest. Returns False if all came in this run, so a retry would bring the same."""
        may, self._may_start_again = self._may_start_again, False
        if may:
            self._asked_to = self.have = 0
        return may
