import pytest

from making import audio, mean_model, sensor, write_config
from mixres_device.config import load_config
from mixres_device.control.ceiling import Ceiling
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.signal.resolution import parse_resolution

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


def test_a_live_sensor_that_could_carry_speech_sends_no_whole_waveform_unasked_and_says_so(tmp_path):
    source, fast = {"type": "python", "function": "a.py:read"}, sensor(rate_hz=8000)
    unasked, slow = ceiling(tmp_path, fast, source=source), ceiling(tmp_path, sensor(), source=source)
    assert (str(unasked.choose()), unasked.allows(slow.choose())) == ("wavelet:db2/2@prd20", False)
    assert 'resolution = "full@prd20"' in unasked.caveat()
    asked = ceiling(tmp_path, fast, source=source, resolution="full@prd20")
    assert (asked.choose(), asked.caveat(), slow.caveat()) == (slow.choose(), None, None)


def test_a_model_that_needs_raw_sound_does_not_run_on_a_private_device(tmp_path):
    with pytest.raises(MixresError, match="ceiling"):
        Model(mean_model(audio()), ceiling(tmp_path, audio(), private=True).allows_model)
