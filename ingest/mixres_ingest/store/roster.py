"""The last heartbeat of each device. Each `serve` keeps a file of those that it heard, and others read them all."""

import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from mixres_ingest.store.storage import Storage
from mixres_shared.wire.control import Heartbeat

MAX_DEVICES = 200_000
_FOLDER = "roster"


class Sighting(BaseModel):
    heard: float
    """Seconds since 1970, by ingest's clock."""
    heartbeat: Heartbeat

    @property
    def is_online(self) -> bool:
        """One heartbeat may be lost."""
        return not self.heartbeat.stopping and time.time() - self.heard < 2.5 * self.heartbeat.every + 2


class _File(BaseModel):
    format: int = 1
    devices: dict[str, Sighting] = {}


class Roster:
    def __init__(self, storage: Storage, worker: str) -> None:
        self._storage = storage
        self._name = f"{_FOLDER}/{worker}.json"
        self._is_saved = True
        self.devices: dict[str, Sighting] = {}
        with suppress(FileNotFoundError, ValidationError):  # the next heartbeats fill it again
            self.devices = _File.model_validate_json(storage.read(self._name)).devices

    def note(self, device: str, heartbeat: Heartbeat) -> None:
        self.devices.pop(device, None)
        self.devices[device] = Sighting(heard=time.time(), heartbeat=heartbeat)
        if len(self.devices) > MAX_DEVICES:
            del self.devices[next(iter(self.devices))]
        self._is_saved = False

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        for device in list(filter(is_erased, self.devices)):
            del self.devices[device]
            self._is_saved = False

    def save(self) -> None:
        if not self._is_saved:
            self._storage.write(self._name, _File(devices=self.devices).model_dump_json().encode(), durable=False)
            self._is_saved = True


def all_rosters(storage: Storage) -> list[Roster]:
    files = (each for each in storage.listing(_FOLDER) if each.extension == "json")
    return [Roster(storage, each.base_name.removesuffix(".json")) for each in files]


def last_sightings(storage: Storage) -> dict[str, Sighting]:
    sightings = [pair for roster in all_rosters(storage) for pair in roster.devices.items()]
    return dict(sorted(sightings, key=lambda pair: pair[1].heard))
