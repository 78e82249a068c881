"""Reading the files of a collection as one stream."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions, Recording, open_recording
from mixres_shared.recordings.collection import Entry
from mixres_shared.recordings.intervals import intervals_for
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Capture
from mixres_shared.windowing.settings import StreamSettings

_log = logging.getLogger(__name__)
_SAMPLED_FILES = 9
_MAX_WARNINGS = 20


def open_capture(entry: Entry, options: ReadOptions) -> Capture:
    """A file is known by the first 64 bits of its SHA-256."""
    recording = open_recording(entry.path, options)
    try:
        with entry.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise MixresError(f"Cannot read {entry.path}: {error.strerror}.") from None
    intervals = intervals_for(recording, options.labels) if options.labels else None
    return Capture(recording, int.from_bytes(digest[:8], "big", signed=True), entry.fields, intervals)


def infer_stream(entries: Sequence[Entry], options: ReadOptions, settings: StreamSettings, name: str | None) -> Stream:
    """The stream that most of a few files, spread over the collection, suggest."""
    streams, problems = [], []
    for entry in entries[:: -(-len(entries) // _SAMPLED_FILES)]:
        try:
            streams.append(settings.stream_like(open_recording(entry.path, options), name))
        except MixresError as error:
            problems.append(error)
    if not streams:
        raise problems[0]
    return Counter(streams).most_common(1)[0][0]


class WarningLog:
    """Logs each kind of warning for the first file that earns it, since a folder's files tend to be alike."""

    def __init__(self, reword: Callable[[str], str] = str) -> None:
        self._reword = reword
        self._seen: set[str] = set()

    def log(self, recording: Recording) -> None:
        for warning in recording.warnings:
            kind = re.sub(r"[0-9.,]+", "", warning)
            if kind not in self._seen and len(self._seen) < _MAX_WARNINGS:
                self._seen.add(kind)
                _log.warning("%s: %s", recording.path, self._reword(warning))
