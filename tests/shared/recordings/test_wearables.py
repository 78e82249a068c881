"""Axivity's, ActiGraph's and GENEActiv's own formats, in files that are built here by their makers' descriptions."""

import io
import struct
from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import xor
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mixres_shared.errors import MixresError

START = datetime(2024, 2, 29, 23, 59, 50)
WALL = START.replace(tzinfo=UTC).timestamp()
COUNTS = np.random.default_rng(0).integers(-512, 512, (90_000, 6))


def cwa_sector(sequence, seconds, counts, packed=True, exponent=0):
    """A sector of a sensor that is set to 100 Hz, whose first sample was taken `seconds` after START."""
    at = START + timedelta(seconds=seconds)
    stamp = (at.year - 2000) << 26 | at.month << 22 | at.day << 17 | at.hour << 12 | at.minute << 6 | at.second
    fraction = at.microsecond * 32768 // 10**6
    if packed:
        layout, scales = 0x30, 0
        samples = (((counts & 0x3FF) << [0, 10, 20]).sum(axis=1) | exponent << 30).astype("<u4")
    else:  # 1/2048 g for each count, and a gyroscope of 250 deg/s.
        layout, scales, samples = counts.shape[1] << 4 | 2, 3 << 13 | 5 << 10, counts.astype("<i2")
    fields = (0x8000 | fraction, 1, sequence, stamp, scales, 0x4A, layout, -(fraction * 100 >> 15), len(counts))
    body = struct.pack("<2sHHIIIH4xBBhH480s", b"AX", 508, *fields, samples.tobytes())
    return body + struct.pack("<H", -sum(struct.unpack("<255H", body)) % 65536)


def cwa(sectors):
    return b"MD\xfc\x03".ljust(1024, b"\xff") + b"".join(sectors)


@pytest.mark.parametrize(("true_hz", "rate_hz"), [(99, 100), (95, 95)])
def test_an_ax3_is_in_g_at_the_times_of_its_own_oscillator(read, true_hz, rate_hz):
    sectors = [cwa_sector(k, 120 * k / true_hz, COUNTS[120 * k :][:120, :3], exponent=2) for k in range(700)]
    result = read(cwa(sectors), timezone="+02:00")
    assert (result.channels, result.units, result.rate_hz) == (("x", "y", "z"), ("g",) * 3, rate_hz)
    assert_array_equal(result.samples, COUNTS[:84_000, :3].T * 4 / 256)
    assert_allclose(result.times, np.arange(84_000) / true_hz, atol=1e-4)
    assert result.start_time == pytest.approx(WALL - 7200, abs=1e-4)
    assert len(result.block_sizes) > 1


def test_an_ax6_has_its_gyroscope_after_its_accelerometer_and_no_time_without_a_zone(read):
    result = read(cwa([cwa_sector(0, 0, COUNTS[:40], packed=False), cwa_sector(1, 0.4, COUNTS[40:65], packed=False)]))
    assert_array_equal(result.samples, np.vstack([COUNTS[:65, 3:].T / 2048, COUNTS[:65, :3].T * 250 / 32768]))
    assert (result.units[3:], result.start_time) == (("deg/s",) * 3, None)
    assert "give --timezone" in result.warned


def test_a_damaged_sector_and_a_pause_are_gaps_in_a_cwa(read):
    sectors = [cwa_sector(k, 1.2 * k + 60 * (k > 3), COUNTS[120 * k :][:120, :3]) for k in range(6)]
    sectors[1] = sectors[1][:100] + b"??" + sectors[1][102:]
    result = read(cwa(sectors) + b"AX")
    kept = np.r_[0:120, 240:720]
    assert_array_equal(result.samples, COUNTS[kept, :3].T / 256)
    assert_allclose(result.times, kept / 100 + 60 * (kept >= 480), atol=1e-4)
    assert "damaged" in result.warned
    assert "cut short" in result.warned


def gt3x_record(kind, second, payload):
    body = struct.pack("<BBIH", 0x1E, kind, int(WALL) + second, len(payload)) + payload
    return body + bytes([reduce(xor, body) ^ 0xFF])


def twelve_bits(numbers):
    return "".join(f"{each & 0xFFF:03X}" for each in numbers)


def gt3x_activity(kind, second, counts):
    digits = twelve_bits(counts[:, [1, 0, 2]].ravel().tolist())
    payload = counts.astype("<i2").tobytes() if kind else bytes.fromhex(digits + "0" * (len(digits) % 2))
    return gt3x_record(kind, second, payload)


def gt3x(records, info="Serial Number: NEO1\r\nSample Rate: 25\r\nTimeZone: 05:30:00\r\n"):
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        archive.writestr("info.txt", info)
        archive.writestr("log.bin", b"".join(records))
    return file.getvalue()


@pytest.mark.parametrize("kind", [0x00, 0x1A])
def test_a_gt3x_is_in_g_in_its_zone_with_a_gap_for_idle_sleep(read, kind):
    seconds = [*range(600), *range(900, 910)]
    records = [gt3x_activity(kind, second, COUNTS[25 * k :][:25, :3]) for k, second in enumerate(seconds)]
    result = read(gt3x([gt3x_record(2, -9, b"\1\2"), *records, gt3x_record(0, 911, b"Z"), bytes(99)]))
    assert (result.channels, result.units, result.rate_hz) == (("x", "y", "z"), ("g",) * 3, 25)
    assert_array_equal(result.samples, COUNTS[: 25 * 610, :3].T / 341)
    assert_allclose(result.times, np.add.outer(seconds, np.arange(25) / 25).ravel())
    assert (result.start_time, len(result.warnings)) == (WALL - 5.5 * 3600, 1)
    assert "idle sleep" in result.warned


def test_a_gt3x_is_read_on_after_a_damaged_record_and_keeps_its_own_zone(read):
    records = [gt3x_activity(0, k, COUNTS[30 * k :][:30, :3]) for k in range(3)]
    info = "Sample Rate: 30\nAcceleration Scale: 256,0\nTimeZone: -05:00:00"
    result = read(gt3x([records[0], records[1][:-20], records[2]], info), timezone="UTC")
    assert_array_equal(result.samples, COUNTS[np.r_[0:30, 60:90], :3].T / 256)
    assert result.start_time == WALL + 5 * 3600
    assert "damaged" in result.warned
    assert "ignored --timezone UTC" in result.warned


def geneactiv_page(seconds, counts):
    at = START + timedelta(seconds=seconds)
    digits = "".join(twelve_bits([*row, 0x7FE]) for row in counts.tolist())
    return (
        f"Recorded Data\r\nPage Time:{at:%Y-%m-%d %H:%M:%S}:{at.microsecond // 1000:03}\r\nUnassigned:\r\n{digits}\r\n"
    )


def geneactiv(pages, rate="50,0"):
    calibration = "".join(f"{axis} gain:25000\r\n{axis} offset:{50 * k - 50}\r\n" for k, axis in enumerate("xyz"))
    header = f"Device Identity\r\nMeasurement Frequency:{rate} Hz\r\nTime Zone:GMT -03:30\r\n{calibration}\r\n"
    return header + "".join(pages)


def test_a_geneactiv_file_is_calibrated_in_its_zone_and_read_as_far_as_it_is_sound(read):
    pages = [geneactiv_page(0.5 + 6 * k, 4 * COUNTS[300 * k :][:300, :3]) for k in range(4)]
    result = read(geneactiv([pages[0], pages[1][:200] + pages[1][205:], pages[2], pages[3][: -2 - 12 * 100 + 5]]))
    kept = np.r_[0:300, 600:1100]
    assert (result.units, result.rate_hz, result.start_time) == (("g",) * 3, 50, WALL + 0.5 + 3.5 * 3600)
    assert_allclose(result.samples, ((400 * COUNTS[kept, :3] - [-50, 0, 50]) / 25000).T)
    assert_allclose(result.times, kept / 50)
    assert "damaged or cut short" in result.warned


@pytest.mark.parametrize("content", [cwa([]), gt3x([gt3x_record(2, 0, b"\1\2")]), geneactiv([])], ids=range(3))
def test_a_wearable_that_recorded_nothing_says_so(read, content):
    with pytest.raises(MixresError, match=r"holds no (raw )?samples"):
        read(content)
