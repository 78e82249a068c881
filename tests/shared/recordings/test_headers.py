"""What the lines above a table state: its start, the order of its dates, its epochs, and other tables."""

from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SIGNAL = np.round(np.random.default_rng(0).normal(0, 1, (3, 60)), 3)
ROWS = "".join(f"{x},{y},{z}\n" for x, y, z in SIGNAL.T)


def utc(text):
    return pytest.approx(datetime.fromisoformat(text + "Z").timestamp(), abs=1e-3)


def actilife(order, date, rate=" at 40 Hz", epoch="00:00:00", mode=12):
    return (
        f"---- Data File Created By ActiGraph ActiLife v6.11 date format {order}{rate} Filter Normal ----\n"
        f"Serial Number: TAS1\nStart Time 07:15:00\nStart Date {date}\nEpoch Period (hh:mm:ss) {epoch}\n"
        f"Download Time 18:00:00\nDownload Date {date}\nCurrent Battery Voltage: 3.9  Mode = {mode}\n--------\n"
    )


@pytest.mark.parametrize(
    ("order", "date"),
    [("M/d/yyyy", "7/1/2023"), ("dd/MM/yyyy", "01/07/2023"), ("dd.MM.yyyy", "01.07.2023"), ("yy-MM-dd", "23-07-01")],
)
def test_actilifes_dates_are_read_in_the_order_that_it_states(read, order, date):
    result = read(actilife(order, date) + "X,Y,Z\n" + ROWS, timezone="Europe/London")
    assert (result.rate_hz, result.start_time, result.warnings) == (40, utc("2023-07-01T06:15:00"), [])
    stamped = "".join(f"{date} 08:00:{at / 40:06.3f},{row}\n" for at, row in enumerate(ROWS.split()))
    result = read(actilife(order, date) + "Timestamp,X,Y,Z\n" + stamped, timezone="Europe/London")
    assert result.start_time == utc("2023-07-01T07:00:00")


@pytest.mark.parametrize(
    "header",
    [
        '# {"d": {"date": "2023-7-1", "sync interval": 2, "time": "6:15:0.5"}}',
        "Date of Birth,1980-02-03\nRecorded Date,2023-07-01 08:15:00.5 +0200",
        "# start_time: 2023-07-01T06:15:00.500Z\n# end_time: 2023-07-01T07:00:00Z",
        "Export date,2023-08-01,,\nRecording start,2023-07-01,06:15:00.5,",
        "Date: 1 July 2023\nTime: 6:15:00.5 AM",
        "Started at Jul 1, 2023 06:15:00.5",
        "Startzeit;01.07.2023 06:15:00,5",
        "% Start (Unix ms) = 1688192100500",
    ],
)
def test_a_start_that_a_header_plainly_states_is_read(read, header):
    assert read(f"{header}\nx,y,z\n{ROWS}", rate_hz=10, timezone="UTC").start_time == utc("2023-07-01T06:15:00.5")


def test_a_header_gives_the_day_of_clock_times_and_may_give_the_zone(read):
    rows = "".join(f"10:00:{at:02},{at % 7}\n" for at in range(5, 30))
    assert read("Date,2023-07-01\nTime zone,GMT +02\ntime,x\n" + rows).start_time == utc("2023-07-01T08:00:05")


@pytest.mark.parametrize(
    ("header", "zone", "warning"),
    [
        ("Start: 2023-07-01 06:15", None, "--timezone"),
        ("Start: 07/01/2023 06:15", "UTC", "day first or month first"),
        ("Download time: 2023-07-01 06:15", "UTC", ""),
    ],
)
def test_a_start_that_is_not_settled_gives_no_time(read, header, zone, warning):
    result = read(f"{header}\nx,y,z\n{ROWS}", rate_hz=10, timezone=zone)
    assert result.start_time is None
    assert warning in result.warned


def test_epoch_counts_have_the_rate_of_their_period_and_keep_their_zeros(read):
    header = actilife("M/d/yyyy", "7/1/2023", rate="", epoch="00:01:00", mode=13)
    result = read(header + "0,0,0,0\n" * 30 + "512,80,33,4\n" + "0,0,0,0\n" * 30)
    assert (result.rate_hz, result.channels) == (1 / 60, ("Axis1", "Axis2", "Axis3", "Steps"))
    assert result.samples.sum(axis=1).tolist() == [512, 80, 33, 4]


@pytest.mark.parametrize("mark", ".,")
def test_apples_ecg_is_one_channel_with_either_decimal_mark(read, mark):
    values = np.arange(11, 300, 10) / 10
    rows = "".join(f"{value}\n".replace(".", mark) for value in values)
    result = read("Name,Ann\nSample Rate,512 hertz\n\nLead,Lead I\nUnit,µV\n\n" + rows)
    assert (result.channels, result.units, result.rate_hz) == (("Lead I",), ("µV",), 512)
    assert_allclose(result.samples, [values])


@pytest.mark.parametrize(("statistics", "epochs", "padding"), [(3, 100, ""), (150, 3000, ",,"), (30, 10, "")])
def test_a_table_of_statistics_above_the_samples_is_skipped(read, statistics, epochs, padding):
    counts = np.arange(epochs) * 37 % 300 * (np.arange(epochs) > 2500)
    text = "Actiware Export File\n\nInterval Type,Interval#,Start Date,Start Time,Duration,Total\n"
    text += "".join(f"REST,{at},21/03/2023,22:00:00,480,{at * 7}\n" for at in range(statistics))
    text += f"\n--- Epochs ---\nLine,Date,Time,Activity{padding}\n\n"
    for at, count in enumerate(counts):
        text += f"{at + 1},21/03/2023,{at // 240:02}:{at // 4 % 60:02}:{at % 4 * 15:02},{count}{padding}\n"
    result = read(text, timezone="UTC")
    assert (result.channels, result.labels, result.start_time) == (("Activity",), None, utc("2023-03-21T00:00:00"))
    assert_array_equal(result.samples, [counts])
    assert "above the samples" in result.warned


def test_tenths_under_one_name_are_one_channel(read):
    values = np.arange(601, 700) / 10
    result = read("Sample Rate,4 Hz\npulse\n" + "".join(f"{value}\n".replace(".", ",") for value in values))
    assert_allclose(result.samples, [values])


def test_a_dash_in_the_row_of_units_leaves_the_unit_in_a_name(read):
    assert read("x (g),y (g),z\n-,-,mg\n" + ROWS, rate_hz=10).units == ("g", "g", "mg")
