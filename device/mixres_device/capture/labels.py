"""The label that `device label` gives to what is going on now. It is kept in a file that the running agent reads."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from mixres_device.config import DeviceConfig
from mixres_shared.disk import make_private_folder, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.recordings.table.cells import clean_label
from mixres_shared.stream import MAX_TEXT_LENGTH
from mixres_shared.wire.message import Message

_DEFAULT_SECONDS = 3600
"""The longest that a label lasts unless the user gives it a duration."""
_CLOCK_SLACK_SECONDS = 60


class Label(Message):
    """A label and the span in which it holds. Times are in seconds since 1970."""

    label: str = Field(min_length=1, max_length=MAX_TEXT_LENGTH)
    since: float
    until: float
    ends_with: Literal["this run", "next run"] | None = None
    """The run of the agent whose end also ends the label. One that was given a duration has none."""


class CurrentLabel:
    """The label of one live stream, which the `device label` command writes and the agent reads."""

    def __init__(self, state: Path, stream: str) -> None:
        self._path = state / "labels" / f"{stream}.json"
        self._cached: tuple[tuple[int, int], Label] | None = None

    def set(self, label: Label | None) -> None:
        """Replace the label, or with None remove it."""
        if label is None:
            self._path.unlink(missing_ok=True)
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, label.encode())
        except OSError as error:
            self._path.unlink(missing_ok=True)
            raise MixresError(f"Cannot write {self._path}: {error.strerror}. The stream is unlabelled now.") from None

    def get(self, *, is_running: bool = True) -> Label | None:
        """Return the label in force. `is_running` says whether the agent runs."""
        try:
            found = self._path.stat()
            version = (found.st_ino, found.st_mtime_ns)
            if self._cached is None or self._cached[0] != version:
                self._cached = (version, Label.decode(self._path.read_bytes()))
        except (OSError, MixresError):  # no label is safer than a wrong one
            return None
        label = self._cached[1]
        # A clock that was set back would otherwise stretch the label by as much.
        is_due = label.since - _CLOCK_SLACK_SECONDS <= time.time() < label.until
        return label if is_due and (is_running or label.ends_with != "this run") else None

    def begin_run(self) -> None:
        """End a label that belonged to the agent's last run, however that ended, and take over one that waits."""
        label = self.get(is_running=False)
        with suppress(OSError, MixresError):
            if label is None:
                self.set(None)
            elif label.ends_with:
                self.set(label.model_copy(update={"ends_with": "this run"}))


def set_label(
    config: DeviceConfig, text: str | None, *, stream: str | None, seconds: float | None, is_running: bool
) -> dict[str, Label | None]:
    """Label one live stream or all of them, or with no text stop doing so. Returns each stream's new label."""
    name = clean_label(text or "")
    if text is not None and not 0 < len(name or "") <= MAX_TEXT_LENGTH:
        raise MixresError(f"A label has 1 to {MAX_TEXT_LENGTH} characters, and is no word for a missing value.")
    if seconds is not None and not 0 < seconds <= 1e9:
        raise MixresError("--for takes a duration above zero and under 30 years, like 90s, 20min or 8h.")
    chosen = [each for each, own in config.streams.items() if not own.source.can_wait and stream in (None, each)]
    if not chosen:
        wanted = "live stream" if stream is None else f"live stream '{stream}'"
        raise MixresError(f"The device has no {wanted}. Files take their labels from a pattern, a column or intervals.")
    make_private_folder(config.state)
    labels: dict[str, Label | None] = dict.fromkeys(chosen)
    for each in chosen:
        current, now = CurrentLabel(config.state, each), time.time()
        if name:
            before = current.get(is_running=is_running)
            labels[each] = Label(
                label=name,
                since=before.since if before and before.label == name else now,
                until=now + (seconds or _DEFAULT_SECONDS),
                ends_with=None if seconds else "this run" if is_running else "next run",
            )
        current.set(labels[each])
    return labels
