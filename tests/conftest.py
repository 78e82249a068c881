import os
import signal

import pytest
from hypothesis import settings

from mixres_ingest import Fleet
from recorded import unpack
from running import Mosquitto, serving

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests already run on two cores, and threads change the last digits
os.environ.pop("MIXRES_FLEET", None)
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a background job; the commands would inherit it
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    return unpack


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path / "mosquitto") as broker:
        yield broker


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path / "fleet")


@pytest.fixture
def broker(fleet):
    """The URL of an embedded broker, on which ingest serves `fleet`."""
    with serving(fleet) as url:
        yield url
