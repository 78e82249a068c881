"""What the agent is doing: it keeps this in a file, and `device status` reads it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from mixres_device.capture.labels import CurrentLabel
from mixres_device.config import DeviceConfig
from mixres_shared.disk import is_locked
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Message

LOCK_FILE = "agent.lock"
_FILE = "status.json"
_BLOCK_BYTES = 8192


class StreamStatus(BaseModel):
    source: str
    description: str | None = None
    resolution: str | None = None
    release: int | None = None
    classifies_at: str | None = None
    latency_ms: float | None = None
    fetching: int | None = None
    label: str | None = None
    label_until: float | None = None
    label_ends_with_agent: bool = False
    """Whether the label also ends when the agent stops."""
    windows: int = 0
    """Spooled since the agent started."""
    last_window: float | None = None
    """Like every time here, in seconds since 1970."""
    problem: str | None = None


class Status(Message):
    name: str
    running: bool = False
    updated: float | None = None
    connected: bool = False
    link_problem: str | None = None
    spooled: int = 0
    """Rows that await a receipt."""
    spool_bytes: int = 0
    spool_max_bytes: int
    counts: dict[str, int] = Field(default={})
    policy: int | None = None
    rationed: bool = False
    """Whether something waits for the budget."""
    refusals: list[str] = Field(default=[])
    streams: dict[str, StreamStatus]

    def write(self, state: Path) -> None:
        """In place and padded, so that it goes on working on a full disk, and is gentle on an SD card."""
        content = self.encode()
        with suppress(OSError):
            descriptor = os.open(state / _FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                size = max(os.fstat(descriptor).st_size, len(content) + -len(content) % _BLOCK_BYTES)
                os.write(descriptor, content.ljust(size))
            finally:
                os.close(descriptor)


def read_status(config: DeviceConfig) -> Status:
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
