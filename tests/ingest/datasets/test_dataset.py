from collections import Counter

import duckdb
import numpy as np
import pytest

from making import batch, sensor, stored_values
from mixres_ingest import MixresError, Selection
from running import refusal, run_json

NOON = 1706702400  # 2024-01-31 12:00 UTC


@pytest.fixture
def filled(deliver):
    deliver(batch(0, subject="ann", label="walk", at=NOON), batch(1, subject="ann", label="sit", at=NOON))
    deliver(batch(2, first=0, subject="ann", resolution="full", at=NOON, count=1))
    deliver(batch(0, recording=2, subject="bo", label="walk", resolution="pool:mean/8"), device="other")


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, "fwwwwwppp"),
        ({"devices": ["other"]}, "ppp"),
        ({"subjects": ["ann"], "labels": ["walk"]}, "fww"),
        ({"resolutions": ["wavelet:db2/2"]}, "wwwwww"),
        ({"since": "2024-01-31T13:00:01+01:00", "until": "2024-01-31T12:00:06Z"}, "ww"),
    ],
)
def test_a_selection_takes_each_window_once_at_its_best(fleet, filled, selection, expected):
    dataset = fleet.dataset(selection=Selection(**selection))
    assert "".join(window.resolution[0] for window in dataset.windows) == expected
    assert sorted(index for index, _ in dataset.values()) == list(range(len(expected)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": Selection(subjects=["anne"])}, "There are ann, bo"),
        ({"selection": Selection(subjects=["bo"], labels=["sit"])}, "No window fits"),
        ({"selection": Selection(since="2024-01-31 12:00")}, "with its zone"),
        ({"version": "99.0"}, "Its latest is 4.3"),
    ],
)
def test_a_selection_that_takes_nothing_says_why(fleet, filled, options, message):
    with pytest.raises(MixresError, match=message):
        fleet.dataset(**options)


def test_status_shows_windows_and_bytes_by_label_resolution_and_device(fleet, filled):
    report = run_json("ingest", "status", "--fleet", fleet.folder)
    (stream,) = report["streams"]
    assert {label: share["windows"] for label, share in stream["labels"].items()} == {"sit": 3, "walk": 6}
    for shares in (stream["labels"].values(), stream["resolutions"].values(), report["devices"]):
        assert sum(share["wire_bytes"] for share in shares) == report["wire_bytes"]
    assert report["raw_bytes"] == 9 * 128 * 3 * 2
    assert report["stored_bytes"] == sum(path.stat().st_size for path in fleet.folder.glob("store/summaries/part-*"))


def test_duckdb_reads_an_export_with_no_code_of_ours(tmp_path, fleet, deliver):
    deliver(batch(0, stream=sensor(channels=("x", "Time")), label="walk", at=NOON, fields={"take": "7"}))
    out = tmp_path / "out.parquet"
    assert run_json("ingest", "export", out, "--label", "walk", "--fleet", fleet.folder)["windows"] == 3
    query = "SELECT label, epoch(time), fields ->> 'take', x, channel_Time FROM read_parquet(?) ORDER BY start"
    rows = duckdb.connect(config={"autoinstall_known_extensions": False}).execute(query, [str(out)]).fetchall()
    assert rows[1][:3] == ("walk", pytest.approx(NOON + 2.56), "7")
    assert np.array_equal([row[3:] for row in rows], stored_values(fleet))
    assert "exists" in refusal("ingest", "export", out, "--fleet", fleet.folder)


@pytest.mark.parametrize(
    ("finer", "coarser"), [("dct1.2", "dct5"), ("bits16", "bits2"), ("bits8", "step0.5"), ("step0.001", "bits8")]
)
def test_the_best_copy_has_the_finer_quantiser_whichever_came_last(fleet, deliver, finer, coarser):
    deliver(batch(0, resolution=f"wavelet:db2/2@{finer}"), batch(1, first=0, resolution=f"wavelet:db2/2@{coarser}"))
    assert {each.resolution for each in fleet.dataset().windows} == {f"wavelet:db2/2@{finer}"}


def test_two_devices_that_send_one_file_are_two_wearers(fleet, deliver):
    deliver(batch(0, label="walk"), device="left")
    deliver(batch(0, epoch="f" * 16, label="sit"), device="right")
    assert Counter((each.subject, each.label) for each in fleet.dataset().windows) == {
        ("left", "walk"): 3,
        ("right", "sit"): 3,
    }


def test_a_sample_is_repeatable_keeps_rare_labels_and_decodes_only_what_is_asked(fleet, deliver):
    stream = sensor(length=16, channels=("x",))
    deliver(
        batch(0, count=8000, label="common", stream=stream), batch(1, count=5, recording=2, label="rare", stream=stream)
    )
    sample = fleet.dataset().sample(1000)
    counts = Counter(each.label for each in sample.windows)
    assert (counts["rare"], 800 < counts["common"] < 1200, len(sample)) == (5, True, counts.total())
    assert sample.table == fleet.dataset().sample(1000).table
    assert [index for index, _ in sample.values([3, 700])] == [3, 700]
