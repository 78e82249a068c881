import re

import numpy as np
import pytest
import soundfile
from PIL import Image

import mixres_device
from making import mean_model, write_csv
from running import run_json


@pytest.mark.parametrize("name", ["sound $_.wav", "motion.csv", "picture.png"])
def test_inspect_plots_each_resolution_with_its_bytes(tmp_path, name):
    noise = np.random.default_rng(0).uniform(0, 1, (3, 24_000))
    soundfile.write(tmp_path / "sound $_.wav", noise[0], 8000)
    write_csv(tmp_path / "motion.csv", noise[:, :2000])
    Image.fromarray((noise.reshape(120, 200, 3) * 255).astype(np.uint8)).save(tmp_path / "picture.png")
    found = run_json("device", "inspect", name, "--rate", 50, "--plot", "out.png", cwd=tmp_path)
    methods = {re.split("[:@]", text)[0]: size for text, size in found["bytes"].items()}
    assert methods.keys() >= {"raw", "full", "wavelet", "pool", "lowpass"}
    assert methods["wavelet"] < methods["full"] / 3
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 10


def test_predict_classifies_each_window_by_channel_name(tmp_path):
    (tmp_path / "model.onnx").write_bytes(mean_model())
    samples = np.stack([np.zeros(256), np.zeros(256), np.repeat([-1.0, 1.0], 128)])
    write_csv(tmp_path / "data/a.csv", samples, ("acc_z", "acc_y", "acc_x"))
    result = run_json("device", "predict", "model.onnx", "data", cwd=tmp_path)["predictions"]
    assert [(each["path"], each["start_seconds"], each["label"]) for each in result] == [
        ("data/a.csv", 0, "low"),
        ("data/a.csv", 2.56, "high"),
    ]
    (tmp_path / "data/b.csv").write_text("nothing")
    with pytest.raises(mixres_device.MixresError, match=r"b\.csv"):
        list(mixres_device.predict(tmp_path / "model.onnx", tmp_path / "data"))
