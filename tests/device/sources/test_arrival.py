"""Live captures on a made-up clock. Each sample's value is when it was really taken."""

import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mixres_device.sources.arrival import Arrival, ArrivalClock
from mixres_device.sources.source import SourceContext
from mixres_shared.recordings import Block, Recording
from mixres_shared.recordings.table.timeline import Timeline
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Windower

NOW = 1_710_000_000


def listen(taken, arrived=None, stamps=None, *, is_piped=False, clock_set=(np.inf, 0)):
    """Feed samples that are said to come at 50 Hz, five at a time, and return what becomes of them."""
    arrived, now, warnings = taken + 0.02 if arrived is None else arrived, SimpleNamespace(), []

    def blocks():
        for first in range(0, len(taken), 5):
            rows = slice(first, first + 5)
            at = arrived[rows][-1]
            now.arrival = Arrival(at, NOW + at + clock_set[1] * (at > clock_set[0]), None)
            yield Block(taken[None, rows], None if stamps is None else stamps[rows])

    timed = blocks if stamps is None else lambda: Timeline(50, warnings).timed(blocks())
    recording = Recording(Path("port"), "sensor", ("x",), ("",), 50.0, timed, None, warnings)
    settings, counts = StreamSettings(window_seconds=1), Counter()
    context = SourceContext("d", "s", settings, threading.Event())
    capture = ArrivalClock(lambda: now.arrival, context, 0.0, is_piped=is_piped).capture(recording, None)
    groups = Windower(settings.stream_like(recording), settings).windows(capture, counts)
    windows = [each for group in groups for each in group]
    times = np.array([each.origin.time_us / 1e6 - NOW for each in windows])
    errors = times - [each.samples[0, 0] for each in windows]
    return SimpleNamespace(times=times, errors=errors, gaps=counts["gaps"], warned=" | ".join(warnings))


@pytest.mark.parametrize("before", [1000, 1002, 1004])
def test_a_sensor_that_reboots_keeps_every_window_at_its_time(before):
    taken = np.r_[0:before, 1150:1700] / 50
    result = listen(taken, stamps=np.r_[0:before, 0:550] / 50 + 0.7)
    assert (len(result.times), result.gaps) == (31, 1)
    assert_allclose(result.errors, 0, atol=0.15)
    assert "its clock restarted" in result.warned


@pytest.mark.parametrize("row", [500, 502, 504])
def test_a_stamp_with_an_extra_digit_moves_nothing(row):
    taken = np.arange(1000) / 50
    stamps = taken + 90
    stamps[row] *= 10
    result = listen(taken, stamps=stamps)
    assert (len(result.times), result.gaps) == (20, 0)
    assert_allclose(result.errors, 0, atol=0.05)


@pytest.mark.parametrize("is_stamped", [False, True])
@pytest.mark.parametrize("held_at", [5, 25])
def test_lines_that_are_held_up_and_then_flushed_leave_no_trace(is_stamped, held_at):
    taken = np.arange(4000) / 50
    arrived = np.where(taken > held_at, np.maximum(taken, held_at + 8 + (taken - held_at) / 20), taken) + 0.02
    result = listen(taken, arrived, taken if is_stamped else None)
    assert (len(result.times), result.gaps, result.warned) == (80, 0, "")
    assert_allclose(result.errors, 0, atol=0.05)


def test_samples_that_stay_late_follow_a_gap():
    result = listen(np.r_[0:1000, 1400:4000] / 50)
    assert (len(result.times), result.gaps, result.warned) == (72, 1, "")
    assert_allclose(result.errors, 0, atol=0.05)


@pytest.mark.parametrize("rate_hz", [47.5, 52.5, 25, 100])
def test_a_sensor_at_another_rate_is_remarked_and_its_times_follow_the_clock(rate_hz):
    result = listen(np.arange(6000) / rate_hz)
    assert result.warned == f"its samples come at {rate_hz} Hz, not 50; correct --rate"
    assert result.gaps == 0
    assert np.all(np.diff(result.times) > 0)
    assert_allclose(result.errors, 0, atol=0.7)


@pytest.mark.parametrize("speed", [2, 1000])
def test_input_that_is_piped_faster_than_real_time_is_timed_by_its_rate(speed):
    taken = np.arange(3000) / 50
    assert_allclose(np.diff(listen(taken, taken / speed, is_piped=True).times), 1, atol=0.15)


def test_times_follow_the_devices_clock_when_it_is_set():
    result = listen(np.arange(1000) / 50, clock_set=(10.5, -3600))
    assert_allclose(result.errors, [0] * 11 + [-3600] * 9, atol=0.05)
