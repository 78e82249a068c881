import pytest

from mixres_ingest.store.agents import run_at_once
from mixres_ingest.store.roster import Roster, last_sightings
from mixres_shared.wire.control import Heartbeat

TWINS = [("a", 0, 0), ("b", 5000, 10), ("a", 300, 300), ("b", 5300, 310)]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("heartbeats", "expected"),
    [
        (TWINS, True),
        ([*TWINS, ("a", 600, 600), ("a", 900, 900), ("a", 1200, 1200)], False),
        ([("a", 0, 0), ("a", 300, 300), ("b", 305, 305), ("b", 605, 605)], False),
        ([("a", 0, 0), ("b", 305, 305), ("a", 299, 320), ("b", 330, 330), ("a", 300, 340), ("b", 605, 605)], False),
        ([("a", 0, 700), ("a", 300, 700.1), ("b", 305, 700.2), ("b", 605, 700.3)], False),
    ],
    ids=["twins", "one is left", "a restart", "late heartbeats", "a backlog"],
)
def test_only_agents_whose_lives_overlap_run_at_once(open_store, monkeypatch, heartbeats, expected, workers):
    """Each heartbeat is its agent, the time that it states, and when it arrives."""
    storage = open_store().storage
    rosters = [Roster(storage, f"worker-{number}") for number in range(workers)]
    for turn, (agent, stated, heard) in enumerate(heartbeats):
        monkeypatch.setattr("time.time", lambda heard=heard: heard)
        rosters[turn % workers].note("pi", Heartbeat(agent=agent, time=stated))
        rosters[turn % workers].save()
    assert run_at_once(last_sightings(storage)["pi"].agents.values()) == expected
