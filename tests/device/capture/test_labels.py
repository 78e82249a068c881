"""How long `device label` holds."""

import json
import time

import pytest

from making import write_config
from mixres_device.capture.labels import CurrentLabel
from mixres_device.config import load_config
from mixres_device.status import read_status
from mixres_shared.wire.message import add_digest
from running import refusal, run, run_json, started, wait_for


@pytest.fixture
def config(configure):
    return configure({"type": "synthetic", "speed": 50})


def stream_status(config):
    return read_status(load_config(config)).streams["s"]


def label(config, *arguments):
    return run("device", "label", *arguments, "--config", config, check=True).stdout


def run_until_killed(config, fleet, during=lambda: None):
    """The label of the last window that one run of the agent stores."""
    with started("device", "run", "--config", config):
        wait_for(lambda: read_status(load_config(config)).running)
        during()
        now = time.time()
        wait_for(lambda: (status := read_status(load_config(config))).connected and status.updated > now + 1)
        stored = fleet.status()["windows"]
        wait_for(lambda: fleet.status()["windows"] > stored + 3)
    return max(fleet.dataset().windows, key=lambda window: window.time).label


def test_a_label_ends_with_the_agent_even_if_that_is_killed(config, fleet):
    assert run_until_killed(config, fleet, lambda: label(config, "typing")) == "typing"
    assert stream_status(config).label is None
    with started("device", "run", "--config", config):
        wait_for(lambda: read_status(load_config(config)).connected and not list(config.parent.glob("state/labels/*")))
        assert stream_status(config).label is None


def test_a_label_given_before_the_agent_starts_holds_for_that_one_run(config, fleet):
    assert "or until the agent stops" in label(config, "typing")
    assert run_until_killed(config, fleet) == "typing"
    assert stream_status(config).label is None


def test_a_label_with_a_duration_outlasts_the_agent_and_status_says_until_when(config, fleet):
    assert run_until_killed(config, fleet, lambda: label(config, "sleep", "--for", "8h")) == "sleep"
    status = run_json("device", "status", "--config", config)["streams"]["s"]
    assert (status["label"], status["label_ends_with_agent"]) == ("sleep", False)
    assert status["label_until"] == pytest.approx(time.time() + 8 * 3600, abs=300)
    until = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(status["label_until"]))
    assert f"s is labelled 'sleep' until {until} (in 8 hours)." in run("device", "status", "--config", config).stdout


@pytest.mark.parametrize(("later", "holds"), [(3300, True), (3601, False), (-3600, False)])
def test_a_label_ends_after_an_hour_and_when_the_clock_is_set_back(config, monkeypatch, later, holds):
    label(config, "typing")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + later)
    assert (stream_status(config).label == "typing") == holds


def test_a_label_that_was_stored_without_an_end_does_not_hold(tmp_path):
    saved = {"format": 1, "label": "walking", "since": time.time(), "digest": "0" * 32}
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/s.json").write_bytes(add_digest(json.dumps(saved, separators=(",", ":")).encode()))
    assert CurrentLabel(tmp_path, "s").get() is None


@pytest.mark.parametrize(("duration", "message"), [("0", "above zero"), ("soon", "Cannot read the duration")])
def test_a_bad_duration_is_refused(tmp_path, duration, message):
    write_config(tmp_path, {"s": {"source": {"type": "synthetic"}}})
    assert message in refusal("device", "label", "walking", "--for", duration, cwd=tmp_path)
