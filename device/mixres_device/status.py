"""What the agent is doing. It writes this to status.json every second, and `device status` reads that file."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from mixres_device.capture.feed import Feed
from mixres_device.capture.labels import CurrentLabel
from mixres_device.config import DeviceConfig
from mixres_shared.disk import is_locked
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Message

LOCK_FILE = "agent.lock"
"""The file in the state folder that a running agent keeps locked."""
_FILE = "status.json"
_BLOCK_BYTES = 8192


class StreamStatus(BaseModel):
    """What one stream captures, sends and classifies. Times are in seconds since 1970."""

    source: str
    description: str | None = None
    resolution: str | None = None
    release: int | None = None
    classifies_at: str | None = None
    """The resolution at which the model now reads windows."""
    latency_ms: float | None = None
    fetching: int | None = None
    """The number of the release that is being downloaded."""
    label: str | None = None
    label_until: float | None = None
    label_ends_with_agent: bool = False
    """Whether the label also ends when the agent stops."""
    windows: int = 0
    """How many windows were spooled since the agent started."""
    last_window: float | None = None
    problem: str | None = None

    @classmethod
    def of(cls, feed: Feed) -> Self:
        """Describe a running feed. The label is left for `read_status`, as it can change while no agent runs."""
        state = feed.state()
        return cls(
            source=feed.source.type,
            description=feed.stream and str(feed.stream),
            resolution=state.resolution,
            release=state.release or None,
            classifies_at=state.classifies_at,
            latency_ms=state.latency_ms,
            fetching=state.fetching or None,
            windows=feed.windows_spooled,
            last_window=feed.last_window and time.time() - (time.monotonic() - feed.last_window),
            problem=feed.latest_problem(),
        )


class Status(Message):
    """The state of a whole device, as `device status --json` prints it."""

    name: str
    running: bool = False
    updated: float | None = None
    connected: bool = False
    link_problem: str | None = None
    spooled: int = 0
    """How many rows await a receipt."""
    spool_bytes: int = 0
    spool_max_bytes: int
    counts: dict[str, int] = Field(default={})
    policy: int | None = None
    rationed: bool = False
    """Whether a message is waiting for the byte budget."""
    refusals: list[str] = Field(default=[])
    streams: dict[str, StreamStatus]

    def write(self, state: Path) -> None:
        """Write the file in place and padded, which still works on a full disk, and is gentle on an SD card."""
        content = self.encode()
        with suppress(OSError), os.fdopen(os.open(state / _FILE, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            size = max(os.fstat(file.fileno()).st_size, len(content) + -len(content) % _BLOCK_BYTES)
            file.write(content.ljust(size))


def read_status(config: DeviceConfig) -> Status:
    """Return the status that the agent last wrote, with whether it runs now and which labels are in force."""
    streams = {name: StreamStatus(source=stream.source.type) for name, stream in config.streams.items()}
    never_run = Status(name=config.name, spool_max_bytes=config.spool_max_bytes, streams=streams)
    status, running = _read(config.state) or never_run, is_locked(config.state / LOCK_FILE)
    for name, stream in status.streams.items():
        if label := CurrentLabel(config.state, name).get(is_running=running):
            stream.label, stream.label_until = label.label, label.until
            stream.label_ends_with_agent = label.ends_with is not None
    return status.model_copy(update={"running": running, "connected": running and status.connected})


def _read(state: Path) -> Status | None:
    for _ in range(5):
        try:
            return Status.decode((state / _FILE).read_bytes().rstrip(b" "))
        except FileNotFoundError:
            return None
        except Damaged:  # the agent is writing it, or the power was cut while it did
            time.sleep(0.05)
        except MixresError as error:
            raise MixresError(f"Cannot read {state / _FILE}: {error}.") from None
    return None
