import json
import signal
import subprocess

import numpy as np
import pytest
import soundfile

import mixres_device
from making import WEARERS_PATTERN, mean_model, stored_values, write_config, write_csv, write_wearers
from mixres_shared.wire.signed import FleetIdentity
from running import free_port, in_background, refusal, run_json, serving, started, wait_for


def replay(path, **keys):
    return {"source": {"type": "recordings", "path": path} | keys}


def test_every_resolution_of_wav_flac_and_csv_reaches_the_store(tmp_path, fleet, broker):
    sound = np.random.default_rng(0).integers(-20_000, 20_000, 24_000, np.int16)
    for name in ("a.wav", "a.flac"):
        soundfile.write(tmp_path / name, sound, 8000)
    write_csv(tmp_path / "a.csv", np.random.default_rng(0).normal(size=(3, 384)))
    chosen = {
        "a.wav": ["full", "lowpass:240"],
        "a.flac": ["bands:16x8"],
        "a.csv": ["wavelet:db2/3@step0.1", "pool:minmax/8"],
    }
    streams = {
        text.partition(":")[0]: replay(name) | {"resolution": text} | ({"rate_hz": 50} if "csv" in name else {})
        for name, texts in chosen.items()
        for text in texts
    }
    report = run_json("device", "run", "--config", write_config(tmp_path, streams, broker=broker))

    assert (report["windows_sent"], report["still_spooled"]) == (15, 0)
    assert not list((tmp_path / "state/spool").glob("0*"))
    assert fleet.status()["devices"][0]["wire_bytes"] == report["wire_bytes"]
    stored = {name: stored_values(fleet, name) for name in streams}
    assert np.array_equal(np.hstack(stored["full"])[0] * 32768, sound)
    shapes = {name: values[0].shape for name, values in stored.items()}
    assert shapes == {"full": (1, 8000), "lowpass": (1, 240), "bands": (1, 16, 8), "wavelet": (3, 16), "pool": (3, 32)}


def test_a_window_too_large_for_one_message_travels_in_parts(tmp_path, fleet, broker):
    sound = np.random.default_rng(0).integers(-30_000, 30_000, 240_000, np.int16)
    soundfile.write(tmp_path / "a.wav", sound, 48_000)
    streams = {"audio": replay("a.wav") | {"resolution": "full", "window_seconds": 5}}
    assert mixres_device.run(write_config(tmp_path, streams, broker=broker)).wire_bytes > 360_000
    ((_, values),) = fleet.dataset().values()
    assert np.array_equal(values[0] * 32768, sound)


def test_with_the_broker_down_nothing_is_lost_and_the_next_run_sends_it_once(tmp_path, fleet):
    port, data = free_port(), write_wearers(tmp_path / "data", wearers=1)
    config = write_config(tmp_path, {"motion": replay(data, rate_hz=50)}, broker=f"127.0.0.1:{port}")
    message = refusal("device", "run", "--config", config)
    assert "Start `ingest serve`" in message
    assert "Nothing is lost" in message
    with serving(fleet, port):
        assert mixres_device.run(config).windows_sent == 0
    assert fleet.status()["summaries"] == 60


def test_an_unreadable_file_is_named_and_the_others_go_through(tmp_path, fleet, broker):
    data = write_wearers(tmp_path / "data", wearers=2, bouts=2)
    (data / "1/walking_1.csv").write_bytes(bytes(range(256)))
    flags = ["--data", data, "--pattern", WEARERS_PATTERN, "--rate", 50, "--broker", broker]
    assert "walking_1.csv" in refusal("device", "emulate", *flags)
    assert {each["name"]: each["windows"] for each in fleet.status()["devices"]} == {"1": 12, "2": 24}


def test_emulating_without_a_broker_says_how_to_start_one():
    assert "Start `ingest serve`" in refusal("device", "emulate", "--broker", f"127.0.0.1:{free_port()}")


def test_synthetic_wearers_differ(fleet, broker):
    report = run_json("device", "emulate", "--devices", 3, "--seconds", 30, "--resolution", "full", "--broker", broker)
    dataset = fleet.dataset()
    assert report["windows_sent"] == len(dataset.windows) == 33
    assert all(window.time for window in dataset.windows)
    postures = {dataset.windows[index].subject: values.mean(axis=1) for index, values in dataset.values()}
    assert np.ptp(list(postures.values()), axis=0).max() > 0.2


def test_a_running_device_takes_a_release_and_its_predictions_are_stored(tmp_path, fleet, broker):
    streams = {"sensor": {"source": {"type": "synthetic", "speed": 100}}}
    key = FleetIdentity.read(fleet.folder).release_key
    config = write_config(tmp_path, streams, broker=broker, release_key=key, batch_delay_seconds=0.1)
    with in_background(lambda stop: mixres_device.run(config, stop=stop)) as running:
        wait_for(lambda: fleet.status()["windows"])
        fleet.release(mean_model())
        wait_for(lambda: len(fleet.predictions()))
    predictions = fleet.predictions().to_pylist()
    assert len(predictions) == running.result().predictions_sent
    assert {(each["release"], each["resolution"]) for each in predictions} == {(1, "full")}
    assert all(each["prediction"] in ("low", "high") and 0.5 <= each["confidence"] <= 1 for each in predictions)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_second_agent_is_locked_out_and_a_stop_flushes(tmp_path, fleet, broker, how):
    config = write_config(tmp_path, {"sensor": {"source": {"type": "synthetic", "speed": 20}}}, broker=broker)
    with started("device", "run", "--config", config, "--json", stdout=subprocess.PIPE) as agent:
        wait_for(lambda: list(tmp_path.glob("state/spool/*.journal")) and fleet.status()["devices"])
        assert "Another agent" in refusal("device", "run", "--config", config)
        assert fleet.status()["windows"] == 0
        agent.send_signal(how)
        report = json.loads(agent.communicate()[0])
    assert agent.returncode == 0
    assert fleet.status()["windows"] == report["windows_sent"] > 0
