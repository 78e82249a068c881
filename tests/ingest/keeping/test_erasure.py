import shutil
import time
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from making import WEARERS_PATTERN, batch, write_csv, write_wearers
from mixres_ingest import MixresError, export, import_recordings
from mixres_ingest.keeping import erasure
from mixres_ingest.store.roster import Roster
from mixres_ingest.store.snapshot import refresh_index
from mixres_shared.wire.control import Heartbeat
from running import refusal, run_json, serving, wait_for

NOON = 1706702400


def broken(rows):
    return rows.set_column(1, "start", pa.array([-1] * len(rows)))


def traces(fleet, name):
    """The files that hold a name, in any form, whether the log counts them or not."""
    found = []
    for path in filter(lambda each: each.is_file(), fleet.folder.rglob("*")):
        content = path.read_bytes()
        text = str(pq.read_table(path).to_pylist()) if content.startswith(b"PAR1") else repr(content)
        found += [path] if name in text or name in path.name else []
    return found


def test_a_subject_is_gone_from_every_file_and_version_and_does_not_come_back(tmp_path, fleet, deliver, open_store):
    theirs = batch(0, subject="annabel", at=NOON)
    deliver(theirs, batch(1, subject="bo"), batch(2, subject="annabel", change=broken))
    (tmp_path / "diary.csv").write_text("subject,start,end,label\nannabel,2024-01-31,2024-01-31,walk\n")
    fleet.label(tmp_path / "diary.csv", timezone="UTC")
    before, table = fleet.dataset().version, open_store().summaries
    table.log.refresh()
    table.rewrite(table.log.files())
    assert len(traces(fleet, "annabel")) >= 4

    expected = {"summaries": 3, "predictions": 0, "diary_rows": 1, "quarantined": 1}
    expected |= {key: [] for key in ("devices", "models", "exports", "backups", "warnings")}
    assert run_json("ingest", "erase", "--subject", "annabel", "--dry-run", "--fleet", fleet.folder) == expected
    assert run_json("ingest", "erase", "--subject", "annabel", "--yes", "--fleet", fleet.folder) == expected
    receipts = deliver(theirs, batch(3, subject="annabel"), batch(4, subject="annabel", change=broken))
    assert [receipt.status for receipt in receipts] == ["rejected"] * 3
    assert traces(fleet, "annabel") == []
    for version in (None, before):
        assert [window.subject for window in fleet.dataset(version=version).windows] == ["bo"] * 3
    with pytest.raises(MixresError, match="has been erased"):
        fleet.label(tmp_path / "diary.csv", timezone="UTC")


def test_a_device_is_gone_from_the_roster_too_and_a_batch_on_its_way_in_is_not_stored(
    fleet, deliver, start_intake, open_store
):
    deliver(batch(0), device="wrist-9")
    deliver(batch(0, recording=2))
    roster = Roster(open_store().storage, "worker")
    roster.note("wrist-9", Heartbeat())
    roster.save()
    intake = start_intake()
    intake.offer("wrist-9", batch(1))
    fleet.erase(device="wrist-9")
    assert intake.commit()[0][1].status == "rejected"
    assert traces(fleet, "wrist-9") == []
    assert [(each["name"], each["windows"]) for each in fleet.status()["devices"]] == [("pi", 3)]


def test_a_subject_who_was_assigned_a_device_is_erased_for_that_time_alone(tmp_path, fleet, deliver):
    (tmp_path / "who.csv").write_text(f"device,subject,start,end\npi,annabel,{NOON + 5},{NOON + 10}\n")
    deliver(batch(0, at=NOON))
    fleet.label(tmp_path / "who.csv")
    assert fleet.erase(subject="annabel").summaries == 1
    assert deliver(batch(1, at=NOON))[0].status == "stored"
    assert [window.start // 128 for window in fleet.dataset().windows] == [0, 1, 4, 5]
    assert traces(fleet, "annabel") == []


def test_importing_again_leaves_them_out_and_a_reader_is_told_rather_than_misled(tmp_path, fleet):
    options = {"pattern": WEARERS_PATTERN, "rate_hz": 50}
    import_recordings(fleet, write_wearers(tmp_path / "data", wearers=2, bouts=1), **options)
    dataset = fleet.dataset()
    fleet.erase(subject="1")
    with pytest.raises(MixresError, match="erased"):
        list(dataset.values())
    assert import_recordings(fleet, tmp_path / "data", **options).erased == 12
    assert fleet.status()["windows"] == 12
    assert "has no subject '3'" in refusal("ingest", "erase", "--subject", "3", "--yes", "--fleet", fleet.folder)


def test_copies_that_were_imported_before_their_subject_was_named_go_too(tmp_path, fleet):
    data = write_wearers(tmp_path / "data", wearers=2, bouts=1)
    import_recordings(fleet, data, rate_hz=50)
    import_recordings(fleet, data, pattern=WEARERS_PATTERN, rate_hz=50, resolution="pool:mean/8")
    assert {(each.subject, each.resolution) for each in fleet.dataset().windows} == {("1", "full"), ("2", "full")}
    fleet.erase(subject="1")
    assert (fleet.status()["windows"], fleet.status()["summaries"]) == (12, 24)


def test_a_device_that_goes_on_to_someone_else_keeps_their_windows_and_loses_the_old_name(tmp_path, fleet, deliver):
    deliver(batch(0, subject="annabel", at=NOON), batch(1, recording=2))
    (tmp_path / "who.csv").write_text(f"device,subject,start,end\npi,bo,{NOON + 5},\npi,annabel,{NOON},\n")
    assert fleet.label(tmp_path / "who.csv").overlaps == []
    with pytest.raises(MixresError, match=r"3 rows of pi have no time.*--untimed"):
        fleet.erase(subject="annabel")
    assert fleet.erase(subject="annabel", untimed="keep").summaries == 2
    assert traces(fleet, "annabel") == []
    still_has, untimed = fleet.erase(subject="bo", untimed="keep").warnings
    assert ("They still have pi" in still_has, "3 rows of pi have no time" in untimed) == (True, True)
    assert deliver(batch(0, recording=3, subject="next", at=time.time() + 1))[0].status == "stored"


def test_a_writer_whose_file_was_cleaned_up_while_it_waited_writes_it_again(fleet, deliver, open_store):
    deliver(batch(0))
    table, sweeper = open_store().summaries, open_store().summaries
    rows, lock = table.read(table.schema.names), table.storage.lock

    def lock_after_a_sweep(name):
        sweeper.delete_strays(sweeper.stray_files())
        return lock(name)

    table.storage.lock = lock_after_a_sweep
    table.append(rows)
    assert not table.rewrite(table.log.files())
    assert fleet.status()["summaries"] == 6


@pytest.mark.parametrize(("erased", "left"), [("walker2", []), ("walker1", ["walker2"] * 3)])
def test_a_file_whose_subject_was_corrected_goes_with_its_true_subject(tmp_path, fleet, erased, left):
    first = write_csv(tmp_path / "walk_walker1.csv", np.random.default_rng(0).normal(size=(3, 384)))
    for path, resolution in ((first, "full"), (shutil.copy(first, tmp_path / "walk_walker2.csv"), "pool:mean/8")):
        import_recordings(fleet, path, pattern="{label}_{subject}.csv", rate_hz=50, resolution=resolution)
    fleet.erase(subject=erased)
    rows = fleet.sql("SELECT subject, label, resolution FROM windows").read_all().to_pylist()
    assert rows == [{"subject": each, "label": "walk", "resolution": "full"} for each in left]
    assert traces(fleet, erased) == []


def test_an_accent_is_the_same_however_it_is_encoded(fleet, deliver):
    composed, decomposed = (unicodedata.normalize(form, "José") for form in ("NFC", "NFD"))
    deliver(batch(0, subject=composed), batch(1, subject=decomposed, recording=2), batch(2, recording=3))
    assert fleet.erase(subject=composed).summaries == 6
    assert deliver(batch(3, subject=decomposed, recording=4))[0].status == "rejected"
    assert traces(fleet, "Jos") == []


def test_a_spool_that_is_copied_to_another_device_brings_nothing_back(fleet, deliver):
    deliver(batch(0))
    fleet.erase(device="pi")
    assert [each.status for each in deliver(batch(0), batch(1), device="other")] == ["rejected"] * 2
    assert fleet.status()["summaries"] == 0


def test_the_other_wearer_of_a_file_stays(fleet, deliver):
    deliver(batch(0), device="left")
    deliver(batch(0, epoch="f" * 16), device="right")
    fleet.erase(subject="left")
    assert deliver(batch(1, epoch="f" * 16), device="right")[0].status == "stored"
    assert [each.subject for each in fleet.dataset().windows] == ["right"] * 6


def test_windows_without_a_time_go_with_their_device_s_only_wearer(tmp_path, fleet, deliver):
    deliver(batch(0, at=NOON), batch(1, recording=2))
    (tmp_path / "who.csv").write_text(f"device,subject,start,end\npi,annabel,{NOON},{NOON + 60}\n")
    fleet.label(tmp_path / "who.csv")
    assert (fleet.erase(subject="annabel").summaries, fleet.status()["summaries"]) == (6, 0)


def test_an_erasure_that_was_cut_short_hides_at_once_shows_and_is_finished_by_serve(
    tmp_path, fleet, deliver, open_store, monkeypatch
):
    deliver(batch(0, subject="annabel", label="walk"), batch(1, subject="bo", label="sit", recording=2))
    refresh_index(open_store())
    export(fleet.dataset(), tmp_path / "before.parquet")
    with monkeypatch.context() as killed:
        killed.setattr(erasure, "finish_erasures", lambda *_: None)
        assert fleet.erase(subject="annabel").exports == [str(tmp_path / "before.parquet")]
    assert traces(fleet, "annabel")
    assert (fleet.status()["unfinished_erasures"], fleet.status()["windows"]) == (1, 3)
    for view in ("windows", "annotations"):
        assert fleet.sql(f"SELECT DISTINCT subject FROM {view}").read_all().to_pylist() == [{"subject": "bo"}]
    assert export(fleet.dataset(), tmp_path / "after.parquet") == 3
    with serving(fleet):
        wait_for(lambda: not fleet.status()["unfinished_erasures"])
    assert traces(fleet, "annabel") == []


@pytest.mark.parametrize(("in_the_name", "on_the_device"), [("annabel", None), (None, "annabel")])
def test_a_file_that_was_both_imported_and_sent_goes_whole(tmp_path, fleet, deliver, in_the_name, on_the_device):
    path = write_csv(tmp_path / "annabel.csv", np.random.default_rng(0).normal(size=(3, 768)))
    import_recordings(fleet, path, pattern="{subject}.csv" if in_the_name else None, rate_hz=50)
    recording = fleet.dataset().windows[0].recording
    deliver(batch(0, subject=on_the_device, change=lambda rows: rows.set_column(0, "recording", [[recording] * 3])))
    assert [(each.device, each.subject) for each in fleet.dataset().windows][-3:] == [("pi", "annabel")] * 3
    assert (fleet.erase(subject="annabel").summaries, fleet.status()["summaries"]) == (9, 0)


@pytest.mark.parametrize(("erased", "left"), [("annabel", (384, 384)), ("bo", (0, 384))])
def test_a_label_that_spans_two_wearers_loses_only_the_erased_part(tmp_path, fleet, deliver, erased, left):
    deliver(batch(0, count=6, label="walk", at=NOON))
    export(fleet.dataset(), tmp_path / "early.parquet")
    rows = f"pi,annabel,{NOON},{NOON + 7.68}\npi,bo,{NOON + 7.68},{NOON + 60}\n"
    (tmp_path / "who.csv").write_text(f"device,subject,start,end\n{rows}")
    fleet.label(tmp_path / "who.csv")
    assert fleet.erase(subject=erased).exports == [str(tmp_path / "early.parquet")]
    assert [each.label for each in fleet.dataset().windows] == ["walk"] * 3
    spans = fleet.sql("SELECT start, length FROM annotations WHERE target = 'label'").read_all().to_pylist()
    assert [tuple(each.values()) for each in spans] == [left]


def test_what_a_device_captures_during_an_erasure_is_not_theirs(tmp_path, fleet, deliver, open_store, monkeypatch):
    deliver(batch(0, at=NOON))
    (tmp_path / "who.csv").write_text(f"device,subject,start,end\npi,annabel,{NOON},\n")
    fleet.label(tmp_path / "who.csv")
    with monkeypatch.context() as killed:
        killed.setattr(erasure, "finish_erasures", lambda *_: None)
        fleet.erase(subject="annabel")
    deliver(batch(1, recording=2, at=time.time() + 1))
    refresh_index(open_store())
    erasure.finish_erasures(fleet.folder, open_store())
    assert ([each.subject for each in fleet.dataset().windows], traces(fleet, "annabel")) == (["pi"] * 3, [])
