from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from making import sensor
from mixres_trainer.data.archives import pack
from mixres_trainer.data.split_record import SplitRecord
from mixres_trainer.data.windows import Windows


def windows(*places, sampled_from=None):
    """Each place is a device, a subject, a recording and a start. A window has 100 samples, and lasts 2 s."""
    rows = [
        {"device": device, "subject": subject, "recording": recording, "start": start, "time": start * 20_000}
        | {"length": 100, "label": "a", "resolution": "full", "held_out": False}
        for device, subject, recording, start in places
    ]
    return Windows(SimpleNamespace(stream=sensor(100), table=pa.Table.from_pylist(rows)), sampled_from)


@pytest.fixture
def record(tmp_path):
    def stored(given, train, earlier=None):
        (tmp_path / "split.npz").write_bytes(SplitRecord.of(given, np.array(train), ~np.array(train), earlier).pack())
        return SplitRecord.read(tmp_path / "split.npz")

    return stored


@pytest.mark.parametrize("recording", [1, -(2**63) + 5, 0x5DEECE66D1234567])
def test_another_sample_cannot_test_beside_a_trained_window_that_it_lacks(record, recording):
    first = record(windows(("wrist", "ann", recording, 1000)), [True])
    tuned = record(windows(("wrist", "ann", recording, 1100), ("pi", "bo", 9, 0)), [True, True], first)
    starts, seen = [900, 901, 1050, 1199, 1200], [False, True, True, True, False]
    same_file = windows(*(("other", "cy", recording, start) for start in starts))
    assert tuned.among(same_file, "").seen.tolist() == seen
    same_time = windows(*(("ankle", who, 7, start) for who in ("ann", "bo") for start in starts), sampled_from=99)
    assert tuned.among(same_time, "").seen.tolist() == seen + [False] * 5


def test_two_devices_windows_of_one_file_are_told_apart_but_cannot_test_each_other(record):
    given = windows(("a", "ann", 1, 0), ("a", "ann", 1, 500), ("b", "bo", 1, 0), ("b", "bo", 1, 500))
    found = record(windows(("a", "ann", 1, 0), ("a", "ann", 1, 500)), [True, False]).among(given, "")
    assert [np.flatnonzero(each).tolist() for each in (found.train, found.test, found.seen)] == [[0], [1], [0, 2]]


def test_keys_without_a_device_stand_for_whichever_devices_have_sent_the_window(record, tmp_path):
    imported = record(windows(("(imported)", "ann", 1, 0), ("(imported)", "ann", 1, 500)), [True, False])
    keys = np.array([1, 1]) + np.array([0, 500]) * 0x1E3779B97F4A7C15
    (tmp_path / "first.npz").write_bytes(pack({"train": keys[:1], "test": keys[1:]}))
    given = windows(("a", "ann", 1, 0), ("a", "ann", 1, 500), ("b", "bo", 1, 0), ("b", "bo", 1, 900))
    for each in (imported, SplitRecord.read(tmp_path / "first.npz")):
        found = each.among(given, "")
        assert [np.flatnonzero(side).tolist() for side in (found.train, found.test)] == [[0, 2], [1]]
    sample = windows(("c", "ann", 2, 0), ("c", "ann", 2, 900), ("d", "bo", 3, 0), sampled_from=99)
    first = SplitRecord.read(tmp_path / "first.npz", ["ann"], until_us=10**7)
    assert first.among(sample, "").seen.tolist() == [True, False, False]
