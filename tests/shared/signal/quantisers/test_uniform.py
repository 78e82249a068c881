import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixres_shared.signal.quantisers.uniform import Bits, Exact, Step

seeds = st.integers(0, 2**32)
levels = st.sampled_from([1e-6, 1e-3, 1.0, 3e4])
offsets = st.sampled_from([0.0, 9.81, -101_325.0])


def quantise(values, quantiser):
    (only,) = quantiser.encode(values, len(values), None)
    return only


def dequantise(window):
    return Exact().decode(window, (len(window.codes) // len(window.steps),), None)


def noise(seed, level=1.0, offset=0.0):
    return np.random.default_rng(seed).normal(size=(3, 50)) * level + offset


@given(seeds, levels, offsets, st.integers(1, 12))
def test_bits_err_by_less_than_the_range_over_the_number_of_steps(seed, level, offset, bits):
    values = noise(seed, level, offset)
    quantised = quantise(values, Bits(bits))
    bound = np.maximum(np.ptp(values, axis=1) / (2**bits - 1), np.abs(values).max(axis=1) * 2.0**-32)
    assert (np.abs(dequantise(quantised) - values) <= bound[:, None]).all()
    assert 0 <= quantised.codes.min() <= quantised.codes.max() <= 2**bits


@given(seeds, levels, offsets, st.sampled_from([1e-3, 0.1, 5.0]))
def test_a_step_errs_by_half_of_itself_at_most(seed, level, offset, step):
    values = noise(seed, level, offset)
    assert np.abs(dequantise(quantise(values, Step(step))) - values).max() <= step / 2 * (1 + 1e-6)


def test_a_step_too_fine_for_32_bits_is_widened_rather_than_wrapped():
    values = noise(0, 1e9)
    quantised = quantise(values, Step(1e-6))
    assert (np.abs(dequantise(quantised) - values) <= quantised.steps[:, None] * 0.501).all()


@given(seeds, st.sampled_from([8, 16, 24, 32]), st.booleans())
def test_exact_is_lossless_for_integer_sources(seed, bits, is_scaled):
    limit = 2 ** (bits - 1)
    integers = np.random.default_rng(seed).integers(-limit, limit, (2, 40))
    integers[:, :2] = (-limit, limit - 1)
    values = integers / (limit if is_scaled else 1)
    assert np.array_equal(dequantise(quantise(values, Exact())), values)


@given(seeds, st.integers(1, 6), offsets)
def test_exact_keeps_every_digit_of_decimal_text(seed, digits, offset):
    values = noise(seed, 1.0, offset).round(digits)
    once = quantise(values, Exact())
    assert np.array_equal(dequantise(once).round(digits), values)
    assert np.array_equal(quantise(dequantise(once), Exact()).codes, once.codes)


@pytest.mark.parametrize("quantiser", [Bits(3), Exact()])
@pytest.mark.parametrize("value", [0.0, 1.0, -9.81, 1e29])
def test_a_constant_survives(quantiser, value):
    np.testing.assert_allclose(dequantise(quantise(np.full((1, 9), value), quantiser)), value, rtol=1e-9)


def test_exact_finds_the_step_of_8_bit_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 1024))
    found = quantise(pixels / 255, Exact())
    np.testing.assert_array_equal(found.codes.reshape(3, -1) + found.offsets[:, None], pixels)
