"""What the sources that read files have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationInfo, field_validator

from mixres_device.sources.source import ConfigPath, Surroundings, TableSource, from_config_folder
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry
from mixres_shared.recordings.intervals import is_per_recording
from mixres_shared.replay import open_capture
from mixres_shared.windowing.capture import Capture
from mixres_shared.windowing.settings import StreamSettings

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

    def trial(self, surroundings: Surroundings) -> Iterator[Capture]:
        entries = self._listing()
        return self._open(entries[:: len(entries) // _TRIED_FILES + 1], surroundings)

    @abstractmethod
    def _listing(self) -> Sequence[Entry]:
        """The files that can be read now."""

    def _open(self, entries: Iterable[Entry], surroundings: Surroundings) -> Iterator[Capture]:
        for entry in entries:
            try:
                capture = open_capture(entry, self.read_options(surroundings.settings))
            except MixresError as error:
                surroundings.count({"unreadable_files": 1})
                surroundings.report(error)
            else:
                yield capture
