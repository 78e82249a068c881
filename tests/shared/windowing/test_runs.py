"""Files whose stamps are odd, from text to windows. Their one channel is each sample's true time."""

from collections import Counter
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mixres_shared.recordings import Block, ReadOptions, Recording, open_recording
from mixres_shared.recordings.table.timeline import Timeline
from mixres_shared.windowing import cutting
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, Windower

EPOCH = 1_710_000_000


def cut(recording, window=2.0, **settings):
    chosen, counts = StreamSettings(window_seconds=window, **settings), Counter()
    stream = chosen.stream_like(recording)
    windows = [each for group in Windower(stream, chosen).windows(Capture(recording, 1), counts) for each in group]
    return SimpleNamespace(
        rate_hz=recording.rate_hz,
        windows=windows,
        starts=[each.origin.start / stream.rate_hz for each in windows],
        times=np.array([(each.origin.time_us or np.nan) / 1e6 for each in windows]),
        values=np.array([each.samples[0] for each in windows]),
        gaps=counts["gaps"],
        left_out=dict(recording.left_out),
        warned=" | ".join(recording.warnings),
    )


@pytest.fixture
def cut_file(tmp_path):
    def cut_file(stamps, truth, window=2.0, header="time", **options):
        rows = "".join(f"{stamp},{value:.6f}\n" for stamp, value in zip(stamps, truth, strict=True))
        (tmp_path / "a.csv").write_text(f"{header},x\n{rows}")
        return cut(open_recording(tmp_path / "a.csv", ReadOptions(**options)), window)

    return cut_file


def millis(seconds):
    return np.round(EPOCH * 1000 + seconds * 1000).astype(np.int64)


def assert_unbroken(result, rate_hz, windows, within=0.3):
    """Check the number of windows, and that every value is within that many periods of where it belongs."""
    assert (result.rate_hz, len(result.windows), result.gaps) == (pytest.approx(rate_hz, rel=0.005), windows, 0)
    assert_allclose(result.values.ravel(), np.arange(result.values.size) / rate_hz, atol=within / rate_hz)


@pytest.mark.parametrize(
    ("zone", "start", "rate_hz", "seconds"),
    [
        ("Europe/Berlin", "2024-03-31T00:59:20Z", 10, 80),
        ("America/Chicago", "2023-11-05T05:58:00Z", 1, 7400),
        ("Europe/Berlin", "2023-10-29T00:59:20Z", 10, 80),
        ("Europe/Berlin", "2023-10-29T01:59:20Z", 10, 80),
        ("Australia/Lord_Howe", "2024-04-06T14:00:00Z", 0.1, 7200),
    ],
    ids=["forward", "back", "back, from the first 02:59", "from the second 02:59", "half an hour"],
)
def test_local_stamps_run_on_through_a_change_of_summer_time(cut_file, zone, start, rate_hz, seconds):
    start, truth = datetime.fromisoformat(start).timestamp(), np.arange(round(seconds * rate_hz)) / rate_hz
    stamps = [datetime.fromtimestamp(start + each, ZoneInfo(zone)).strftime("%F %T.%f") for each in truth]
    result = cut_file(stamps, truth, 20 / rate_hz, timezone=zone)
    assert_unbroken(result, rate_hz, len(truth) // 20)
    assert_allclose(result.times - start, truth[::20], atol=1e-3)
    assert not result.warned


def test_a_clock_that_ignores_summer_time_is_taken_as_it_runs(cut_file):
    truth = np.arange(2000) * 10.0
    stamps = np.datetime64("2024-03-31T01:00:00") + truth.astype(int)
    result = cut_file(stamps, truth, 200, timezone="Europe/Berlin")
    assert_unbroken(result, 0.1, 100)
    assert "never having been changed" in result.warned


@pytest.mark.parametrize("rows", [[0], [1], [640], [1279], [300, 301, 302, 900], range(600, 650)])
@pytest.mark.parametrize("first", [3_000_000_000, 4_200_000_000, EPOCH * 10**6])
def test_a_zero_stamp_is_no_time(cut_file, first, rows):
    truth = np.arange(1280) / 64
    stamps = first + np.arange(1280) * 15_625
    stamps[list(rows)] = 0
    assert_unbroken(cut_file(stamps, truth, header="time_us"), 64, 10)


def test_a_first_stamp_that_is_no_time_does_not_date_the_recording(cut_file):
    truth = np.arange(1000) / 50
    dates = [f"{each}Z" for each in millis(truth).astype("datetime64[ms]")]
    for stamps in (["1970-01-01T00:00:00.000Z", *dates[1:]], [EPOCH * 10_000, *millis(truth)[1:]]):
        result = cut_file(stamps, truth)
        assert_unbroken(result, 50, 10)
        assert result.times[0] - EPOCH == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("stray", [0, 10, 1 / 10])
@pytest.mark.parametrize("row", [150, 500, 990])
def test_a_stray_stamp_is_placed_between_its_neighbours(cut_file, row, stray):
    truth = np.arange(1000) / 50
    stamps = truth * 1000
    stamps[row] *= stray
    result = cut_file(stamps, truth, header="millis")
    assert_unbroken(result, 50, 10)
    assert "1 row(s) have a stray time" in result.warned


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 2, 1), (0, 1, 3, 2)])
def test_blocks_out_of_order_are_put_back(cut_file, order):
    truth = np.arange(3000).reshape(4, -1)[list(order)].ravel() / 50
    assert_unbroken(cut_file(millis(truth), truth), 50, 30)


def test_a_block_from_before_the_first_keeps_its_own_time(cut_file):
    truth = np.r_[500:1000, 0:500, 1000:2000] / 50
    result = cut_file(millis(truth), truth)
    assert_allclose(np.sort(result.times) - EPOCH, np.arange(0, 40, 2), atol=1e-3)
    assert_allclose(result.values[:, 0], result.times - EPOCH, atol=1e-3)
    assert result.starts == sorted(set(result.starts))


@pytest.mark.parametrize(("rate_hz", "size", "every"), [(20, 20, 300), (10, 10, 60.037), (100, 200, 900.004)])
@pytest.mark.parametrize("stated", [False, True])
def test_short_bursts_have_their_own_rate_and_gaps_between_them(cut_file, rate_hz, size, every, stated):
    truth = (np.arange(12)[:, None] * every + np.arange(size) / rate_hz).ravel()
    result = cut_file(millis(truth), truth, size / rate_hz, rate_hz=rate_hz if stated else None)
    assert (result.rate_hz, result.gaps, result.left_out, result.warned) == (pytest.approx(rate_hz), 11, {}, "")
    assert_allclose(result.values.ravel(), truth, atol=2e-3)
    assert_allclose(result.times - EPOCH, truth[::size], atol=0.1 / rate_hz)


def test_bursts_that_share_one_stamp_take_the_users_rate(cut_file):
    truth = (np.arange(40)[:, None] * 300 + np.arange(20) / 20).ravel()
    assert_allclose(cut_file(millis(truth // 300 * 300), truth, 1, rate_hz=20).times - EPOCH, truth[::20])


@pytest.mark.parametrize(
    ("rate_hz", "size", "apart"),
    [(130, 73, 0), (200, 3, 0), (100, 100, 0), (250, 120, 3e-4), (1000, 500, 3e-4), (100, 30, 3e-3)],
    ids=["packets", "three to a stamp", "whole seconds", "usb", "fast usb", "serial"],
)
def test_a_packet_is_spread_out_up_to_the_next(cut_file, rate_hz, size, apart):
    rows = np.arange(-(-21 * rate_hz // size) * size)
    result = cut_file(millis(rows // size * size / rate_hz + rows % size * apart), rows / rate_hz)
    assert_unbroken(result, rate_hz, 10)


def test_only_a_packets_first_row_needs_a_stamp(cut_file):
    truth = np.arange(2628) / 130
    stamps = ["" if row % 73 else stamp for row, stamp in enumerate(millis(truth))]
    assert_unbroken(cut_file(stamps, truth), 130, 10)


@pytest.mark.parametrize("first", [30, 70, 99])
def test_whole_second_stamps_may_begin_within_a_second(cut_file, first):
    truth = np.arange(first, first + 2000) / 100
    result = cut_file(EPOCH + truth.astype(int), truth)
    assert_allclose(result.values.ravel(), truth, atol=1e-6)
    assert_allclose(result.times - EPOCH, truth[::200], atol=1e-3)


def test_a_lost_packet_is_a_gap_but_a_late_one_is_not(cut_file):
    rows = np.arange(6000)
    stamps = rows // 50 / 2
    stamps[1000:1400] = stamps[1400] - 0.01
    stamps[3000:3050] += 0.4
    assert_unbroken(cut_file(millis(stamps), rows / 100), 100, 30, within=1)
    kept = rows // 50 != 100
    result = cut_file(millis(stamps[kept]), rows[kept] / 100)
    assert (result.gaps, result.starts[24:26]) == (1, [48, 50.5])


@pytest.mark.parametrize(("slow_hz", "fast_seconds"), [(5, 40), (25, 60), (12.5, 600)])
@pytest.mark.parametrize("jitter", [0, 0.002])
def test_a_slower_run_is_kept_and_marked_with_its_rate(cut_file, slow_hz, fast_seconds, jitter):
    parts = [(0, fast_seconds, 50), (fast_seconds, 60, slow_hz), (fast_seconds + 60, 20, 50)]
    truth = np.concatenate([start + np.arange(seconds * rate) / rate for start, seconds, rate in parts])
    noise = np.r_[0, np.random.default_rng(0).uniform(-jitter, jitter, len(truth) - 1)]
    result = cut_file(millis(truth + noise), truth, 4)
    rates = Counter(each.source_rate_hz for each in result.windows)
    assert result.rate_hz == pytest.approx(50, rel=1e-3)
    assert rates == {None: pytest.approx(fast_seconds / 4 + 5, abs=2 * bool(jitter)), slow_hz: 15}
    assert_allclose(result.values.mean(axis=1), result.times - EPOCH + 2, atol=0.15)
    assert f"its rate changes from 50 to {slow_hz} Hz" in result.warned


def test_a_faster_run_is_resampled(cut_file):
    truth = np.r_[np.arange(3000) / 5, 600 + np.arange(2000) / 50]
    result = cut_file(millis(truth), truth, 4)
    assert (result.rate_hz, result.starts) == (5, list(range(0, 640, 4)))
    assert "its rate changes from 5 to 50 Hz" in result.warned


def test_a_slow_crystal_keeps_its_times(cut_file):
    truth = np.arange(3000) / 49.6
    result = cut_file(millis(truth), truth)
    assert result.rate_hz == pytest.approx(49.6, rel=1e-3)
    assert_allclose(result.values[:, 0], np.arange(0, 60, 2), atol=3e-3)
    assert_allclose(result.times - EPOCH, np.arange(0, 60, 2), atol=1e-3)


def test_idle_sleep_is_a_gap(cut_file):
    truth = np.r_[0:600, 18_600:19_200] / 30
    result = cut_file(millis(truth), truth)
    assert (result.starts, result.left_out) == ([*range(0, 20, 2), *range(620, 640, 2)], {})


def in_blocks(stamps, values, edges=()):
    def blocks():
        ranges = pairwise(sorted({0, *edges, len(stamps)}))
        return Timeline(50, []).timed(Block(values[None, a:b], stamps[a:b]) for a, b in ranges)

    return Recording(Path("a.csv"), "sensor", ("x",), ("",), 50.0, blocks)


@pytest.mark.parametrize("hop", [0.5, 2, 3])
def test_every_second_is_in_a_window_or_left_out_for_one_cause(hop):
    stamps = np.r_[np.r_[0:530, 1000:1040, 2000:2450] / 50, 100 + np.arange(50) * 2.0]
    values = np.where((stamps > 42.3) & (stamps < 42.6), np.nan, stamps)
    result = cut(in_blocks(stamps, values), hop_seconds=hop)
    stored = len({round(start * 50) + each for start in result.starts for each in range(100)}) / 50
    assert stored + sum(result.left_out.values()) == pytest.approx(1020 / 50 + 100)
    assert (result.left_out[cutting.SHORT_RUN], result.left_out[cutting.TOO_SLOW]) == (0.8, 100)
    if hop == 2:
        assert (result.left_out[cutting.TAIL], result.left_out[cutting.TOO_MUCH_MISSING]) == (1.6, 2)


def test_the_run_that_is_padded_is_not_left_out():
    stamps = np.r_[0:20, 500:560] / 50
    result = cut(in_blocks(stamps, stamps))
    assert (result.starts, result.left_out) == ([10], {cutting.SHORT_RUN: pytest.approx(0.4)})


@given(st.lists(st.integers(1, 1999)), st.integers(1, 300))
def test_runs_do_not_depend_on_the_blocks(edges, size):
    rows = np.arange(400)
    parts = [rows / 50, 8 + rows / 5, 88 + rows / 50, 100 + rows // 40 * 0.8 + rows % 40 * 0.006, 50 + rows // 10 / 5]
    stamps = np.concatenate(parts)
    stamps[100], stamps[200], stamps[1700:1760] = 0, 900, stamps[1760]
    values = np.sin(np.arange(2000.0))
    whole, split = (cut(in_blocks(stamps, values, each)) for each in ((), [*edges, *range(size, 2000, size)]))
    assert (split.starts, split.left_out, len(whole.starts)) == (whole.starts, whole.left_out, 56)
    assert_allclose(split.values, whole.values, atol=1e-6)
