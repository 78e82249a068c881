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
    methods = {re.split("[:@]", text)[0]: size for text, size in reversed(found["bytes"].items())}
    assert methods.keys() >= {"raw", "full", "wavelet", "pool", "lowpass"}
    assert methods["wavelet"] < methods["full"] / 3
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 10


def test_inspect_gives_the_error_of_the_worst_channel(tmp_path):
    time = np.arange(1280) / 50
    write_csv(tmp_path / "a.csv", [np.sin(time), np.sin(2 * np.pi * 20 * time), 0 * time + 9.81])
    flags = [word for each in ("full", "full@prd10", "lowpass:10", "bands:8x4") for word in ("--resolution", each)]
    errors = run_json("device", "inspect", "a.csv", "--rate", 50, *flags, cwd=tmp_path)["errors"]
    assert [each["unit"] for each in errors.values()] == ["%", "%", "%", "dB"]
    exact, limited, filtered, _ = (each["error"] for each in errors.values())
    assert (exact, 5 < limited <= 10, filtered) == (0, True, pytest.approx(100, abs=1))


def test_inspect_fits_a_codebook_to_the_file(tmp_path):
    write_csv(tmp_path / "a.csv", np.random.default_rng(0).normal(size=(3, 1280)) * [[1], [2], [4]])
    found = run_json("device", "inspect", "a.csv", "--rate", 50, "--resolution", "full@fit2", cwd=tmp_path)
    assert list(found["errors"]) == ["full@fit2/1nancne"]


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


def test_inspect_gives_the_start_and_what_is_left_out_and_draws_gaps_and_labels(tmp_path):
    times = np.delete(np.arange(1000), np.s_[400:600]) / 50
    write_csv(tmp_path / "7_20240131_100000.csv", [times, np.sin(times * 9)], ("time", "x"))
    (tmp_path / "labels.txt").write_text("0,4,walk\n9,11,lost\n")
    flags = ["--pattern", "*_{time:%Y%m%d_%H%M%S}.csv", "--timezone", "+01:00", "--labels", "labels.txt", "--window", 3]
    found = run_json("device", "inspect", "7_20240131_100000.csv", *flags, "--plot", "out.svg", cwd=tmp_path)
    assert (found["start"], found["windows"], found["seconds_in_windows"]) == ("2024-01-31T09:00:00+00:00", 4, 12)
    assert (sum(found["seconds_left_out"].values()), found["seconds_in_gaps"]) == pytest.approx((4, 4))
    assert [(each["label"], each["reason"]) for each in found["unmatched_labels"]] == [("lost", "no window lies there")]
    assert all(text in (tmp_path / "out.svg").read_text() for text in ("walk", "lost", "since 2024-01-31 09:00:00 UTC"))


def test_predict_says_that_it_takes_the_models_rate(tmp_path, caplog):
    (tmp_path / "model.onnx").write_bytes(mean_model())
    list(mixres_device.predict(tmp_path / "model.onnx", write_csv(tmp_path / "a.csv", np.eye(3, 128) + 1)))
    assert "it gives no rate; took the model's, 50 Hz" in caplog.text
