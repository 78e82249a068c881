import re
import subprocess
import tracemalloc
from typing import get_args

import numpy as np
import pytest
import soundfile
from PIL import Image

import mixres_device
from making import mean_model, sensor, write_config, write_csv
from mixres_device.cli import setup as installing
from mixres_device.config import load_config
from mixres_device.sources import AnySource
from running import free_port, program, refusal, run, run_json

SOURCES = [each.model_fields["type"].default for each in get_args(get_args(AnySource)[0])]


@pytest.mark.parametrize("source", SOURCES)
def test_the_template_is_valid_for_every_source_also_with_its_examples_turned_on(tmp_path, source):
    path = tmp_path / "device.toml"
    installing.write_config(path, name="pi", broker="mqtts://host", source=source, private=False, fleet=None)
    assert [stream.source.type for stream in load_config(path).streams.values()] == [source]
    path.write_text(re.sub(r"^# (?!release_key)(\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE))
    assert load_config(path).subject == "participant-7"


def test_init_check_and_status_work_before_the_first_run_and_store_nothing(tmp_path, fleet, broker):
    assert run("device", "init", "--name", "pi", "--broker", broker, cwd=tmp_path).returncode == 0
    assert "exists" in refusal("device", "init", cwd=tmp_path)
    checked = run_json("device", "run", "--check", cwd=tmp_path)
    assert (checked["streams"]["sensor"]["resolution"], checked["broker_problem"]) == ("wavelet:db2/2@dct3.2", None)
    assert "pi is not running" in run("device", "status", cwd=tmp_path).stdout
    assert load_config(tmp_path / "device.toml").release_key in (fleet.folder / "fleet.json").read_text()
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"type": "serial", "port": "ttyNONE", "rate_hz": 50}, "no such port"),
        ({"type": "folder", "path": "nowhere"}, "no folder"),
        ({"type": "python", "function": "nowhere.py:read", "rate_hz": 50}, "Cannot load"),
        ({"type": "recordings", "path": "data", "rate_hz": 50}, "no channel named"),
    ],
)
def test_check_names_the_stream_whose_source_does_not_work(tmp_path, source, message):
    write_csv(tmp_path / "data/a.csv", np.eye(3))
    write_csv(tmp_path / "data/b.csv", np.eye(3), "abc")
    write_config(tmp_path, {"wrist": {"source": source}}, broker=f"127.0.0.1:{free_port()}")
    assert re.search(f"The stream 'wrist': .*{message}", refusal("device", "run", "--check", cwd=tmp_path))


@pytest.mark.parametrize(
    "command", [("init", "--broker", "URL"), ("emulate", "--broker", "URL"), ("run",), ("run", "--check")]
)
def test_a_broker_without_tls_on_another_machine_is_refused_before_anything_is_written(tmp_path, command):
    url = "mqtt://hub.invalid"
    if command[0] == "run":
        write_config(tmp_path, {"s": {"source": {"type": "synthetic"}}}, broker=url)
    before = list(tmp_path.iterdir())
    assert "has no TLS" in refusal("device", *(url if word == "URL" else word for word in command), cwd=tmp_path)
    assert list(tmp_path.iterdir()) == before


def test_init_writes_down_a_trusted_network_and_gives_boards_of_one_host_name_their_own_names(tmp_path):
    configs = [tmp_path / "a.toml", tmp_path / "b.toml"]
    for each in configs:
        run("device", "init", "--broker", "mqtt://hub.invalid", "--trusted-network", "--config", each, check=True)
    first, second = map(load_config, configs)
    assert (str(first.connection().broker), first.name != second.name) == ("mqtt://hub.invalid:1883", True)


def test_an_enrolled_devices_made_up_wearable_is_a_stream_of_its_own(tmp_path):
    keys = {"name": "pi", "broker": "mqtts://hub.invalid", "private": False, "fleet": None, "has_bundle": True}
    for source in ("synthetic", "serial"):
        installing.write_config(tmp_path / f"{source}.toml", source=source, **keys)
    assert [*load_config(tmp_path / "synthetic.toml").streams, *load_config(tmp_path / "serial.toml").streams] == [
        "synthetic",
        "sensor",
    ]


def test_a_stream_that_could_never_send_anything_is_refused(tmp_path):
    write_config(tmp_path, {"s": {"source": {"type": "synthetic"}, "send_summaries": False}})
    assert "every window would be lost" in refusal("device", "run", cwd=tmp_path)


def test_systemd_accepts_the_unit_wherever_the_config_is(tmp_path):
    config = tmp_path / 'my "study" 100%h $HOME' / "device.toml"
    assert run("device", "init", "--systemd", "--config", config).returncode == 0
    unit = config.with_name("mixres-device.service")
    assert r'my \"study\" 100%%h $$HOME/device.toml"' in unit.read_text()
    result = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (result.returncode, "mixres" in result.stderr) == (0, False), result.stderr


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


@pytest.mark.parametrize(("suffix", "short"), [(".wav", 400_000), (".csv", 60_000)])
def test_a_long_file_takes_no_more_memory_than_a_short_one(tmp_path, suffix, short):
    (tmp_path / "model.onnx").write_bytes(mean_model(sensor(5000, ("ch0",), 1000)))

    def peak(count):
        path = tmp_path / f"{count}{suffix}"
        if suffix == ".wav":
            soundfile.write(path, np.zeros(count), 1000)
        else:
            path.write_text("ch0\n" + "0.12345\n" * count)
        tracemalloc.start()
        windows = sum(1 for _ in mixres_device.predict(tmp_path / "model.onnx", path, rate_hz=1000))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert windows == count // 5000
        return most

    assert peak(4 * short) < 1.5 * peak(short)
