import subprocess

import numpy as np
import pytest
import soundfile
import soxr

from making import audio, mean_model, sensor, write_config
from mixres_device.capture.speech import SpeechWindow, screen
from mixres_device.config import load_config
from mixres_device.control.ceiling import Ceiling
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Origin, Window
from mixres_shared.wire.signed import FleetIdentity
from recorded import unpack
from running import run, run_json, words

ASKED = ["bands:32x32", "bands:64x128", "lowpass:3900", "wavelet:haar/1", "pool:mean/2", "full"]


def ceiling(folder, stream, *, private=False, **keys):
    config = write_config(folder, {stream.name: {"source": {"type": "synthetic"}} | keys}, private=private)
    return Ceiling(load_config(config), stream)


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("bands:16x4", True),
        ("bands:8x1@step1", True),
        ("bands:16x5", False),
        ("bands:32x1", False),
        ("lowpass:1", False),
        ("pool:rms/32000", False),
        ("full", False),
    ],
)
def test_a_private_device_allows_only_bands_pooled_over_a_second_or_more(tmp_path, text, is_allowed):
    private = ceiling(tmp_path, audio(32_000), private=True, ceiling=["full"])
    assert private.allows(parse_resolution(text)) == is_allowed
    assert str(private.choose()) == "bands:16x4@step5"


@pytest.mark.parametrize(
    ("stream", "keys", "message"),
    [
        (audio(), {"resolution": "full"}, "above its ceiling, bands:16x1"),
        (sensor(8000, rate_hz=8000), {"resolution": "wavelet:db2/1"}, "above its ceiling"),
        (audio(4000), {}, "a second or more"),
        (audio(), {"hop_seconds": 0.1}, "do not overlap"),
    ],
)
def test_no_other_key_gets_round_it(tmp_path, stream, keys, message):
    with pytest.raises(MixresError, match=message):
        ceiling(tmp_path, stream, private=True, **keys).choose()


def test_a_ceiling_names_methods_each_at_its_finest_size(tmp_path):
    limited = ceiling(tmp_path, sensor(), ceiling=["pool:rms/8", "wavelet:db2/3"])
    texts = ("pool:rms/16", "wavelet:haar/3", "pool:rms/4", "pool:mean/8", "wavelet:db2/2", "lowpass:1")
    assert [limited.allows(parse_resolution(text)) for text in texts] == [True] * 2 + [False] * 4
    assert str(limited.choose().method) == "pool:rms/8"


@pytest.mark.parametrize(
    ("source", "keys", "allowed"),
    [
        ({"type": "microphone"}, {}, ["bands:32x32"]),
        ({"type": "pcm"}, {"ring_max_bytes": 10**6}, ["bands:32x32"]),
        ({"type": "folder", "path": "inbox"}, {}, ["bands:32x32"]),
        ({"type": "python", "function": "a.py:read"}, {"resolution": "lowpass:3900"}, ["bands:32x32", "lowpass:3900"]),
        ({"type": "microphone"}, {"resolution": "full"}, ASKED),
        ({"type": "microphone"}, {"ceiling": ["full"]}, ASKED),
        ({"type": "recordings", "path": "clips"}, {}, ASKED),
    ],
)
def test_live_sound_goes_no_finer_than_its_summaries_unless_its_config_allows_more(tmp_path, source, keys, allowed):
    found = ceiling(tmp_path, audio(), source=source, **keys)
    assert [text for text in ASKED if found.allows(parse_resolution(text))] == allowed
    assert found.allows(found.choose())


def test_a_model_that_needs_raw_sound_does_not_run_on_a_private_device(tmp_path):
    with pytest.raises(MixresError, match="ceiling"):
        Model(mean_model(audio()), ceiling(tmp_path, audio(), private=True).allows_model)


def test_a_private_device_keeps_and_sends_16_numbers_a_second_and_no_sound(tmp_path, fleet, broker):
    assert run("device", "init", "--private", "--source", "pcm", "--broker", broker, cwd=tmp_path).returncode == 0
    noise = np.random.default_rng(0).bytes(60 * 32_000)
    subprocess.run(words("device", "run"), input=noise, cwd=tmp_path, check=True)
    assert [values.shape for _, values in fleet.dataset().values()] == [(1, 16, 1)] * 60
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(map(len, written)) < len(noise) / 20


def spoken(rate_hz=16_000):
    """A man says "seven", for about 0.6 s."""
    samples, own_rate_hz = soundfile.read(unpack("fsdd") / "7_jackson_20.wav")
    return soxr.resample(samples, own_rate_hz, rate_hz)


def hum_with_a_word(at_seconds, *, gain=1.0, rate_hz=16_000):
    sound = np.random.default_rng(0).normal(0, 1e-3, 8 * rate_hz) + 3e-3 * np.sin(np.arange(8 * rate_hz) / 20)
    word = spoken(rate_hz)
    sound[round(at_seconds * rate_hz) :][: len(word)] += word
    return gain * sound


def screened(sound, rate_hz=16_000, seconds=1):
    """The numbers of the windows that are withheld."""
    sound, size = np.atleast_2d(sound), seconds * rate_hz
    groups = ([Window(Origin(1, at, size), sound[:, at : at + size])] for at in range(0, sound.shape[1], size))
    windows = [window for group in screen(groups, audio(size, rate_hz)) for window in group]
    assert [window.origin.start for window in windows] == list(range(0, sound.shape[1], size))
    return [number for number, window in enumerate(windows) if isinstance(window, SpeechWindow)]


@pytest.mark.parametrize(("gain", "rate_hz"), [(1, 16_000), (0.003, 16_000), (1, 44_100), (1, 8000), (1, 2000)])
def test_a_word_is_found_however_quiet_and_at_any_rate(gain, rate_hz):
    assert screened(hum_with_a_word(3.25, gain=gain, rate_hz=rate_hz), rate_hz) == [3]


@pytest.mark.parametrize("at_seconds", [3.55, 3.75, 3.97])
def test_both_windows_are_withheld_when_a_word_barely_reaches_into_one(at_seconds):
    assert screened(hum_with_a_word(at_seconds)) == [3, 4]


def test_a_word_is_found_in_any_channel_and_in_a_long_window_that_also_holds_a_bang():
    sound = np.stack([np.zeros(8 * 16_000), hum_with_a_word(6.25, gain=0.003)])
    sound[:, 66_000:66_050] = 1
    assert screened(sound, seconds=4) == [1]


def test_the_window_that_was_held_back_survives_a_source_that_fails():
    def groups():
        yield [Window(Origin(1, 0, 8000), np.zeros((1, 8000)))]
        raise MixresError("unplugged")

    passed = []
    with pytest.raises(MixresError, match="unplugged"):
        passed.extend(window.origin.start for group in screen(groups(), audio()) for window in group)
    assert passed == [0]


def test_of_speech_a_private_device_sends_only_that_there_was_some_whatever_the_policy_and_model(
    tmp_path, fleet, broker
):
    soundfile.write(tmp_path / "seven_anna.wav", hum_with_a_word(3.25), 16_000)
    source = {"type": "recordings", "path": "seven_anna.wav", "pattern": "{label}_{subject}.wav"}
    keys = {"private": True, "broker": broker, "release_key": FleetIdentity.read(fleet.folder).release_key}
    config = write_config(tmp_path, {"audio": {"source": source}}, **keys)
    fleet.release(mean_model(audio(16_000, 16_000.0), resolutions=("bands:16x1",), view="spectrum"))
    run_json("ingest", "policy", "--resolution", "bands:16x1@step0.1", "--fleet", fleet.folder)
    run_json("device", "run", "--config", config)

    others = [16_000 * second for second in (0, 1, 2, 4, 5, 6, 7)]
    assert [(each.start, each.resolution) for each in fleet.dataset().windows] == [
        (start, "bands:16x1@step0.1") for start in others
    ]
    rows = fleet.predictions().sort_by("start").to_pylist()
    assert [row["start"] for row in rows if row["release"]] == others
    (mark,) = [row for row in rows if not row["release"]]
    told = ("start", "prediction", "confidence", "subject", "label", "fields")
    assert [mark[key] for key in told] == [48_000, "speech", 1, "anna", None, None]
    assert run_json("device", "status", "--config", config)["counts"]["withheld_speech"] == 1
    run_json("ingest", "export", tmp_path / "daily.csv", "--what", "daily", "--fleet", fleet.folder)
    assert "anna,audio,,speech,1.0,1" in (tmp_path / "daily.csv").read_text()
