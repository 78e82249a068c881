"""What a stream remembers of the files that it has read, so that it sends only what has changed in them."""

import json
import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)

MAX_ENTRIES = 100_000


class FileMemory:
    """An SQLite table of small JSON values by name, in which the oldest make way past `MAX_ENTRIES`.

    Losing it costs bytes and no data: intervals are sent again, and a file that has grown becomes a new recording.
    So it is never synced, and a stream goes on without it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_warned = False

    def recall(self, name: str) -> Any:
        """Return the value that was remembered under that name, or None."""
        rows = self._execute("SELECT value FROM memory WHERE name = ?", name) if self._path.exists() else []
        with suppress(ValueError, TypeError):
            return json.loads(rows[0][0]) if rows else None
        return None

    def remember(self, name: str, value: Any) -> None:
        """Keep a value under that name, in place of any other."""
        self._execute("INSERT OR REPLACE INTO memory VALUES (?, ?)", name, json.dumps(value))
        self._execute("DELETE FROM memory WHERE rowid <= (SELECT max(rowid) FROM memory) - ?", MAX_ENTRIES)

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("CREATE TABLE IF NOT EXISTS memory (name TEXT UNIQUE, value TEXT)")
                return database.execute(statement, parameters).fetchall()
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                _log.warning("cannot use %s (%s), so a file that grows may become two recordings", self._path, error)
            self._has_warned = True
            if type(error) is sqlite3.DatabaseError:  # damaged, rather than on a full disk
                with suppress(OSError):
                    self._path.unlink()
            return []
