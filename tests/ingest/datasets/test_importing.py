import numpy as np
import pytest
from PIL import Image

from making import WEARERS_PATTERN, stored_values, write_csv, write_wearers
from mixres_ingest import MixresError, import_recordings
from running import refusal, run, run_json


@pytest.fixture
def add(tmp_path, fleet):
    data = write_wearers(tmp_path / "data", wearers=3, bouts=2)
    return lambda **options: import_recordings(fleet, data, **{"pattern": WEARERS_PATTERN, "rate_hz": 50} | options)


def test_full_resolution_gives_back_every_digit_with_the_fields_of_the_path(tmp_path, fleet, add):
    add(full="subject=2")
    dataset = fleet.dataset()
    values = dict(dataset.values())
    walking = [index for index, each in enumerate(dataset.windows) if each.label == "walking"]
    expected = np.loadtxt(tmp_path / "data/2/walking_1.csv", delimiter=",", skiprows=1).T
    assert np.array_equal(np.hstack([values[index] for index in walking]).round(4), expected)
    assert {(dataset.windows[each].subject, dataset.windows[each].fields["bout"]) for each in walking} == {("2", "1")}


def test_importing_again_adds_only_what_is_new(fleet, add):
    add(full="subject=1")
    result = add()
    assert (result.windows, result.already_stored, fleet.status()["summaries"]) == (48, 24, 72)


def test_a_window_at_two_resolutions_counts_once_at_its_best_and_a_version_stays_as_it_was(fleet, add):
    add(resolution="pool:mean/4")
    before = fleet.dataset().version
    add(full="subject=1")
    assert sorted(each.resolution for each in fleet.dataset().windows) == ["full"] * 24 + ["pool:mean/4@bits4"] * 48
    assert {each.resolution for each in fleet.dataset(version=before).windows} == {"pool:mean/4@bits4"}


def test_the_test_pick_marks_windows_as_held_out(fleet, add):
    add(test="subject=3")
    assert {(each.subject, each.held_out) for each in fleet.dataset().windows} == {
        ("1", False),
        ("2", False),
        ("3", True),
    }


def test_another_window_length_is_not_mixed_into_a_stream(fleet, add):
    add()
    with pytest.raises(MixresError, match="name a new --stream"):
        add(window_seconds=1, full="subject=1")
    add(window_seconds=1, stream="short")
    with pytest.raises(MixresError, match="several streams"):
        fleet.dataset()


def test_images_of_any_size_become_one_stream(tmp_path, fleet):
    for name, size in (("a", 16), ("b", 16), ("c", 40)):
        Image.new("RGB", (size, size), (255, ord(name), 0)).save(tmp_path / f"{name}.png")
    import_recordings(fleet, tmp_path, pattern="{label}.png", resolution="wavelet:db2/1")
    assert [values.shape for _, values in fleet.dataset().values()] == [(3, 8, 8)] * 3


def test_the_commands_import_and_show_devices_windows_labels_and_resolutions(tmp_path):
    write_wearers(tmp_path / "data", wearers=1, bouts=2)
    run_json("ingest", "import", "data", "--pattern", WEARERS_PATTERN, "--rate", 50, cwd=tmp_path)
    lines = [line.split() for line in run("ingest", "status", cwd=tmp_path).stdout.splitlines()]
    for row in (["(imported)", "24", "0", "0", "0", "0"], ["full", "24", "0"], ["walking", "12", "0"]):
        assert row in lines


def test_a_file_without_a_rate_names_the_flag(tmp_path):
    assert "--rate" in refusal("ingest", "import", write_csv(tmp_path / "a.csv", np.eye(3)), cwd=tmp_path)


def test_corrected_options_replace_the_misread_windows_and_an_old_version_keeps_them(fleet, add):
    add(rate_hz=100, test="subject=3")
    before = fleet.dataset().version
    assert (add().replaced, add().windows) == (72, 0)
    dataset = fleet.dataset()
    assert (dataset.stream.rate_hz, len(dataset), fleet.dataset(version=before).stream.rate_hz) == (50, 72, 100)
    assert {each.subject for each in dataset.windows if each.held_out} == {"3"}
    assert None not in {each.label for each in dataset.windows}


def test_one_file_that_was_misread_is_replaced_within_its_stream(tmp_path, fleet, add):
    add()
    path = write_csv(tmp_path / "late.csv", np.random.default_rng(0).normal(size=(3, 512)))
    assert import_recordings(fleet, path, rate_hz=25).windows == 8
    assert import_recordings(fleet, path, rate_hz=50).replaced == 8
    assert (len(fleet.dataset()), fleet.status()["windows"]) == (76, 76)


def test_a_file_that_grows_stays_one_recording(tmp_path, fleet):
    samples = np.random.default_rng(0).normal(size=(3, 640)).round(3)
    added = [
        import_recordings(fleet, write_csv(tmp_path / "log.csv", samples[:, :length]), rate_hz=50).windows
        for length in (100, 384, 640, 384)
    ]
    assert (added, len({each.recording for each in fleet.dataset().windows})) == ([1, 3, 2, 0], 1)
    np.testing.assert_allclose(np.hstack(stored_values(fleet)), samples)


def test_corrected_labels_replace_the_old_ones_and_store_no_signal_again(tmp_path, fleet):
    path, labels = (
        write_csv(tmp_path / "a.csv", np.random.default_rng(0).normal(size=(3, 384))),
        tmp_path / "labels.txt",
    )
    results = []
    for text in ("0,7.68,walk", "2.56,5.12,sit", "2.56,5.12,sit"):
        labels.write_text(f"start,end,label\n{text}\n")
        result = import_recordings(fleet, path, rate_hz=50, labels=str(labels))
        results.append((result.windows, result.annotations, [each.label for each in fleet.dataset().windows]))
    assert results == [(3, 1, ["walk"] * 3), (0, 1, [None, "sit", None]), (0, 0, [None, "sit", None])]


def test_the_stream_knows_its_hop(fleet, add):
    assert (add(hop_seconds=1.28).windows, fleet.dataset().stream.hop, add().windows) == (6 * 23, 64, 0)


def test_a_correction_can_be_taken_back_and_a_path_s_fields_are_corrected_too(tmp_path, fleet):
    samples, found = np.random.default_rng(0).normal(size=(3, 128)), []
    for name, resolution in (("p1_3", "full"), ("p2_3", "pool:mean/8"), ("p1_3", "full"), ("p1_4", "pool:mean/8")):
        path = write_csv(tmp_path / f"{name}.csv", samples)
        import_recordings(fleet, path, pattern="{subject}_{take}.csv", rate_hz=50, resolution=resolution)
        found += [f"{each.subject}_{each.fields['take']}" for each in fleet.dataset().windows]
    assert found == ["p1_3", "p2_3", "p1_3", "p1_4"]


def test_a_window_of_one_sample_does_not_take_its_neighbours_label(tmp_path, fleet):
    (tmp_path / "a.csv").write_text("x,label\n1,a\n2,a\n3,\n4,a\n")
    import_recordings(fleet, tmp_path / "a.csv", rate_hz=1, window_seconds=1)
    assert [each.label for each in fleet.dataset().windows] == ["a", "a", None, "a"]


def test_a_subject_column_gives_recordings_that_are_picked_and_erased_apart(tmp_path, fleet):
    values = np.random.default_rng(0).normal(size=400).round(3)
    rows = [f"{at / 20},{who},{who}s,{values[at] + rank}\n" for at in range(400) for rank, who in enumerate("abc")]
    (path := tmp_path / "tags.csv").write_text("time_s,tag,doing,x\n" + "".join(rows[:600]))
    options = {"subject_column": "tag", "label_column": "doing", "window_seconds": 5, "test": "subject=b"}
    assert import_recordings(fleet, path, full="subject=a", **options).windows == 4
    path.write_text("time_s,tag,doing,x\n" + "".join(rows))
    assert import_recordings(fleet, path, **options).windows == 8
    windows = fleet.dataset().windows
    assert {(each.subject, each.label, each.held_out) for each in windows} == {
        (who, f"{who}s", who == "b") for who in "abc"
    }
    assert len({each.recording for each in windows}) == 3
    fleet.erase(subject="a")
    assert import_recordings(fleet, path, **options).windows == 0
    assert sorted(each.subject for each in fleet.dataset().windows) == list("bbbbcccc")
