"""How far each recording has been spooled, so that a restart goes on where it stopped and repeats nothing."""

import logging
import sqlite3
from collections.abc import Mapping
from pathlib import Path

_log = logging.getLogger(__name__)

MAX_RECORDINGS = 1_000_000


class Progress:
    """An SQLite table of the last window that was spooled, for each lane and recording.

    Losing it costs bytes but no data: windows are sent again, and datasets count each once.
    """

    def __init__(self, path: Path) -> None:
        self._unsaved: dict[tuple[str, int], int] = {}
        try:
            self._database = _open(path)
        except sqlite3.OperationalError as error:
            _log.warning("cannot use %s (%s), so a restart may send some windows again", path, error)
            self._database = _open(":memory:")
        except sqlite3.DatabaseError:
            _log.warning("%s was damaged, so recordings that were sent may be sent again", path)
            path.unlink()
            self._database = _open(path)

    def last_start(self, lane: str, recording: int) -> int:
        """Return the sample at which a recording's last window starts, or −1 if none was spooled."""
        query = "SELECT start FROM progress WHERE lane = ? AND recording = ?"
        try:
            saved: tuple[int] = self._database.execute(query, (lane, recording)).fetchone() or (-1,)
        except sqlite3.Error:
            saved = (-1,)
        return self._unsaved.get((lane, recording), saved[0])

    def advance(self, lane: str, starts: Mapping[int, int]) -> None:
        """Raise the recordings' last starts to these, and lower none."""
        self.set(lane, {recording: max(start, self.last_start(lane, recording)) for recording, start in starts.items()})

    def set(self, lane: str, starts: Mapping[int, int]) -> None:
        """Store the recordings' last starts, and forget the oldest entries past `MAX_RECORDINGS`."""
        self._unsaved |= {(lane, recording): start for recording, start in starts.items()}
        try:
            with self._database as database:
                rows = [(*key, start) for key, start in self._unsaved.items()]
                database.executemany("INSERT OR REPLACE INTO progress VALUES (?, ?, ?)", rows)
                database.execute(
                    "DELETE FROM progress WHERE rowid <= (SELECT max(rowid) FROM progress) - ?", (MAX_RECORDINGS,)
                )
            self._unsaved.clear()
        except sqlite3.Error:  # a full disk: the next call saves these too
            while len(self._unsaved) > MAX_RECORDINGS // 10:
                del self._unsaved[next(iter(self._unsaved))]

    def close(self) -> None:
        """Close the database."""
        self._database.close()


def _open(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, check_same_thread=False)
    database.execute(
        "CREATE TABLE IF NOT EXISTS progress (lane TEXT, recording INTEGER, start INTEGER, UNIQUE (lane, recording))"
    )
    return database
