"""Which devices the fleet knows, and the last heartbeat of each.

Every worker saves the heartbeats that it has heard in a file of its own, and readers merge those files.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from mixres_ingest.store.storage import Storage
from mixres_shared.errors import MixresError
from mixres_shared.names import check_name
from mixres_shared.picks import Pick
from mixres_shared.wire.control import Heartbeat

MAX_DEVICES = 200_000
_FOLDER = "roster"


class Sighting(BaseModel):
    """A device's last heartbeat, and when it arrived."""

    heard: float
    """When the heartbeat arrived, in seconds since 1970 by ingest's clock."""
    heartbeat: Heartbeat

    @property
    def is_online(self) -> bool:
        """Whether the device is running and its heartbeats come on time, allowing for one that is lost."""
        return not self.heartbeat.stopping and time.time() - self.heard < 2.5 * self.heartbeat.every + 2


class _File(BaseModel):
    format: int = 1
    devices: dict[str, Sighting] = {}


class Roster:
    """The last heartbeat of each device that one worker has heard."""

    def __init__(self, storage: Storage, worker: str) -> None:
        self._storage = storage
        self._name = f"{_FOLDER}/{worker}.json"
        self._is_saved = True
        self.devices: dict[str, Sighting] = {}
        with suppress(FileNotFoundError, ValidationError):  # the next heartbeats fill it again
            self.devices = _File.model_validate_json(storage.read(self._name)).devices

    def note(self, device: str, heartbeat: Heartbeat) -> None:
        """Record a heartbeat that has just arrived. If the roster is full, drop the device that is longest silent."""
        self.devices.pop(device, None)
        self.devices[device] = Sighting(heard=time.time(), heartbeat=heartbeat)
        if len(self.devices) > MAX_DEVICES:
            del self.devices[next(iter(self.devices))]
        self._is_saved = False

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        """Drop every device for whose name `is_erased` returns true."""
        for device in list(filter(is_erased, self.devices)):
            del self.devices[device]
            self._is_saved = False

    def save(self) -> None:
        """Write the roster if it has changed. The file is not synced, since later heartbeats can fill it again."""
        if not self._is_saved:
            self._storage.write(self._name, _File(devices=self.devices).model_dump_json().encode(), durable=False)
            self._is_saved = True


def all_rosters(storage: Storage) -> list[Roster]:
    """Read the roster of every worker that has served this store."""
    files = (each for each in storage.listing(_FOLDER) if each.extension == "json")
    return [Roster(storage, each.base_name.removesuffix(".json")) for each in files]


def last_sightings(storage: Storage) -> dict[str, Sighting]:
    """Return each device's latest heartbeat, whichever worker heard it."""
    sightings = [pair for roster in all_rosters(storage) for pair in roster.devices.items()]
    return dict(sorted(sightings, key=lambda pair: pair[1].heard))


class KnownDevices:
    """The devices that a command can address: those that are enrolled or were heard from, and are not revoked."""

    def __init__(self, storage: Storage, enrolled: Mapping[str, bool]) -> None:
        self.sightings = {name: each for name, each in last_sightings(storage).items() if enrolled.get(name, True)}
        self._names = [*self.sightings, *(name for name, is_active in enrolled.items() if is_active)]

    def named(self, devices: Sequence[str]) -> list[str] | None:
        """Check the device names that a user gave, and return each once. With no names, return None, for all devices.

        A name that is not known is refused, since it is nearly always a typo.
        """
        if not (names := list(dict.fromkeys(map(check_name, [devices] if isinstance(devices, str) else devices)))):
            return None
        if not self._names:
            raise MixresError(f"No device is enrolled or has been heard from, so there is no '{names[0]}'.")
        Pick("device", tuple(names)).check({"device": name} for name in self._names)
        return names

    def listening(self, stream: str | None = None) -> dict[str, Sighting]:
        """Return the devices that can verify signed documents. If a stream is given, they must also have it."""
        with_key = ((name, each) for name, each in self.sightings.items() if each.heartbeat.has_key)
        return {name: each for name, each in with_key if stream is None or stream in each.heartbeat.streams}

    def streams(self, devices: Sequence[str] | None) -> list[str]:
        """Return the names of the streams that these devices report. None stands for all devices."""
        own = (each for name, each in self.sightings.items() if devices is None or name in devices)
        return sorted({stream for each in own for stream in each.heartbeat.streams})
