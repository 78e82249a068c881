"""What the rules no longer keep goes, and nothing else changes."""

import json
import time

import pyarrow as pa
import pytest

from making import EPOCH, SENSOR, WEARERS_PATTERN, batch, summaries, write_wearers
from mixres_ingest import MixresError, import_recordings
from mixres_ingest.keeping.retention import Retention
from mixres_ingest.store.snapshot import refresh_index
from mixres_ingest.store.table import Table
from mixres_shared.wire.batch import BatchHeader, encode_batch, summary_rows
from running import run_json, serving, wait_for

DAY = 86_400


@pytest.fixture
def wait(monkeypatch):
    """Sets the clock by which rows expire to a number of days from now."""
    real = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: real() + days * DAY)


def resolutions(fleet):
    return [window.resolution.partition(":")[0] for window in fleet.dataset().windows]


def write_run(fleet, name, version, resolution):
    record = {"format": 2, "stream": "sensor", "store_version": version, "config": {"selection": {}}}
    (folder := fleet.folder / "runs" / name).mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record | {"train_windows": {resolution: 3}}))
    return str(folder)


def test_full_resolution_expires_by_its_arrival_and_its_batch_is_still_a_repeat(fleet, deliver, wait, caplog):
    deliver(batch(0, at=1, label="walk"))
    write_run(fleet, "before", fleet.dataset().version, "full")
    deliver(full := batch(1, first=0, count=5, resolution="full", at=1))
    pinned = fleet.dataset().version
    broken, _ = write_run(fleet, "full", pinned, "full"), write_run(fleet, "other", pinned, "lowpass:5@bits8")
    assert run_json("ingest", "retain", "full=30d", "--fleet", fleet.folder)["summaries"] == 0
    wait(31)
    assert fleet.retain().summaries == 0
    planned = fleet.retain(dry_run=True)
    assert (planned.summaries, planned.windows_lost, planned.runs) == (5, 2, [broken])
    assert (planned.bytes > 0, resolutions(fleet)) == (True, ["full"] * 5)
    assert fleet.retain({"full": "30d"}) == planned
    assert len(list(fleet.folder.glob("store/summaries/*.parquet"))) == 1
    assert deliver(full)[0].status == "stored"
    assert (resolutions(fleet), fleet.dataset().windows[0].label) == (["wavelet"] * 3, "walk")
    fleet.dataset(version=fleet.dataset().version)
    assert "expired" not in caplog.text
    fleet.dataset(version=pinned)
    assert "windows at full have expired" in caplog.text
    assert (fleet.retain({"full": "forever"}).rules, fleet.verify().problems) == ([], [])


def test_someone_whose_windows_have_all_expired_can_still_be_erased_from_a_backup(tmp_path, fleet, deliver, wait):
    deliver(batch(0, subject="annabel"))
    fleet.backup(tmp_path / "copy")
    wait(2)
    assert fleet.retain({"summaries": "1d"}).windows_lost == 3
    assert fleet.erase(subject="annabel").backups == [str(tmp_path / "copy")]
    assert list(tmp_path.glob("*/store/summaries/*.parquet")) == []


def test_the_narrowest_rule_wins_and_a_doubtful_one_is_refused(fleet, deliver, wait):
    deliver(batch(0), batch(1, resolution="wavelet:db2/3@bits8"), batch(2, resolution="full"))
    wait(2)

    def going(keep, **options):
        return fleet.retain(keep, dry_run=True, **options).summaries

    assert [going({name: "1d"}) for name in ("summaries", "wavelet:db2/3", "wavelet:db2/3@bits4")] == [6, 3, 0]
    assert going({"summaries": "1d", "wavelet:db2/3": "forever"}) == 3
    for keep, options in (({"full": "30"}, {}), ({"ful": "1d"}, {}), ({"full": "1d"}, {"stream": "sensr"})):
        with pytest.raises(MixresError):
            going(keep, **options)
    fleet.retain({"full": "3d"}, stream="sensor")
    assert going({"full": "1d"}) == 0


def test_imports_expire_only_if_asked_and_held_out_ones_never(tmp_path, fleet, wait):
    data = write_wearers(tmp_path / "data", wearers=2, bouts=1)
    import_recordings(fleet, data, pattern=WEARERS_PATTERN, rate_hz=50, resolution="full", test="subject=2")
    wait(2)
    assert "--imported" in fleet.retain({"full": "1d"}).warnings[0]
    assert fleet.retain({"full": "1d"}, imported=True).windows_lost == 12
    assert [window.held_out for window in fleet.dataset().windows] == [True] * 12


def test_a_replaced_edition_does_not_come_back_and_a_window_keeps_its_subject(fleet, deliver, wait):
    rows = pa.table(summary_rows(summaries(2, recording=2, resolution="full")))
    corrected = encode_batch(BatchHeader(table="summaries", epoch=EPOCH, number=3, stream=SENSOR, edition=1), rows)
    deliver(batch(0, subject="wrong"), batch(1, first=0, resolution="full", subject="right", at=1000))
    deliver(batch(2, recording=2), corrected)
    before = [(window.subject, window.time) for window in fleet.dataset().windows if window.recording == 1]
    wait(2)
    result = fleet.retain({"full": "1d"})
    assert (result.summaries, result.windows_lost) == (8, 2)
    assert [(window.subject, window.time) for window in fleet.dataset().windows] == before
    assert (before[0][0], resolutions(fleet)) == ("right", ["wavelet"] * 3)


def test_serve_applies_the_rules_and_opens_no_file_before_it_is_due(fleet, deliver, open_store, wait, monkeypatch):
    deliver(batch(0), batch(1, resolution="full"))
    fleet.retain({"full": "30d"})
    refresh_index(store := open_store())
    opened, open_file = [], Table.open_file
    monkeypatch.setattr(Table, "open_file", lambda table, name: opened.append(table.name) or open_file(table, name))
    retention = Retention(fleet.folder, store)
    for days, count in ((29, 0), (30.2, 1), (30.7, 1)):
        wait(days)
        retention.run()
        assert opened.count("summaries") == count
    wait(32)
    with serving(fleet):
        wait_for(lambda: resolutions(fleet) == ["wavelet"] * 3)
