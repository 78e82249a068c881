from datetime import datetime

import numpy as np
import pytest

from making import write_csv
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import PathPattern, find_recordings
from mixres_shared.windowing.windower import open_capture

PATTERN = "{subject}_{time:%Y%m%d_%H%M%S}.csv"
START = datetime.fromisoformat("2024-05-18T02:45:00Z").timestamp()


@pytest.fixture
def opened(tmp_path):
    def opened(name, pattern=PATTERN, timezone="Europe/Paris", own_start=0):
        path = write_csv(tmp_path / name, [own_start + np.arange(50) / 10, np.arange(50) % 7], ("time", "x"))
        (entry,) = find_recordings(path, pattern)
        return open_capture(entry, ReadOptions(timezone=timezone))

    return opened


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("POND_2_20240518_044500.csv", PATTERN),
        ("2024-05-18/a_4.45/0445.csv", "{time:%Y-%m-%d}/*/{time:%H%M}.csv"),
        ("2024/18May24 04.45AM.csv", "{time:%Y/%d%b%y %I.%M%p}.csv"),
        ("a20240517T214500-0500.csv", "a{time:%Y%m%dT%H%M%S%z}.csv"),
        ("2024139_024500000Z.csv", "{time:%Y%j_%H%M%S%f%z}.csv"),
        ("1716000300.csv", "{time:%s}.csv"),
    ],
)
def test_a_pattern_takes_the_start_from_the_path(opened, name, pattern):
    capture = opened(name, pattern)
    assert capture.recording.start_time == START
    assert capture.fields == ({"subject": "POND_2"} if pattern == PATTERN else {})


def test_a_local_time_needs_a_zone(opened):
    recording = opened("a_20240518_044500.csv", timezone=None).recording
    assert (recording.start_time, "--timezone" in recording.warnings[-1]) == (None, True)


def test_the_name_beats_the_file_with_a_warning_unless_they_agree(opened):
    assert opened("a_20240518_044500.csv", own_start=START + 0.5).recording.start_time == START + 0.5
    recording = opened("a_20240518_044500.csv", own_start=START + 3600).recording
    assert (recording.start_time, "it states 2024-05-18 03:45:00 UTC" in recording.warnings[-1]) == (START, True)


@pytest.mark.parametrize(
    ("stamp", "message"),
    [("20241027_023000", "showed twice"), ("20240331_023000", "skipped"), ("20241318_044500", "no date and time")],
)
def test_a_time_that_is_ambiguous_or_impossible_is_refused(opened, stamp, message):
    with pytest.raises(MixresError, match=message):
        opened(f"a_{stamp}.csv")


@pytest.mark.parametrize(("form", "message"), [("%H%M", "needs a year"), ("%Y%m%d%Q", "%Q"), ("%Y%m%d%M", "%H")])
def test_a_time_field_that_cannot_give_a_start_is_refused(form, message):
    with pytest.raises(MixresError, match=message):
        PathPattern(f"{{time:{form}}}.wav")


@pytest.mark.parametrize("name", ["S4_20240518_044500.csv", "2024-05-18T04.45.00 x.csv", "7_20240518024500Z.csv"])
def test_a_name_that_holds_a_start_is_pointed_out_with_a_pattern_that_works(opened, name):
    pattern = opened(name, None).recording.warnings[-1].split("'")[1]
    assert opened(name, pattern).recording.start_time == START
