"""A file or a folder of recordings, replayed once."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import PrivateAttr

from mixres_device.sources.source import ConfigPath, Source, Surroundings
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.replay import infer_stream, open_capture
from mixres_shared.stream import Stream
from mixres_shared.stream_settings import Positive, StreamSettings
from mixres_shared.windows import Capture


class Recordings(Source):
    type: Literal["recordings"] = "recordings"
    path: ConfigPath
    pattern: str | None = None
    rate_hz: Positive | None = None
    """The rate of files that state none. By default, the stream's."""
    time_column: str | None = None
    time_unit: str | None = None
    label_column: str | None = None
    decimal: str | None = None
    speed: Positive | None = None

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

    def stream(self, surroundings: Surroundings) -> Stream:
        settings, name = surroundings.settings, surroundings.stream_name
        return self._stream or infer_stream(self._listing(), self.read_options(settings), settings, name)

    def captures(self, surroundings: Surroundings) -> Iterator[Capture]:
        for entry in self._listing():
            try:
                yield open_capture(entry, self.read_options(surroundings.settings))
            except MixresError as error:
                surroundings.report(error)

    def _listing(self) -> Sequence[Entry]:
        if self._entries is None:
            self._entries = find_recordings(self.path, self.pattern)
        return self._entries

    def read_options(self, settings: StreamSettings) -> ReadOptions:
        rate_hz = self.rate_hz or settings.rate_hz
        return ReadOptions(rate_hz, self.time_column, self.time_unit, self.label_column, self.decimal)
