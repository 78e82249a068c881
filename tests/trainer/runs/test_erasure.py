"""Ingest mends the trainer's files without importing the trainer, so these tests hold the two together."""

import json
import shutil

import numpy as np
import pytest

from making import WEARERS_PATTERN, write_wearers
from mixres_ingest import Fleet, Selection, import_recordings
from mixres_ingest.keeping.runs import PinnedRun, erase_from_runs, pinned_runs
from mixres_trainer import MixresError, Run, deploy, evaluate, fit
from mixres_trainer.runs import fit as fitting
from running import ROOT

NAMES = ["Annika", "Doe, Jane", "José", "Torvald"]
SMALL = {"model": {"widths": [4]}, "steps": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    wearers = write_wearers(folder / "all", bouts=2)
    for number, name in enumerate(NAMES, start=1):
        for path in (wearers / str(number)).iterdir():
            header, *rows = path.read_text().splitlines()
            begin = 1_700_000_000 + 1000 * int(path.stem[-1])
            lines = [f"time,{header}", *(f"{begin + at / 50:.2f},{row}" for at, row in enumerate(rows))]
            (own := folder / "data" / name).mkdir(parents=True, exist_ok=True)
            (own / f"bout{path.stem[-1]}_0.csv").write_text("\n".join(lines))
    import_recordings(Fleet(folder / "fleet"), folder / "data", pattern=WEARERS_PATTERN)
    return folder / "fleet"


@pytest.fixture
def fleet(store, tmp_path):
    return Fleet(shutil.copytree(store, tmp_path / "fleet"))


def files_naming(name, *folders):
    forms = [name.encode(), json.dumps(name)[1:-1].encode(), name.encode("utf-32-le")]
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path.name for path in paths if any(form in path.read_bytes() for form in forms)}


def test_names_leave_every_run_which_still_works_and_the_models_that_saw_them_are_named(fleet, tmp_path, caplog):
    seen = fit(fleet, recipe=SMALL, test="subject=Torvald", folds=2, out=tmp_path / "outside")
    others = Selection(subjects=["Annika", "Torvald"])
    tuned = fit(fleet, start_from=seen, selection=others, out=tmp_path / "also outside")
    tested = fit(
        fleet, recipe=SMALL, test="subject=José, Torvald", selection=Selection(subjects=NAMES[::2] + NAMES[3:])
    )
    folders, is_erased = (fleet.folder / "runs", seen.folder, tuned.folder), {"José", "Doe, Jane"}.__contains__
    expected = [tuned.folder, seen.folder]

    assert erase_from_runs(fleet.folder, is_erased, dry_run=True) == expected
    assert files_naming("José", *folders) == {"run.json", "report.html", "split.npz"}
    assert erase_from_runs(fleet.folder, is_erased) == erase_from_runs(fleet.folder, is_erased) == expected
    assert not any(files_naming(name, *folders) for name in ("José", "Doe", "Jane"))

    mended = Run.open(tested.folder)
    assert (mended.test_split, mended.per_subject) == (
        "subject=(erased),Torvald",
        {"Torvald": tested.per_subject["Torvald"]},
    )
    assert list(Run.open(seen.folder).split_record().times) == ["Annika"]
    assert evaluate(mended, fleet).per_subject == mended.per_subject
    assert (files_naming("Torvald", mended.folder), files_naming("José", mended.folder)) == (
        {"run.json", "report.html"},
        set(),
    )
    deploy(fleet, tested.folder, force=True)
    assert "since been erased" not in caplog.text
    deploy(fleet, tuned.folder, force=True)
    assert "since been erased" in caplog.text
    later = fit(fleet, start_from=tuned.folder, selection=others)
    assert later.folder in erase_from_runs(fleet.folder, lambda name: False)
    assert PinnedRun(tuned.folder, "sensor", tuned.store_version, others.describe(), ["full"]) in pinned_runs(
        fleet.folder
    )


def test_a_run_of_the_first_format_is_mended_and_a_damaged_one_is_named(fleet, tmp_path, caplog):
    old = shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "old")
    (old / "run.json").write_text((old / "run.json").read_text().replace("(imported)", "Annika"))
    (damaged := fleet.folder / "runs/damaged").mkdir(parents=True)
    (damaged / "run.json").write_text('{"format": 1, "train_subj')
    (fleet.folder / "runs/elsewhere.json").write_text(json.dumps({"format": 1, "folder": str(old)}))
    assert erase_from_runs(fleet.folder, "Annika".__eq__) == [old]
    assert (files_naming("Annika", old), Run.open(old).per_subject) == (set(), {})
    assert f"{damaged} may still name someone" in caplog.text
    assert pinned_runs(fleet.folder) == []  # the sample was fitted on arrays


def test_a_fit_that_is_under_way_or_was_stopped_keeps_nothing_of_someone_erased(fleet, tmp_path, monkeypatch):
    def stop(run):
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "render_report", stop)
    with pytest.raises(KeyboardInterrupt):
        fit(fleet, recipe=SMALL, out=tmp_path / "stopped")
    erase_from_runs(fleet.folder, "Nobody".__eq__)
    assert np.load(tmp_path / "stopped/unfinished/checkpoint.npz").files

    monkeypatch.setattr(fitting, "render_report", lambda run: erase_from_runs(fleet.folder, "José".__eq__))
    with pytest.raises(MixresError, match="was erased while it ran"):
        fit(fleet, recipe=SMALL, out=tmp_path / "running")
    assert [each.name for each in tmp_path.iterdir()] == ["fleet"]
