import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from mixres_ingest import Fleet
from running import ROOT, Mosquitto, lacking, serving

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests already run on two cores, and threads change the last digits
os.environ.pop("MIXRES_FLEET", None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Gives the folder of one of the real data sets, which it unpacks once."""

    def unpack(name):
        archive = Path(os.environ.get("MIXRES_DATA") or ROOT.parent / "shared" / "data") / f"{name}.tar.gz"
        folder = ROOT / "build" / "data" / name
        if not archive.exists():
            lacking(f"there is no {archive}; name the folder that holds it with MIXRES_DATA")
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(archive) as opened:
                opened.extractall(scratch, filter="data")
                if not folder.exists():
                    Path(scratch, name).rename(folder)
        return folder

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
