"""What became of the rows that reached the spool, and what went wrong, counted across restarts."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from mixres_shared.disk import sync
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Invalid, Message, NewerFormat, add_digest

_log = logging.getLogger(__name__)

_FILE_BYTES = 4096
"""Room for 64 counts, which is all that a heartbeat carries."""


class Saved(Message):
    counts: dict[str, int] = Field(default={})
    removing: list[str] = Field(default=[])
    """Files whose rows are in `counts` already, and that a crash may have left behind."""
    generation: int = 0
    """Rises with each save."""


class Tally:
    """Counts that survive a restart, a power cut and a full disk. Safe to use from several threads.

    They are written in turn over two files of a fixed size. Saving thus needs no free space, and a write that a
    power cut tears leaves the other file whole.
    """

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / "tally.json", folder / "tally-2.json")
        self._lock = threading.Lock()
        found = {turn: saved for turn, path in enumerate(self._paths) if (saved := _read(path))}
        newest = max(found, key=lambda turn: found[turn].generation, default=1)
        saved = found.get(newest, Saved())
        self._counts, self._generation, self._turn = Counter(saved.counts), saved.generation, 1 - newest
        self.left_behind = saved.removing
        for _ in self._paths:  # takes the room while there is some
            self._write(self.left_behind)
        sync(folder)

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._counts)

    def add(self, counts: Mapping[str, int]) -> None:
        if any(counts.values()):
            with self._lock:
                self._counts.update(counts)
                self._is_saved = False

    def remove(self, path: Path, counts: Mapping[str, int]) -> None:
        """Count a file's rows and delete it, such that a crash in between does neither or both."""
        with self._lock:
            self._counts.update(counts)
            self._write([path.name])
        path.unlink(missing_ok=True)

    def save(self) -> None:
        with self._lock:
            if not self._is_saved:
                self._write([])

    def _write(self, removing: list[str]) -> None:
        self._is_saved = False
        saved = Saved(counts=self._counts, removing=removing, generation=self._generation + 1)
        with suppress(OSError):  # the disk has never had room for the file, so the counts wait in memory
            _overwrite(self._paths[self._turn], add_digest(saved.header().ljust(_FILE_BYTES)))
            self._generation, self._turn, self._is_saved = saved.generation, 1 - self._turn, True


def _overwrite(path: Path, content: bytes) -> None:
    """Write over a file's own blocks, without first giving them up, and flush them to the disk."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())


def _read(path: Path) -> Saved | None:
    try:
        return Saved.decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except NewerFormat as error:
        raise MixresError(f"Cannot open the spool {path.parent}: {error}.") from None
    except (Damaged, Invalid):
        _log.warning("%s was damaged, so the latest counts may be missing", path)
        return None
