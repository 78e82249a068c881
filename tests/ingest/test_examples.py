"""The examples in the docstrings of the public API run, and print what they show."""

import doctest
import shutil

import pyarrow as pa
import pytest

import mixres_ingest
from making import SENSOR, WEARERS_PATTERN, mean_model, write_wearers
from mixres_ingest.store.migration import open_store
from mixres_ingest.store.roster import Roster
from mixres_ingest.store.store import Sender, stored_rows
from mixres_shared.annotation import Annotation
from mixres_shared.stream import Origin
from mixres_shared.wire.batch import annotation_rows
from mixres_shared.wire.control import Heartbeat, StreamState


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with four recordings, a model, and a fleet that has those recordings and one device's predictions."""
    folder = tmp_path_factory.mktemp("study")
    fleet, recordings = mixres_ingest.Fleet(folder / "fleet"), write_wearers(folder / "recordings", wearers=2, bouts=2)
    mixres_ingest.import_recordings(fleet, recordings, pattern=WEARERS_PATTERN, rate_hz=50)
    (folder / "model.onnx").write_bytes(mean_model(fleet.dataset().stream))
    store, labels = open_store(fleet.folder), enumerate(["low", "low", "high"])
    predictions = [
        Annotation(Origin(1, 128 * at, 128), label, "label", "model", 0.9, 1, "full") for at, label in labels
    ]
    store.define(SENSOR)
    rows = stored_rows("annotations", pa.table(annotation_rows(predictions)), SENSOR, [Sender("pi-1", 3)])
    store.annotations.append(rows["annotations"])
    roster = Roster(store.storage, "worker")
    roster.note("pi-1", Heartbeat(has_key=True, streams={"sensor": StreamState()}))
    roster.save()
    return folder


@pytest.mark.parametrize("name", [name for name in mixres_ingest.__all__ if name != "MixresError"])
def test_each_public_name_has_an_example_that_runs(name, study, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(study, tmp_path / "study"))
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(getattr(mixres_ingest, name), globs={}):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
