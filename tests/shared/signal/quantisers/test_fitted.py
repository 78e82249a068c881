import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct, idct

from making import SENSOR, audio, sensor
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.fitted import Codebook, Fitted
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Origin, Window
from mixres_trainer.evaluation.costs import summary_cost

SCALES = np.array([1.0, 64.0, 1 / 64])[:, None]


def noise(count=40, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3, 128)) * SCALES


def summarise(resolution, stream, *samples):
    return resolution.summarise([Window(Origin(0, 0, 1), each) for each in samples], stream)


def errors(resolution, windows):
    """Each window's and channel's error, as a share of its deviation."""
    restored = np.array([each.values(SENSOR) for each in summarise(resolution, SENSOR, *windows)])
    return (restored - windows).std(axis=2) / windows.std(axis=2)


@given(
    st.integers(0, 4),
    st.lists(st.integers(-338, 337), max_size=16).map(tuple),
    st.lists(st.lists(st.integers(-13, 12), min_size=1, max_size=13).map(tuple), max_size=2).map(tuple),
)
def test_a_resolution_spells_out_its_codebook_in_what_a_heartbeat_can_hold(pull, deviations, weights):
    text = f"bands:256x1024@{Fitted(0.001, Codebook(pull, deviations, weights))}"
    assert parse_resolution(text.upper()).quantiser.codebook == Codebook(pull, deviations, weights)
    assert len(text) <= 100


@pytest.mark.parametrize(
    "text", ["fit2/", "fit2/5", "fit2/1m", "fit2/1-", "fit2/1-n-n-n", "fit0/1", "fit2/1" + "na" * 17]
)
def test_a_codebook_that_is_cut_or_mistyped_is_refused(text):
    with pytest.raises(MixresError, match="unknown quantiser"):
        parse_resolution(f"full@{text}")


def test_a_codebook_learns_each_channels_deviation_and_ignores_still_windows():
    windows = np.concatenate([noise(), np.full((40, 3, 128), 9.81) + 1e-15 * noise()])
    assert Codebook.fit(windows, None) == Codebook(1, (0, 12, -12))
    assert Codebook.fit(np.ones((2, 17, 8)), None, np.ones((2, 17, 8))) == Codebook()


def test_gradients_move_bits_to_the_frequencies_that_a_model_heeds():
    heeded = np.where((np.arange(128) >= 16) & (np.arange(128) < 32), 1.0, 0.05)
    gradients = idct(np.random.default_rng(1).normal(size=(40, 3, 128)) * heeded, norm="ortho") / SCALES
    plain, weighed = (parse_resolution("full@fit2").fitted_to(noise(), each) for each in (None, gradients))
    sizes, harms = [], []
    for resolution in (parse_resolution(str(plain).replace("fit2", "fit1.4")), weighed):
        made = summarise(resolution, SENSOR, *(unseen := noise(seed=2)))
        missed = dct((np.array([each.values(SENSOR) for each in made]) - unseen) / SCALES, norm="ortho")
        sizes.append(summary_cost(made, SENSOR).row_bytes)
        harms.append(np.square(missed * heeded).mean())
    assert sizes[1] < 0.7 * sizes[0]
    assert harms[1] < harms[0]


def test_a_signal_that_jumps_out_of_range_is_still_coded_faithfully():
    resolution = parse_resolution("full@fit0.5").fitted_to(noise())
    usual, louder, quieter = (noise(seed=1) * each + 9.81 for each in (1, 1e4, 1e-3))
    assert errors(resolution, louder).max() < errors(resolution, usual).min()
    assert errors(resolution, quieter).max() < 0.4
    sizes = [summary_cost(summarise(resolution, SENSOR, *each), SENSOR).row_bytes for each in (usual, louder)]
    assert sizes[1] > 1.3 * sizes[0]


@pytest.mark.parametrize(
    ("stream", "method"),
    [
        (SENSOR, "wavelet:db2/2"),
        (SENSOR, "pool:minmax/8"),
        (audio(), "bands:16x16"),
        (sensor(64, tuple("abcd")), "full"),
    ],
)
def test_decoding_needs_no_codebook_and_one_of_another_shape_does_no_harm(stream, method):
    resolution = parse_resolution(f"{method}@fit0.2/1nanana-mnnoopq")
    samples = np.random.default_rng(0).normal(size=(len(stream.channels), *stream.shape))
    (summary,), exact = summarise(resolution, stream, samples), resolution.method.reduce(samples, stream)
    restored = parse_resolution(f"{method}@dct1").decode(summary.quantised, resolution.shape(stream))
    np.testing.assert_array_equal(restored, summary.values(stream))
    assert (restored - exact).std() < 0.2 * exact.std()
