"""What the sources that read files share, and the source that replays a file or a folder once."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import PrivateAttr, ValidationInfo, field_validator

from mixres_device.sources.source import ConfigPath, SourceContext, TableSource, from_config_folder
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.recordings.intervals import is_per_recording
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Capture, infer_stream, open_capture
from mixres_shared.windowing.settings import Positive, StreamSettings

_TRIED_FILES = 200


class FileSource(TableSource):
    path: ConfigPath
    pattern: str | None = None
    labels: str | None = None

    @field_validator("labels")
    @classmethod
    def _from_config_folder(cls, labels: str | None, info: ValidationInfo) -> str | None:
        return str(from_config_folder(Path(labels), info)) if labels and not is_per_recording(labels) else labels

    def read_options(self, settings: StreamSettings) -> ReadOptions:
        return replace(super().read_options(settings), labels=self.labels)

    def trial(self, context: SourceContext) -> Iterator[Capture]:
        entries = self._listing()
        return self._open(entries[:: len(entries) // _TRIED_FILES + 1], context)

    @abstractmethod
    def _listing(self) -> Sequence[Entry]:
        """The files that can be read now."""

    def _open(self, entries: Iterable[Entry], context: SourceContext) -> Iterator[Capture]:
        for entry in entries:
            try:
                capture = open_capture(entry, self.read_options(context.settings))
            except MixresError as error:
                context.count({"unreadable_files": 1})
                context.report(error)
            else:
                yield capture


class Recordings(FileSource):
    type: Literal["recordings"] = "recordings"
    speed: Positive | None = None
    is_sensor: ClassVar[bool] = False

    _entries: Sequence[Entry] | None = PrivateAttr(None)
    _stream: Stream | None = PrivateAttr(None)

    def limited_to(self, entries: Sequence[Entry], stream: Stream) -> Self:
        """One emulated device's share of a collection, whose stream is settled already."""
        share = self.model_copy()
        share._entries, share._stream = entries, stream
        return share

    @property
    def can_wait(self) -> bool:
        return self.speed is None

    @property
    def pace(self) -> float | None:
        return self.speed

    def stream(self, context: SourceContext) -> Stream:
        settings, name = context.settings, context.stream_name
        return self._stream or infer_stream(self._listing(), self.read_options(settings), settings, name)

    def captures(self, context: SourceContext) -> Iterator[Capture]:
        return self._open(self._listing(), context)

    def _listing(self) -> Sequence[Entry]:
        if self._entries is None:
            self._entries = find_recordings(self.path, self.pattern, self.labels)
        return self._entries
