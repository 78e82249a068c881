from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixres_shared.errors import MixresError
from mixres_shared.recordings import Block, Recording
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_shared.stream import Stream
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, Windower

XYZ = ("x", "y", "z")
STREAM = Stream(name="motion", kind="sensor", channels=XYZ, units=("g",) * 3, rate_hz=50, shape=(50,))


def wave(times):
    return np.stack([np.sin(2 * np.pi * times), np.cos(2 * np.pi * times), 1 + 0 * times])


def cut(samples, times=None, labels=None, *, edges=(), counts=None, sensor=(), **settings):
    def blocks():
        for start, stop in pairwise([0, *sorted(set(edges)), samples.shape[1]]):
            if start < min(stop, samples.shape[1]):
                yield Block(*(None if each is None else each[..., start:stop] for each in (samples, times, labels)))

    described = {"channels": XYZ, "units": ("",) * 3, "rate_hz": 50.0} | dict(sensor)
    recording = Recording(Path("file.csv"), "sensor", blocks=blocks, **described)
    chosen = StreamSettings(**settings)
    groups = Windower(chosen.with_hop(STREAM), chosen).windows(Capture(recording, 1), counts)
    return [window for group in groups for window in group]


def starts(windows):
    return [window.origin.start for window in windows]


@given(st.integers(0, 2**32), st.lists(st.integers(1, 599)), st.sampled_from([None, 0.3, 1.7]), st.booleans())
def test_windows_do_not_depend_on_how_the_input_was_chunked(seed, edges, hop, is_timed):
    chance = np.random.default_rng(seed)
    steps = chance.choice([0.02, 0.015, 0.025, 0.0, 0.04, 1.0], 600, p=[0.6, 0.15, 0.15, 0.049, 0.049, 0.002])
    times = steps.cumsum() - steps[0]
    samples = np.where(chance.random((3, 600)) < 0.02, np.nan, wave(times))
    labels = np.repeat(np.array(["a", None, "b"], object), 200)
    inputs = (samples, times if is_timed else None, labels)
    whole, chunked = (cut(*inputs, edges=each, hop_seconds=hop, clip_at=0.99) for each in ((), edges))
    assert whole
    assert [each.origin for each in chunked] == [each.origin for each in whole]
    np.testing.assert_allclose([each.samples for each in chunked], [each.samples for each in whole], atol=1e-9)


def test_a_hop_overlaps_windows_and_a_short_tail_is_left():
    samples = wave(np.arange(140) / 50)
    windows = cut(samples, hop_seconds=0.5)
    assert starts(windows) == [0, 25, 50, 75]
    assert np.array_equal(windows[3].samples, samples[:, 75:125])


def test_a_recording_shorter_than_a_window_is_padded_to_one():
    (window,) = cut(wave(np.arange(20) / 50))
    assert (window.origin.length, window.samples.shape) == (20, (3, 50))


def test_jittered_stamps_are_put_on_a_regular_grid():
    times = np.arange(260) / 50 + np.r_[0, np.random.default_rng(0).uniform(-0.007, 0.007, 259)]
    joined = np.hstack([window.samples for window in cut(wave(times), times)])
    np.testing.assert_allclose(joined, wave(np.arange(250) / 50), atol=0.02)


@pytest.mark.parametrize("packet", [2, 10, 50])
def test_samples_that_share_a_stamp_are_spread_out(packet):
    true_times = np.arange(250) / 50
    windows = cut(wave(true_times), np.arange(250) // packet * packet / 50)
    np.testing.assert_allclose(np.hstack([window.samples for window in windows]), wave(true_times), atol=1e-9)


def test_no_window_spans_a_gap_and_the_gap_is_counted():
    times, counts = np.r_[0:120, 500:610] / 50, Counter()
    windows = cut(wave(times), times, counts=counts)
    assert starts(windows) == [0, 50, 500, 550]
    assert counts["gaps"] == 1
    np.testing.assert_allclose(windows[2].samples, wave(np.arange(500, 550) / 50), atol=1e-9)


def test_a_clock_that_is_set_back_is_a_gap_and_no_two_windows_share_a_start():
    times = np.r_[0:120, 20:130] / 50
    windows = cut(wave(times), times, sensor={"start_time": 1000.0})
    assert starts(windows) == sorted(set(starts(windows)))
    assert [window.origin.time_us / 1e6 for window in windows] == pytest.approx([1000, 1001, 1000.4, 1001.4])


def test_missing_and_clipped_values_are_counted_and_poison_nothing():
    samples = wave(np.arange(100) / 50)
    samples[0, 0], samples[1, 10:13], samples[2, 20], samples[2, 60:62] = np.nan, np.nan, 1e300, 2.0
    first, second = cut(samples, clip_at=2.0)
    assert [(each.origin.missing, each.origin.clipped) for each in (first, second)] == [(5, 0), (0, 2)]
    values = parse_resolution("wavelet:db2/2").summarise([first], STREAM)[0].values(STREAM)
    assert np.abs(values).max() < 1.3


def test_a_long_run_of_missing_rows_is_a_gap():
    samples = wave(np.arange(150) / 50)
    samples[:, 60:80] = np.nan
    assert starts(cut(samples)) == [0, 100]


def test_a_window_that_straddles_two_labels_is_kept_unlabelled():
    labels = np.array(["sit"] * 70 + ["walk"] * 80 + [None] * 50, object)
    windows = cut(wave(np.arange(200) / 50), None, labels)
    assert [window.origin.label for window in windows] == ["sit", None, "walk", None]


def test_channels_are_matched_by_name_and_converted_to_the_streams_unit():
    samples = wave(np.arange(50) / 50)
    (window,) = cut(samples[::-1] * 9.80665, sensor={"channels": ("Z", "Y", "X"), "units": ("m/s²",) * 3})
    np.testing.assert_allclose(window.samples, samples)


def test_config_selects_renames_flips_and_scales_channels():
    x, y, z = wave(np.arange(50) / 50)
    channels = {
        "x": {"column": "a1", "scale": -1, "column_unit": "mg"},
        "y": {"column": "a0", "column_unit": "mg"},
        "z": {"column": "a2", "scale": 1 / 4096},
    }
    sensor = {"channels": ("a0", "a1", "heat", "a2"), "units": ("",) * 4}
    (window,) = cut(np.stack([y * 1000, x * -1000, x * 0, z * 4096]), sensor=sensor, channels=channels)
    np.testing.assert_allclose(window.samples, [x, y, z])


def test_a_file_that_lacks_a_channel_is_refused_by_name():
    with pytest.raises(MixresError, match=r"file\.csv does not fit .* no channel named 'z', only x, y, heat"):
        cut(wave(np.arange(50) / 50), sensor={"channels": ("x", "y", "heat")})


def test_a_slower_sensor_joins_as_a_lower_resolution():
    (window,) = cut(wave((np.arange(20) + 0.5) / 20), sensor={"rate_hz": 20.0})
    summary = FULL.summarise([window], STREAM)[0]
    assert str(summary.resolution) == "lowpass:20@bits16"
    np.testing.assert_allclose(summary.values(STREAM), wave((np.arange(20) + 0.5) / 20), atol=0.03)
    assert str(parse_resolution("pool:mean/5").summarise([window], STREAM)[0].resolution) == "pool:mean/5@bits4"
