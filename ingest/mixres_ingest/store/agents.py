"""The agents that have been heard under one device's name, by which two that run at once are noticed.

A restart also gives two agents, but their lives do not overlap. A heartbeat counts for the moment at which it was made,
not that at which it arrived, so one that comes late cannot make it seem that they did.
"""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import BaseModel

from mixres_shared.wire.control import Heartbeat

_MOST_AGENTS = 4
_OVERLAP_SECONDS = 0.5


class Agent(BaseModel):
    """What ingest has heard of one run of an agent. Times are in seconds since 1970, by ingest's clock."""

    first_heard: float
    lag: float
    """The least by which a heartbeat's arrival has been later than the time that it stated."""
    last_stated: float
    """The latest time that a heartbeat stated, by the device's clock."""
    silent_after: float
    """When it counts as gone, unless it is heard again."""
    has_stopped: bool = False

    @classmethod
    def of(cls, heartbeat: Heartbeat, heard: float) -> Self:
        """Return what one heartbeat says of its agent."""
        stated = heard if heartbeat.time is None else heartbeat.time
        return cls(
            first_heard=heard,
            lag=heard - stated,
            last_stated=stated,
            silent_after=heard + patience_seconds(heartbeat),
            has_stopped=heartbeat.stopping,
        )

    @property
    def is_online(self) -> bool:
        """Whether it is running, and its heartbeats come on time."""
        return not self.has_stopped and time.time() < self.silent_after

    def joined(self, other: "Agent") -> "Agent":
        """Return what two records of the same agent say together."""
        return Agent(
            first_heard=min(self.first_heard, other.first_heard),
            lag=min(self.lag, other.lag),
            last_stated=max(self.last_stated, other.last_stated),
            silent_after=max(self.silent_after, other.silent_after),
            has_stopped=self.has_stopped or other.has_stopped,
        )


def patience_seconds(heartbeat: Heartbeat) -> float:
    """Return how long after a heartbeat its agent still counts as online, which allows for one that is lost."""
    return 2.5 * heartbeat.every + 2


def merge_agents(*records: Mapping[str, Agent]) -> dict[str, Agent]:
    """Join records of agents by their ids, and keep the latest few that have not fallen silent."""
    merged: dict[str, Agent] = {}
    for name, agent in itertools.chain.from_iterable(each.items() for each in records):
        merged[name] = merged[name].joined(agent) if name in merged else agent
    recent = [pair for pair in merged.items() if time.time() < pair[1].silent_after]
    return dict(sorted(recent, key=lambda pair: pair[1].last_stated + pair[1].lag)[-_MOST_AGENTS:])


def run_at_once(agents: Iterable[Agent]) -> bool:
    """Return whether two of these agents are online, and each was still alive after both had been heard."""
    return any(
        min(each.last_stated + each.lag for each in pair) > max(each.first_heard for each in pair) + _OVERLAP_SECONDS
        for pair in itertools.combinations((each for each in agents if each.is_online), 2)
    )
