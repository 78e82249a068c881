"""A file or a folder of recordings, replayed once."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, Self

from pydantic import PrivateAttr

from mixres_device.sources.files import FileSource
from mixres_device.sources.source import Surroundings
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.replay import infer_stream
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Capture
from mixres_shared.windowing.settings import Positive


class Recordings(FileSource):
    type: Literal["recordings"] = "recordings"
    speed: Positive | None = None
    senses_surroundings: ClassVar[bool] = False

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
        return self._open(self._listing(), surroundings)

    def _listing(self) -> Sequence[Entry]:
        if self._entries is None:
            self._entries = find_recordings(self.path, self.pattern, self.labels)
        return self._entries
