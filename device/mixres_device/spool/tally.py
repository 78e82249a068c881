"""What became of the rows that reached the spool, and what went wrong, counted across restarts."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Invalid, Message, NewerFormat

_log = logging.getLogger(__name__)


class Saved(Message):
    counts: dict[str, int] = Field(default={})
    removing: list[str] = Field(default=[])
    """Files whose rows are in `counts` already, and that a crash may have left behind."""


class Tally:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._is_saved = True
        try:
            saved = Saved.decode(path.read_bytes())
        except FileNotFoundError:
            saved = Saved()
        except NewerFormat as error:
            raise MixresError(f"Cannot open the spool {path.parent}: {error}.") from None
        except (Damaged, Invalid):
            _log.warning("%s was damaged, so the counts start again from zero", path)
            saved = Saved()
        self._counts = Counter(saved.counts)
        self.left_behind = saved.removing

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
        self.add(counts)
        self.save(removing=path)
        path.unlink(missing_ok=True)

    def save(self, removing: Path | None = None) -> None:
        with self._lock, suppress(OSError):  # on a full disk, the counts wait in memory
            if removing or not self._is_saved:
                saved = Saved(counts=self._counts, removing=[removing.name] if removing else [])
                write_atomically(self._path, saved.encode())
                self._is_saved = True
