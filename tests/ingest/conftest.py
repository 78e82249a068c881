import pytest

from mixres_ingest.receive.intake import Intake
from mixres_ingest.store import migration


@pytest.fixture
def open_store(fleet):
    return lambda: migration.open_store(fleet.folder)


@pytest.fixture
def start_intake(open_store):
    return lambda: Intake(open_store())


@pytest.fixture
def deliver(start_intake):
    """Hands payloads to a freshly started intake, with a commit after each. Gives their receipts."""

    def deliver(*payloads, device="pi"):
        intake = start_intake()
        return [intake.offer(device, payload) or intake.commit()[0][1] for payload in payloads]

    return deliver
