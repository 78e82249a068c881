"""`device label`: what is going on now, kept in a file that the running agent reads."""

import time
from pathlib import Path

from pydantic import Field

from mixres_device.config import DeviceConfig
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.recordings.table import clean_label
from mixres_shared.stream import MAX_TEXT_LENGTH
from mixres_shared.wire.message import Message


class _Saved(Message):
    label: str = Field(min_length=1, max_length=MAX_TEXT_LENGTH)
    since: float
    until: float | None = None
    """Seconds since 1970."""


class CurrentLabel:
    def __init__(self, state: Path, stream: str) -> None:
        self._path = state / "labels" / f"{stream}.json"
        self._cached: tuple[tuple[int, int], _Saved] | None = None

    def set(self, label: str | None, seconds: float | None = None) -> None:
        if label is None:
            self._path.unlink(missing_ok=True)
            return
        now, current = time.time(), self.get()
        since = current[1] if current and current[0] == label else now
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, _Saved(label=label, since=since, until=seconds and now + seconds).encode())
        except OSError as error:
            self._path.unlink(missing_ok=True)
            raise MixresError(f"Cannot write {self._path}: {error.strerror}. The stream is unlabelled now.") from None

    def get(self) -> tuple[str, float] | None:
        """The label, and since when."""
        try:
            found = self._path.stat()
            version = (found.st_ino, found.st_mtime_ns)
            if self._cached is None or self._cached[0] != version:
                self._cached = (version, _Saved.decode(self._path.read_bytes()))
        except (OSError, MixresError):  # no label is safer than a wrong one
            return None
        saved = self._cached[1]
        return (saved.label, saved.since) if saved.until is None or time.time() < saved.until else None


def set_label(config: DeviceConfig, text: str | None, *, stream: str | None, seconds: float | None) -> list[str]:
    """Label one live stream, or all of them; None stops that. Returns their names."""
    label = clean_label(text or "")
    if text is not None and not 0 < len(label or "") <= MAX_TEXT_LENGTH:
        raise MixresError(f"A label has 1 to {MAX_TEXT_LENGTH} characters, and is no word for a missing value.")
    if seconds is not None and not 0 < seconds <= 1e9:
        raise MixresError(f"--for takes a positive number of seconds, not {seconds}.")
    chosen = [name for name, each in config.streams.items() if not each.source.can_wait and stream in (None, name)]
    if not chosen:
        wanted = "live stream" if stream is None else f"live stream '{stream}'"
        raise MixresError(f"The device has no {wanted}. Files take their labels from a pattern, a column or intervals.")
    for name in chosen:
        CurrentLabel(config.state, name).set(label, seconds)
    return chosen
