from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.responder import ADMITTED_PER_SECOND, Responder
from mixres_ingest.store.roster import Roster
from mixres_shared.wire.control import Answer, Heartbeat


def test_a_fleet_that_returns_at_once_is_given_turns(open_store, monkeypatch):
    store = open_store()
    responder = Responder(Ledger(store.control), Roster(store.storage, "worker"))
    monkeypatch.setattr("time.monotonic", lambda: 1000.0)

    def wait(device, spooled=5):
        ((_, _, payload),) = responder.on_heartbeat(device, Heartbeat(probe=True, spooled=spooled))
        return Answer.decode(payload).wait_seconds

    assert {wait("impatient") for _ in range(500)} == {0}
    waits = [wait(f"pi-{number}") for number in range(1, 10 * ADMITTED_PER_SECOND)]
    assert (waits.count(0), waits[-1]) == (ADMITTED_PER_SECOND - 1, 9)
    assert wait("idle", spooled=0) == 0
