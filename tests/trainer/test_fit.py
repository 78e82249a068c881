import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from making import SENSOR, WEARERS_PATTERN, mean_model, write_wearers
from mixres_ingest import Fleet, import_recordings
from mixres_shared import synthetic
from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer import MixresError, Run, deploy, fit
from mixres_trainer.export import largest_error
from mixres_trainer.models import Classifier
from running import refusal, run_json


def add_wearers(fleet, folder, **options):
    import_recordings(fleet, folder, **{"pattern": WEARERS_PATTERN, "rate_hz": 50} | options)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    fleet, data = Fleet(folder / "fleet"), write_wearers(folder / "data", wearers=8)
    add_wearers(fleet, data, full="subject=1", test="subject=8")
    add_wearers(fleet, data, full="subject=2,3,4,5,6,7", resolution="wavelet:db2/2")
    return fleet, fit(fleet, steps=150)


def test_a_fit_learns_from_the_mix_and_tests_on_what_was_held_out(fitted):
    _, run = fitted
    assert (run.train_windows, run.test_windows) == ({"full": 60, "wavelet:db2/2@bits3": 360}, 60)
    assert min(run.accuracy_by_resolution.values()) > 0.7
    assert Run.open(run.folder) == run


def test_plain_onnxruntime_runs_the_model_at_any_size_as_torch_does(fitted):
    _, run = fitted
    session = onnxruntime.InferenceSession(run.model)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["labels"]), metadata["view"]) == (sorted(synthetic.ACTIVITIES), "waveform")
    assert json.loads(metadata["resolutions"]) == ["full", "wavelet:db2/2@bits3"]
    model = Classifier("cnn", FrontEnd.of(SENSOR, "waveform"), 5).eval()
    model.load_state_dict({name: torch.tensor(each) for name, each in np.load(run.folder / "weights.npz").items()})
    for count, size in ((1, 128), (7, 32), (2, 45), (3, 301)):
        inputs = np.random.default_rng(size).normal(size=(count, 3, size)).astype(np.float32)
        expected = model(torch.tensor(inputs)).detach()
        np.testing.assert_allclose(session.run(None, {"window": inputs})[0], expected, atol=1e-4)
    assert b"site-packages" not in run.model.read_bytes()


def test_deploy_numbers_releases_and_a_run_is_never_overwritten(fitted):
    fleet, run = fitted
    assert [deploy(fleet), run_json("trainer", "deploy", run.folder, "--fleet", fleet.folder)["release"]] == [1, 2]
    with pytest.raises(MixresError, match="never overwrites"):
        fit(fleet, out=run.folder)


def test_an_export_that_disagrees_with_torch_is_refused():
    other = Classifier("cnn", FrontEnd.of(SENSOR, "waveform"), 2).eval()
    with pytest.raises(MixresError, match="is off by"):
        largest_error(other, mean_model(), [torch.ones(1, 3, 32)])


def test_images_train_with_no_full_resolution_data_and_the_fit_says_so(tmp_path, fleet, caplog):
    chance = np.random.default_rng(0)
    for number in range(40):
        stripes = np.add.outer(np.arange(16) // 4 % 2 * 150, np.zeros(16)) + chance.integers(0, 100, (16, 16))
        pixels = stripes.T if number % 2 else stripes
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{'ab'[number % 2]}_{number}.png")
    import_recordings(fleet, tmp_path, pattern="{label}_{id}.png", resolution="pool:mean/2")
    run = fit(fleet, steps=30)
    assert (run.accuracy, run.test_windows) == (1, 8)
    assert "no test window is at full resolution" in caplog.text


def test_an_empty_store_is_named_with_the_fix(tmp_path):
    assert "is empty. Add recordings with `ingest import`" in refusal("trainer", "fit", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"full": "label=walking"}, "needs two or more"), ({"pattern": "{subject}/*.csv"}, "No window has a label")],
)
def test_a_store_with_too_few_labels_is_named_with_the_fix(tmp_path, fleet, options, message):
    add_wearers(fleet, write_wearers(tmp_path / "data", bouts=2), **options)
    with pytest.raises(MixresError, match=message):
        fit(fleet)
