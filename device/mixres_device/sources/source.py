"""What every source provides. A new one is one subclass and one entry in `AnySource`."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Capture
from mixres_shared.windowing.settings import Positive, StreamSettings


def from_config_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(from_config_folder)]
"""A path that starts at the config file's folder."""


class Stalled(MixresError):
    """A source has gone quiet, which may be nobody's fault."""


class SourceContext:
    """What a source is lent. These are for a trial, which stores nothing and ends at the first problem."""

    def __init__(self, device: str, stream_name: str, settings: StreamSettings, stop: threading.Event) -> None:
        self.device = device
        self.stream_name = stream_name
        self.settings = settings
        self.stop = stop
        self.reports = 0
        """How many problems were reported, by the source or about its captures."""
        self._memory: dict[str, Any] = {}

    def report(self, error: MixresError) -> None:
        """For a problem that the source can carry on after."""
        raise error

    def recovered(self) -> None:
        """A live source works, so its problems so far have passed."""

    def count(self, counts: Mapping[str, int]) -> None:
        pass

    def gap(self, seconds: float) -> None:
        """A live source goes on after that long without samples."""

    def label(self) -> tuple[str, float] | None:
        """What `device label` says now, and since when, in seconds since 1970. Safe to call from any thread."""
        return None

    def recall(self, what: str) -> Any:
        """What was remembered under that name, also by an earlier run with the same source; else None."""
        return self._memory.get(what)

    def remember(self, what: str, value: Any) -> None:
        """Anything small that JSON can hold."""
        self._memory[what] = value

    def is_done(self, key: int) -> bool:
        return False

    def mark_done(self, key: int) -> None:
        """Remember across restarts that all that was captured for this key is in the spool."""


class Source(BaseModel, ABC):
    """A source's fields are its keys in the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    reads_stdin: ClassVar[bool] = False
    is_sensor: ClassVar[bool] = True
    """False for a replay or a made-up signal, whose content the user has chosen."""

    @property
    def can_wait(self) -> bool:
        """Whether nothing is lost if it is read late. The agent then waits for room rather than evicting."""
        return False

    @property
    def is_backlog(self) -> bool:
        """Whether it is a job that someone waits for, so that problems are said once, at its end."""
        return self.can_wait

    @property
    def pace(self) -> float | None:
        """How many times faster than real time the agent should play it, if it has no pace of its own."""
        return None

    def stream(self, context: SourceContext) -> Stream | None:
        """The stream, if it is known before the first capture. Raises MixresError if the source cannot work."""
        return None

    @abstractmethod
    def captures(self, context: SourceContext) -> Iterator[Capture]: ...

    def trial(self, context: SourceContext) -> Iterator[Capture]:
        """What `device run --check` reads."""
        return self.captures(context)


class TableSource(Source):
    """A source of tables, with the readers' flags as keys."""

    rate_hz: Positive | None = None
    """The rate of tables that give none. By default, the stream's."""
    time_column: str | None = None
    time_unit: str | None = None
    label_column: str | None = None
    decimal: str | None = None
    timezone: str | None = None

    def read_options(self, settings: StreamSettings) -> ReadOptions:
        rate_hz = self.rate_hz or settings.rate_hz
        return ReadOptions(rate_hz, self.time_column, self.time_unit, self.label_column, self.decimal, self.timezone)


def random_identity() -> int:
    return secrets.randbits(64) - 2**63
