"""device.toml."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from mixres_device.sources import AnySource
from mixres_device.sources.source import ConfigPath
from mixres_shared.errors import MixresError, explain
from mixres_shared.mqtt import DEFAULT_BROKER, Broker, Connection
from mixres_shared.names import Name
from mixres_shared.security import Credentials
from mixres_shared.signal.resolution import ResolutionText
from mixres_shared.stream import MAX_TEXT_LENGTH, Stream
from mixres_shared.toml_file import read_toml
from mixres_shared.windowing.channels import ChannelSource
from mixres_shared.windowing.settings import Positive, StreamSettings
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_shared.wire.control import HEARTBEAT_SECONDS, MAX_STREAMS
from mixres_shared.wire.documents import MAX_MODEL_BYTES
from mixres_shared.wire.signed import DEFAULT_FLEET_NAME, PublicKey
from mixres_shared.wire.transport import Topic

_FLAG = re.compile(r"--(rate|time-column|time-unit|label-column|decimal|timezone|labels|pattern)\b(?: HZ)?")


class StreamConfig(StreamSettings):
    source: AnySource
    resolution: ResolutionText | None = None
    ceiling: tuple[ResolutionText, ...] | None = Field(default=None, min_length=1)
    """The methods that may leave the device, each at its finest size. By default all, except for live sound."""
    send_summaries: bool = True
    """False sends predictions alone."""
    ring_max_bytes: int = Field(default=0, ge=0)
    """Of recent full-resolution windows, kept for requests."""
    latency_budget_ms: Positive | None = None

    def latency_budget(self, stream: Stream) -> float:
        """By default, half the time from one window to the next; for images, a second."""
        return self.latency_budget_ms or 500 * (self.hop_seconds or stream.window_seconds or 2)


class DeviceConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: Name
    fleet: Name = DEFAULT_FLEET_NAME
    broker: Annotated[str, AfterValidator(lambda url: str(Broker.parse(url)))] = DEFAULT_BROKER
    trusted_network: bool = False
    """Allows a broker without TLS on another machine."""
    credentials: Credentials = Credentials()
    release_key: PublicKey | None = None
    """Without one, the device runs no models."""
    subject: str | None = Field(default=None, min_length=1, max_length=MAX_TEXT_LENGTH)
    private: bool = False
    """Withholds windows that hold speech, and holds other sound to bands pooled over a second or more."""
    state: ConfigPath = Field(default=Path("state"), validate_default=True)
    batch_delay_seconds: Positive = BATCH_DELAY_SECONDS
    spool_max_bytes: int = Field(default=500_000_000, ge=20_000)
    sync_seconds: Positive = 10
    """The most that a power cut may lose."""
    heartbeat_seconds: float = Field(default=HEARTBEAT_SECONDS, ge=0.1, le=86_400)
    model_max_bytes: int = Field(default=MAX_MODEL_BYTES, ge=1)
    hook: tuple[str, ...] | None = Field(default=None, min_length=1)
    """A command that gets each prediction on its standard input."""
    streams: dict[Name, StreamConfig] = Field(min_length=1, max_length=MAX_STREAMS)

    _folder: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _has_one_reader_of_stdin(self, info: ValidationInfo) -> Self:
        readers = [name for name, stream in self.streams.items() if stream.source.reads_stdin]
        if len(readers) > 1:
            raise ValueError(f"the streams {' and '.join(readers)} both read standard input, which can feed only one")
        self._folder = info.context["folder"] if info.context else None
        return self

    @model_validator(mode="after")
    def _can_send_something(self) -> Self:
        silent = [name for name, stream in self.streams.items() if not stream.send_summaries]
        if silent and not (self.release_key or self.private):
            raise ValueError(
                f"the stream {silent[0]} sends predictions alone, and without a release_key it can never get a model, "
                "so every window would be lost. Add the fleet's release_key, or remove send_summaries"
            )
        return self

    @property
    def folder(self) -> Path:
        """Where its paths start."""
        return self._folder or Path()

    def connection(self) -> Connection:
        topic = Topic(self.fleet, "down", self.name, "+")
        broker, trusted = Broker.parse(self.broker), self.trusted_network
        return Connection(broker, self.credentials, subscriptions=[str(topic)], trusted_network=trusted)

    def in_own_words(self, message: str) -> str:
        """Readers name the flag that settles a file. In a config, that is a key of the source."""
        if self._folder is None:
            return message
        return _FLAG.sub(lambda flag: f"the source's `{flag[1].replace('-', '_').replace('rate', 'rate_hz')}`", message)


def load_config(path: Path) -> DeviceConfig:
    try:
        return DeviceConfig.model_validate(read_toml(path), context={"folder": path.parent})
    except FileNotFoundError:
        raise MixresError(f"There is no {path}. Write one with `device init`, or name another with --config.") from None
    except ValidationError as error:
        raise MixresError(f"{path}: {explain(error).rstrip('.')}.{_hint(error)}") from None


def _hint(error: ValidationError) -> str:
    """For an unknown key, the nearest known one, or else all that its table takes."""
    location = next((item["loc"] for item in error.errors() if item["type"] == "extra_forbidden"), None)
    if location is None:
        return ""
    sources = {each.model_fields["type"].default: each for each in get_args(get_args(AnySource)[0])}
    table: Any = DeviceConfig if len(location) == 1 else Credentials if location[0] == "credentials" else StreamConfig
    if len(location) > 3:
        table = sources[location[3]] if location[2] == "source" else ChannelSource
    known = list(table.model_fields)
    if near := difflib.get_close_matches(str(location[-1]), known, 1, 0.55):
        return f" Did you mean '{near[0]}'?"
    return f" The keys there are {', '.join(known)}."
