"""What every source provides. A new one is one subclass and one entry in `AnySource`."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream
from mixres_shared.stream_settings import StreamSettings
from mixres_shared.windows import Capture


def _from_config_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(_from_config_folder)]
"""A path that starts at the config file's folder."""


@dataclass(frozen=True)
class Surroundings:
    """What the agent lends to a source."""

    device: str
    stream_name: str
    settings: StreamSettings
    stop: threading.Event
    report: Callable[[MixresError], None]
    """For a problem that the source carries on after."""


class Source(BaseModel, ABC):
    """A source's fields are its keys in the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @property
    def can_wait(self) -> bool:
        """Whether nothing is lost if it is read late. The agent then waits for room rather than evicting."""
        return False

    @property
    def pace(self) -> float | None:
        """How many times faster than real time the agent should play it, if it has no pace of its own."""
        return None

    def stream(self, surroundings: Surroundings) -> Stream | None:
        """The stream, if it is known before the first capture. Raises MixresError if the source cannot work."""
        return None

    @abstractmethod
    def captures(self, surroundings: Surroundings) -> Iterator[Capture]: ...


def random_identity() -> int:
    return secrets.randbits(64) - 2**63
