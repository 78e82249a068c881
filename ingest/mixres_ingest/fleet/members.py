"""The devices that a fleet knows, by their last heartbeats."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mixres_ingest.store.roster import Sighting
from mixres_shared.errors import MixresError
from mixres_shared.names import check_name
from mixres_shared.picks import Pick


@dataclass(frozen=True)
class Members:
    sightings: dict[str, Sighting]
    enrolled: Collection[str] = ()

    def named(self, devices: Sequence[str]) -> list[str] | None:
        """None for all. A name that is neither enrolled nor heard from is nearly always a typo."""
        names = list(dict.fromkeys(map(check_name, [devices] if isinstance(devices, str) else devices)))
        if names and not self.sightings and not self.enrolled:
            raise MixresError(f"No device is enrolled or has been heard from, so there is no '{names[0]}'.")
        if names:
            Pick("device", tuple(names)).check({"device": name} for name in (*self.sightings, *self.enrolled))
        return names or None

    def listening(self, stream: str | None = None) -> dict[str, Sighting]:
        """Those that have the fleet's key, and that stream."""
        heard = self.sightings.items()
        return {
            name: each for name, each in heard if each.heartbeat.has_key and stream in (None, *each.heartbeat.streams)
        }

    def streams(self, devices: Sequence[str] | None) -> list[str]:
        own = (each for name, each in self.sightings.items() if devices is None or name in devices)
        return sorted({stream for each in own for stream in each.heartbeat.streams})
