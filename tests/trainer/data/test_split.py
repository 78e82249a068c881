from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from making import sensor
from mixres_ingest import MixresError
from mixres_trainer import Arrays
from mixres_trainer.data.split import Split, fold_windows, split_windows
from mixres_trainer.data.windows import Windows


def windows(subjects, takes=6, count=4, **changes):
    """Each take is one recording, of windows of 2 s that overlap by half."""
    rows = [
        {"device": "pi", "recording": 100 * who + take, "start": 50 * at, "length": 100, "subject": str(who)}
        | {"label": "ab"[take % 2], "fields": f'{{"take": "{take}"}}', "resolution": "full", "held_out": False}
        | {"time": (1000 * take + at) * 10**6}
        for who in range(subjects)
        for take in range(takes)
        for at in range(count)
    ]
    rows = [row | {name: change(row) for name, change in changes.items()} for row in rows]
    return Windows(SimpleNamespace(stream=sensor(100), table=pa.Table.from_pylist(rows)))


def sides(given, split, column):
    return [set(given.source.table[column].filter(side).to_pylist()) for side in (split.train, split.test)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("subjects", "column"), [(10, "subject"), (2, "recording")])
def test_subjects_are_kept_apart_or_else_recordings(subjects, column, seed):
    given = windows(subjects)
    split = split_windows(given, test=None, seed=seed)
    train, test = sides(given, split, column)
    assert len(test) == 2
    assert not train & test
    assert (split.train | split.test).all()
    assert sides(given, split, "label") == [{"a", "b"}] * 2


def test_a_lone_recording_is_cut_in_time_and_no_sample_is_on_both_sides():
    given = windows(1, takes=1, count=20, label=lambda row: "ab"[row["start"] >= 500])
    split = split_windows(given, test=None, seed=0)
    assert np.flatnonzero(split.test).tolist() == [8, 9, 18, 19]
    assert np.flatnonzero(~split.train & ~split.test).tolist() == [7, 10, 17]


def test_a_second_copy_of_a_test_recordings_time_does_not_train():
    given = windows(1, time=lambda row: row["time"] % (4000 * 10**6))  # take 4 repeats take 0
    assert sides(given, split_windows(given, test="take=0", seed=0), "recording") == [{1, 2, 3, 5}, {0}]


@pytest.mark.parametrize("devices", [2, 6])
def test_devices_that_one_subject_wore_together_do_not_test_each_other(devices):
    given = windows(
        1,
        takes=devices,
        count=40,
        device=lambda row: f"pi-{row['recording']}",
        label=lambda row: "ab"[row["start"] >= 1000],
        time=lambda row: row["start"] * 20_000,
    )
    train, test = sides(given, split_windows(given, test=None, seed=0), "start")
    assert {each // 50 for each in test} == {*range(16, 20), *range(36, 40)}
    assert {each // 50 for each in train} == {*range(15), *range(21, 35)}


def test_one_device_whose_clock_starts_anew_with_each_recording_still_trains():
    given = windows(1, time=lambda row: row["start"] * 20_000)
    split = split_windows(given, test=None, seed=0)
    assert (split.train.sum(), split.test.sum()) == (16, 8)


@pytest.mark.parametrize("bouts", [2, 10])
def test_sliding_windows_given_as_arrays_share_no_sample_across_the_split(bouts):
    signals = np.random.default_rng(0).normal(size=(bouts, 2, 32 + 19 * 8))
    cut = [signal[:, at : at + 32] for signal in signals for at in range(0, 160, 8)]
    labels = np.arange(len(cut)) // 20 % 2
    given = Windows(Arrays(cut, labels, rate_hz=32))
    split = split_windows(given, test=None, seed=0)
    assert (split.train.sum(), split.test.sum()) == {2: (26, 8), 10: (160, 40)}[bouts]
    assert not np.intersect1d(np.array(cut)[split.train], np.array(cut)[split.test]).size
    assert Windows(Arrays(cut[::5], labels[::5], rate_hz=32)).keys.tolist() == given.keys[::5].tolist()


def test_what_was_imported_as_held_out_never_trains_whatever_the_test_pick():
    given = windows(3, held_out=lambda row: row["subject"] == "0")
    assert sides(given, split_windows(given, test="subject=1", seed=0), "subject") == [{"2"}, {"1"}]


def test_holding_everything_out_is_refused():
    with pytest.raises(MixresError, match="Hold out less"):
        split_windows(windows(2), test="subject=0,1", seed=0)


@pytest.mark.parametrize(("subjects", "column"), [(7, "subject"), (2, "recording")])
def test_folds_test_each_window_once_and_keep_subjects_or_recordings_apart(subjects, column):
    given = windows(subjects)
    folds = fold_windows(given, np.ones(len(given), bool), 3, seed=0)
    assert (sum(fold.test.astype(int) for fold in folds) == 1).all()
    for fold in folds:
        assert not set.intersection(*sides(given, fold, column))
        assert sides(given, fold, "label") == [{"a", "b"}] * 2
    with pytest.raises(MixresError, match="50 folds need as many"):
        fold_windows(given, np.ones(len(given), bool), 50, seed=0)


def test_a_fine_tuned_model_is_never_tested_on_what_its_start_trained_on():
    given = windows(5)
    earlier = Split(given.subject.is_in(["0", "1", "2"]), given.subject.is_in(["3"]), "subject=3")
    for test, tested in ((None, {"3"}), ("subject=2,4", {"4"})):
        assert sides(given, split_windows(given, test=test, seed=0, earlier=earlier), "subject")[1] == tested
    marked = windows(5, held_out=lambda row: row["subject"] == "4")
    grown = Split(earlier.train, earlier.test & (marked.start == 0), earlier.how)
    assert sides(marked, split_windows(marked, test=None, seed=0, earlier=grown), "subject") == [{"0", "1", "2"}, {"3"}]
    with pytest.raises(MixresError, match="has trained on all of these"):
        split_windows(given, test="subject=1", seed=0, earlier=earlier)


def test_subjects_whose_devices_sent_one_file_never_share_its_samples_across_the_split(caplog):
    shared = {"device": lambda row: f"pi-{row['subject']}", "recording": lambda row: row["recording"] % 100}
    given = windows(4, **shared)
    train, test = sides(given, split_windows(given, test=None, seed=0), "recording")
    assert (len(train), len(test), train & test) == (4, 2, set())
    with pytest.raises(MixresError, match=r"No window can train beside subject=0: .* may hold the same signal"):
        split_windows(given, test="subject=0", seed=0)
    given = windows(3, **shared | {"recording": lambda row: row["recording"] % 200})
    assert sides(given, split_windows(given, test="subject=0", seed=0), "subject") == [{"1"}, {"0"}]
    assert "left out 24 windows of other subjects" in caplog.text
