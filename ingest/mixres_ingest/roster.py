"""The last heartbeat of each device. `serve` keeps it, and other commands read its file."""

import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mixres_shared.disk import write_atomically
from mixres_shared.wire.control import Heartbeat

MAX_DEVICES = 200_000


class Sighting(BaseModel):
    heard: float
    """Seconds since 1970, by ingest's clock."""
    heartbeat: Heartbeat


class _File(BaseModel):
    format: int = 1
    devices: dict[str, Sighting] = {}


class Roster:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_saved = True
        try:
            self.devices = _File.model_validate_json(path.read_bytes()).devices
        except (FileNotFoundError, ValidationError):  # the next heartbeats fill it again
            self.devices = {}

    def note(self, device: str, heartbeat: Heartbeat) -> None:
        self.devices.pop(device, None)
        self.devices[device] = Sighting(heard=time.time(), heartbeat=heartbeat)
        if len(self.devices) > MAX_DEVICES:
            del self.devices[next(iter(self.devices))]
        self._is_saved = False

    def save(self) -> None:
        if not self._is_saved:
            write_atomically(self._path, _File(devices=self.devices).model_dump_json().encode(), durable=False)
            self._is_saved = True
