import pytest

from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.responder import Responder
from mixres_ingest.receive.intake import Intake
from mixres_ingest.store.roster import Roster, last_sightings
from mixres_shared.wire.control import Heartbeat, Refusal, StreamState

NAMES = [f"pi-{number}" for number in range(20)]


class Field:
    """Twenty devices, as ingest hears them."""

    def __init__(self, store):
        self.store, self.ledger, self.roster = store, Ledger(store.control), Roster(store.storage, "worker")
        self.responder = Responder(self.ledger, self.roster, Intake(store))
        for name in NAMES:
            self.hear(name)

    def hear(self, name, *, refuses=None, beat=(), **state):
        self.ledger.refresh()
        mark = refuses and self.ledger.release(refuses).fingerprint
        refusals = [Refusal(kind="release", number=refuses, payload=mark, reason="too slow")] if refuses else []
        own = {"has_key": True, "streams": {"sensor": StreamState(**state)}, "refusals": refusals} | dict(beat)
        sent = list(self.responder.on_heartbeat(name, Heartbeat(**own)))
        self.roster.save()
        return [kind for _, kind, _ in sent]

    def offered(self, number):
        list(self.responder.steer(lambda: last_sightings(self.store.storage)))
        self.ledger.refresh()
        return [name for name in NAMES if (own := self.ledger.release_for(name, "sensor")) and own.number == number]


@pytest.fixture
def field(open_store):
    return Field(open_store())
