"""Writing a journal, which is a batch in the making. Its format is in `mixres_shared.wire.journal`."""

import os
import time
from pathlib import Path

import pyarrow as pa

from mixres_shared.disk import sync
from mixres_shared.wire.journal import JournalHeader, frame


class Journal:
    """A new journal file that is open for appending. `size` is its length in bytes."""

    def __init__(self, path: Path, header: JournalHeader) -> None:
        self.path = path
        self.header = header
        self.rows = 0
        self.size = 0
        self.estimate = 0.0
        """About how many bytes the sealed batch will have."""
        self.last_starts: dict[int, int] = {}
        self.opened = time.monotonic()
        self._is_synced = self._is_listed = False
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_EXCL, 0o600)
        try:
            self._write(header.encode())
        except OSError:
            self.close()
            path.unlink()
            raise

    def append(self, rows: pa.RecordBatch, estimate: float) -> None:
        """Write rows as one frame. `estimate` is how many bytes they will add to the batch."""
        self._write(rows.serialize().to_pybytes())
        self.rows += len(rows)
        self.estimate += estimate
        for recording, start in last_starts(rows).items():
            self.last_starts[recording] = max(start, self.last_starts.get(recording, start))

    def sync(self) -> None:
        """Make the rows so far, and the file's name, survive a power cut."""
        if not self._is_synced:
            os.fsync(self._descriptor)
            if not self._is_listed:
                sync(self.path.parent)
            self._is_synced = self._is_listed = True

    def close(self) -> None:
        """Close the file, without syncing it."""
        os.close(self._descriptor)

    def _write(self, body: bytes) -> None:
        """Write a whole frame, or on a full disk, nothing."""
        whole = frame(body, self.rows)
        left = memoryview(whole)
        try:
            while left:
                left = left[os.write(self._descriptor, left) :]
        except OSError:
            os.ftruncate(self._descriptor, self.size)
            raise
        self.size += len(whole)
        self._is_synced = False


def last_starts(rows: pa.RecordBatch | pa.Table) -> dict[int, int]:
    """Return, for each recording, the latest sample at which one of these rows starts. They may be in any order."""
    return dict(sorted(zip(rows["recording"].to_pylist(), rows["start"].to_pylist(), strict=True)))
