import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import idctn

from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry
from mixres_shared.signal.quantisers.quantiser import Quantised
from mixres_shared.signal.resolution import default_resolution, parse_resolution
from mixres_shared.stream import Origin, Stream, Window
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Windower, open_capture

SOUND = Stream(name="sound", kind="audio", channels=("left", "right"), rate_hz=8000, shape=(8000,))
WRIST = Stream(name="wrist", kind="sensor", channels=("x", "y", "z"), rate_hz=50, shape=(128,))
DENSE = parse_resolution("full@dct1")


def summarise(resolution, stream, *samples):
    return resolution.summarise([Window(Origin(0, 0, 1), each) for each in samples], stream)


def burst(length, seed=0):
    return np.random.default_rng(seed).normal(size=(2, 8000)) * (np.arange(8000) < np.array([[length], [length // 2]]))


@given(
    st.integers(0, 2**32),
    st.sampled_from([(1,), (2,), (33,), (700,), (5, 12)]),
    st.sampled_from([0.0, 1e-30, 1e-3, 1.0, 1e37]),
    st.sampled_from([0.0, 9.81, -101_325.0]),
    st.sampled_from([0.001, 0.5, 3.0, 100.0]),
)
def test_no_value_moves_by_a_step_and_ingest_takes_the_codes(seed, shape, level, offset, deviations):
    values = np.random.default_rng(seed).standard_t(2, (6, *shape)).clip(-30, 30) * level + offset
    resolution = parse_resolution(f"full@dct{deviations}")
    for own, coded in zip(np.split(values, 2), resolution.encode(values, 3), strict=True):
        errors, flat = np.abs(resolution.decode(coded, shape) - own).reshape(3, -1).max(1), own.reshape(3, -1)
        assert (errors <= 0.851 * coded.steps).all()
        assert (coded.steps <= np.maximum(deviations * flat.std(1), 1e-5 * np.abs(flat).max(1)) + 1e-40).all()
        assert resolution.quantiser.find_fault(coded, np.array([len(coded.codes)]), shape, None) is None


@given(
    st.integers(0, 2**32),
    st.sampled_from([(2,), (33,), (700,), (5, 12)]),
    st.sampled_from([1e-30, 1.0, 1e30]),
    st.sampled_from([0.1, 2, 9, 50, 90]),
)
def test_no_channel_of_any_window_passes_its_error_limit(seed, shape, level, percent):
    noise = np.random.default_rng(seed).standard_t(2, (6, *shape))
    values = level * np.concatenate([noise, noise.cumsum(axis=-1) + 101_325])
    resolution = parse_resolution(f"full@prd{percent}")
    restored = np.concatenate([resolution.decode(each, shape) for each in resolution.encode(values, 3)])
    errors, deviations = (restored - values).reshape(12, -1), values.reshape(12, -1).std(axis=1)
    assert (np.sqrt(np.square(errors).mean(axis=1)) <= 1.000001 * percent / 100 * deviations).all()
    assert (np.abs(errors).max(axis=1) <= 6.8 * percent / 100 * deviations).all()


def test_an_error_limit_is_nearly_used_up():
    values = np.random.default_rng(0).normal(size=(20, 500)).cumsum(axis=1)
    resolution = parse_resolution("full@prd5%")
    (coded,) = resolution.encode(values, 20)
    assert str(resolution) == "full@prd5"
    assert ((resolution.decode(coded, (500,)) - values).std(axis=1) / values.std(axis=1)).min() > 0.04


def test_codes_mean_what_the_protocol_says():
    codes = [16 * 3 + 1, 15, 16 * 2 + 0, 1, 16 * 1 + 4, 0, 0, 16 * 4]
    coded = Quantised(np.array([0.5, 1.0, 3.0]), np.array([5, 2, 0]), np.array(codes, np.int32))
    coefficients, corrections = np.zeros((2, 3, 40))
    coefficients[0, [0, 2, 19]], coefficients[1, 0], coefficients[2, 1], corrections[0, 4] = (3, 2, -1), -1, -2, 1
    expected = (idctn(coefficients, axes=1, norm="ortho") + corrections) * coded.steps[:, None]
    np.testing.assert_allclose(DENSE.decode(coded, (40,)), expected, atol=1e-12)


def test_two_axes_go_from_slow_to_quick():
    coded = Quantised(np.ones(1), np.zeros(1, np.int64), np.array([16 * (2 * n - 1) for n in range(1, 8)], np.int32))
    expected = idctn(np.array([[0.0, 1, 2, 4], [3, 5, 6, 7]]), norm="ortho")
    np.testing.assert_allclose(DENSE.decode(coded, (2, 4))[0], expected, atol=1e-12)


def test_a_short_call_over_a_sloping_background_survives():
    chance, times = np.random.default_rng(0), np.arange(8000) / 8000
    rumble = np.fft.irfft(chance.normal(size=(2, 4001)) / (np.arange(4001) + 50.0) ** 0.7)
    samples = rumble / rumble.std() + np.sin(2 * np.pi * 2500 * times) * (np.abs(times - 0.5) < 0.03)
    resolution = default_resolution(SOUND)
    (summary,), exact = summarise(resolution, SOUND, samples), resolution.method.reduce(samples, SOUND)
    risen, truly = (each[0] - np.median(each[0], axis=1, keepdims=True) for each in (summary.values(SOUND), exact))
    assert risen.flat[truly.argmax()] > truly.max() / 2 > 5


def test_silence_at_the_end_costs_nothing_and_comes_back_as_the_floor():
    resolution = parse_resolution("bands:16x16@dct0.3")
    short, long = summarise(resolution, SOUND, burst(2000), burst(8000))
    exact, restored = resolution.method.reduce(burst(2000), SOUND), short.values(SOUND)
    assert len(short.quantised.codes) < len(long.quantised.codes) / 2
    np.testing.assert_allclose(restored[..., 6:], exact[..., 6:], atol=1)
    assert (np.abs(restored - exact).max(axis=(1, 2)) < short.quantised.steps + 1).all()


@pytest.mark.parametrize("stream", [SOUND, WRIST])
def test_a_window_of_zeros_and_its_neighbours_are_each_coded_alone(stream):
    resolution, shape = default_resolution(stream), (len(stream.channels), *stream.shape)
    windows = [np.zeros(shape), np.random.default_rng(0).normal(size=shape), np.ones(shape)]
    for samples, summary in zip(windows, summarise(resolution, stream, *windows), strict=True):
        np.testing.assert_array_equal(
            summary.quantised.codes, summarise(resolution, stream, samples)[0].quantised.codes
        )
        if not samples.any():
            np.testing.assert_allclose(summary.values(stream), resolution.method.reduce(samples, stream), atol=1e-3)


@given(
    st.sampled_from([("full@dct1", (20,)), ("bands:4x5@dct1", (4, 5))]),
    st.lists(
        st.lists(st.sampled_from([-1, 0, 0, 1, 2, 6, 7, 15, 16, 35, 2**31 - 1]), max_size=7), min_size=1, max_size=3
    ),
)
def test_codes_that_pass_the_check_decode_and_one_bad_window_fails_all(case, windows):
    resolution, shape = parse_resolution(case[0]), case[1]

    def is_sound(*some):
        codes, lengths = np.array([code for each in some for code in each], np.int32), np.array(list(map(len, some)))
        windows = Quantised(np.ones(2 * len(some)), np.zeros(2 * len(some), np.int64), codes)
        return resolution.quantiser.find_fault(windows, lengths, shape, resolution.method.floor) is None

    assert is_sound(*windows) == all(map(is_sound, windows))
    for codes in filter(is_sound, windows):
        coded = Quantised(np.array([1e38, 1e-40]), np.array([2**63 - 1, 0]), np.array(codes, np.int32))
        assert np.isfinite(resolution.decode(coded, shape).astype(np.float32)).all()


@pytest.mark.parametrize("codes", [[], [0, 0], [15, 19, 0], [1, 1, 0], [0, 1, 15, 20], [-1, 0]])
def test_codes_that_do_not_fit_their_channels_are_refused(codes):
    window = Quantised(np.ones(2), np.zeros(2, np.int64), np.array(codes, np.int32))
    assert "does not fit" in DENSE.quantiser.find_fault(window, np.array([len(codes)]), (20,), None)


def test_the_default_keeps_the_height_of_every_ventricular_beat(real_data):
    entry = Entry(real_data("ecg") / "ds1" / "106.hea", {})
    capture, settings = open_capture(entry, ReadOptions()), StreamSettings(window_seconds=5)
    stream = settings.stream_like(capture.recording)
    windows = [window for group in Windower(stream, settings).windows(capture) for window in group][:100]
    exact = np.hstack([each.samples for each in windows])[0]
    restored = np.hstack([each.values(stream) for each in default_resolution(stream).summarise(windows, stream)])[0]
    beats = [each.origin.start for each in capture.annotations(stream)["beat"] if each.value == "V"]
    kept = [np.ptp(restored[at - 36 : at + 36]) / np.ptp(exact[at - 36 : at + 36]) for at in beats if at < len(exact)]
    assert len(kept) > 50
    assert 0.8 < min(kept) < max(kept) < 1.2


def test_the_default_keeps_a_sensors_fastest_movement():
    tremor = np.sin(0.9 * np.pi * np.arange(WRIST.shape[0])) + np.zeros((len(WRIST.channels), 1))
    (summary,) = summarise(default_resolution(WRIST), WRIST, tremor)
    assert (summary.values(WRIST) - tremor).std() < 0.2 * tremor.std()
