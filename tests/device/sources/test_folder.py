import numpy as np
import pytest
import soundfile

from making import write_csv
from running import run_json, wait_for

WATCH = {"type": "folder", "path": "inbox", "pattern": "{label}.*", "rate_hz": 50, "settle_seconds": 0.1}


def arrive(folder, name):
    return write_csv(folder / "inbox" / name, np.random.default_rng(list(name.encode())).normal(size=(3, 256)))


def labels(fleet):
    return [{label: share["windows"] for label, share in each["labels"].items()} for each in fleet.status()["streams"]]


def test_a_file_is_taken_only_once_it_is_complete(tmp_path, configure, agent, fleet):
    text = arrive(tmp_path, "slow.csv").read_text()
    copying = arrive(tmp_path, "renamed.csv.part")
    with (tmp_path / "inbox/slow.csv").open("w") as slow, agent(configure(WATCH)):
        slow.write(text[: len(text) * 3 // 4])
        slow.flush()
        arrive(tmp_path, "whole.csv")
        assert wait_for(lambda: labels(fleet)) == [{"whole": 2}]
        slow.write(text[len(text) * 3 // 4 :])
        slow.close()
        copying.rename(copying.with_suffix(""))
        wait_for(lambda: labels(fleet) == [{"whole": 2, "slow": 2, "renamed": 2}])
    assert len(list((tmp_path / "inbox").iterdir())) == 3


def test_a_restart_and_a_copy_send_nothing_again_and_a_bad_file_blocks_nothing(tmp_path, configure, agent, fleet):
    config = configure(WATCH)
    first = arrive(tmp_path, "a.csv")
    (tmp_path / "inbox/0.csv").write_text("not a recording")
    with agent(config) as status:
        wait_for(lambda: labels(fleet))
        assert "0.csv" in wait_for(lambda: status().streams["s"].problem)
    (tmp_path / "inbox/b.csv").write_bytes(first.read_bytes())
    arrive(tmp_path, "c.csv")
    with agent(config):
        wait_for(lambda: labels(fleet) == [{"a": 2, "c": 2}])
    assert fleet.status()["summaries"] == 4


def test_a_folder_that_is_not_mounted_yet_is_waited_for_and_labels_come_from_beside_a_file(
    tmp_path, configure, agent, fleet
):
    with agent(configure(WATCH | {"pattern": "*", "labels": "{stem}.txt"})) as status:
        assert "There is no folder" in wait_for(lambda: status().streams["s"].problem)
        arrive(tmp_path / "card", "a.csv").with_suffix(".txt").write_text("2.5\t6\twalking\n")
        (tmp_path / "card/inbox").rename(tmp_path / "inbox")
        wait_for(lambda: labels(fleet))
    assert [window.label for window in fleet.dataset().windows] == [None, "walking"]
    assert "unreadable_files" not in status().counts


def test_labels_that_come_later_are_applied_and_a_stray_file_does_not_shut_others_out(
    tmp_path, configure, agent, fleet
):
    (tmp_path / "inbox").mkdir()
    with agent(configure(WATCH | {"pattern": "*", "labels": "{stem}.txt"})):
        write_csv(tmp_path / "inbox/battery.csv", [[90, 89, 89]], ["percent"])
        wait_for(lambda: labels(fleet))
        own = arrive(tmp_path, "a.csv").with_suffix(".txt")
        wait_for(lambda: fleet.status()["windows"] == 3)
        for label in ("walking", "running"):
            own.write_text(f"0\t6\t{label}\n")
            wait_for(lambda label=label: {label: 2} in labels(fleet))
    assert fleet.status()["windows"] == 3


@pytest.mark.parametrize("name", ["log.csv", "log.wav"])
def test_a_file_that_grows_between_runs_sends_each_window_once(tmp_path, configure, agent, fleet, name):
    config, path = configure(WATCH, window_seconds=1), arrive(tmp_path, name)
    if name == "log.wav":
        soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 260), 50)
    whole = path.read_bytes()
    for size, windows in ((len(whole) // 2, 2), (len(whole), 5)):
        path.write_bytes(whole[:size])
        with agent(config):
            wait_for(lambda windows=windows: fleet.status()["windows"] >= windows)
    assert (fleet.status()["summaries"], len({each.recording for each in fleet.dataset().windows})) == (5, 1)


def tags(rows):
    values = np.random.default_rng(0).normal(size=(rows, 3)).round(3)
    lines = (f"{at / 50},{tag},{each[rank]}\n" for at, each in enumerate(values) for rank, tag in enumerate("abc"))
    return "time_s,tag,x\n" + "".join(lines)


def test_a_growing_file_of_several_subjects_sends_each_ones_windows_once(tmp_path, configure, agent, fleet):
    config = configure(WATCH | {"subject_column": "tag"}, window_seconds=1)
    (tmp_path / "inbox").mkdir()
    for rows in (100, 200):
        (tmp_path / "inbox/log.csv").write_text(tags(rows))
        with agent(config):
            wait_for(lambda rows=rows: fleet.status()["windows"] >= 3 * rows // 50)
    windows = fleet.dataset().windows
    assert sorted(each.subject for each in windows) == list("aaaabbbbcccc")
    assert (fleet.status()["summaries"], len({each.recording for each in windows})) == (12, 3)


def test_emulating_gives_each_subject_of_a_file_a_device(tmp_path, fleet, broker):
    (path := tmp_path / "tags.csv").write_text(tags(100))
    flags = ["--subject-column", "tag", "--test", "subject=b", "--window", 1]
    run_json("device", "emulate", "--data", path, *flags, "--broker", broker)
    assert {each["name"]: each["windows"] for each in fleet.status()["devices"]} == {"a": 2, "c": 2}


def test_a_files_start_comes_from_its_name(tmp_path, configure, agent, fleet):
    arrive(tmp_path, "7_20240131_130000.csv")
    with agent(configure(WATCH | {"pattern": "{subject}_{time:%Y%m%d_%H%M%S}.csv", "timezone": "Europe/Berlin"})):
        wait_for(lambda: fleet.status()["windows"])
    assert fleet.dataset().windows[0].time.isoformat() == "2024-01-31T12:00:00+00:00"
