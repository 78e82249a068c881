"""`study-1` is a store of format 1, with the datasets that its own release read from it at each version."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from deltalake import DeltaTable

from making import batch
from mixres_ingest import Fleet, MixresError
from mixres_ingest.receive.intake import Intake
from mixres_ingest.store.migration import open_store
from mixres_shared.disk import locked

STUDY = Path(__file__).parent / "study-1"
DATASETS = json.loads((STUDY / "datasets.json").read_text())


@pytest.fixture
def old(tmp_path):
    return Fleet(shutil.copytree(STUDY / "fleet", tmp_path / "old"))


def described(dataset):
    sums = {index: round(float(np.abs(values).sum()), 6) for index, values in dataset.values()}
    return [
        [each.device, each.recording, each.start, each.subject, each.label, each.resolution, each.held_out, sums[index]]
        for index, each in enumerate(dataset.windows)
    ]


def test_every_pinned_version_reads_as_it_did_and_repeats_and_erasures_still_hold(old):
    assert {version: described(old.dataset(version=version)) for version in DATASETS} == DATASETS
    assert described(old.dataset()) == list(DATASETS.values())[-1]
    assert DeltaTable(old.folder / "store/summaries").to_pyarrow_dataset().to_table()["version"].null_count == 0
    intake, before = Intake(open_store(old.folder)), old.status()["summaries"]
    intake.offer("pi", batch(7, subject="gone", recording=9))
    assert (intake.commit()[0][1].status, old.status()["summaries"]) == ("rejected", before)
    assert intake.stored_numbers("0123456789abcdef").edges == [0, 3]


def test_the_migration_waits_for_an_earlier_release_to_stop_writing(old):
    with locked(old.folder / "serve-1.lock"), pytest.raises(MixresError, match="still writing"):
        old.status()


KILLED_AT_A_SYNC = """
import itertools, os, pathlib, sys
from mixres_ingest.store.migration import open_store
calls, fsync = itertools.count(1), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), 9) if next(calls) == int(sys.argv[2]) else fsync(file)
open_store(pathlib.Path(sys.argv[1]))
"""


def test_a_migration_that_is_killed_again_and_again_loses_nothing(old):
    codes = (
        subprocess.run([sys.executable, "-c", KILLED_AT_A_SYNC, old.folder, str(n)]).returncode for n in range(3, 99)
    )
    kills = list(itertools.takewhile(bool, codes))
    assert (len(kills) > 5, set(kills)) == (True, {-9})
    assert {version: described(old.dataset(version=version)) for version in DATASETS} == DATASETS
    assert sorted(each.name for each in old.folder.glob("store/*/")) == ["annotations", "control", "index", "summaries"]
