"""The real recordings, and the tasks on them."""

import os
import tarfile
import tempfile
from pathlib import Path

from mixres_ingest import import_recordings
from running import ROOT, lacking


def data_folder():
    return Path(os.environ.get("MIXRES_DATA") or ROOT.parent / "shared" / "data")


def unpack(name):
    """The folder of one of the real data sets, which is unpacked once."""
    archive = next(data_folder().glob(f"{name}.tar.*"), data_folder() / f"{name}.tar.gz")
    folder = ROOT / "build" / "data" / name
    if not archive.exists():
        lacking(f"there is no {archive}; name the folder that holds it with MIXRES_DATA")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(archive) as opened:
            opened.extractall(scratch, filter="data")
            if not folder.exists():
                Path(scratch, name).rename(folder)
    return folder


TASKS = {
    "motion": {
        "data": "motionsense",
        "reading": {"pattern": "{label}_{trial}/sub_{subject}.csv", "rate_hz": 50, "window_seconds": 2.56},
        "full": "subject=1,2",
        "test": "subject=19,20,21,22,23,24",
        "choices": {
            "subject=1,2": "subject=13,14,15,16,17,18",
            "subject=7,8": "subject=1,2,3,4,5,6",
            "subject=13,14": "subject=7,8,9,10,11,12",
        },
        "rest": f"subject={','.join(map(str, range(3, 19)))}",
        "resolution": "wavelet:db2/2",
    },
    "speech": {
        "data": "fsdd",
        "reading": {"pattern": "{label}_{subject}_{take}.wav"},
        "full": "subject=george",
        "test": "take=0,1,2,3,4",
        "choices": dict.fromkeys(
            (f"subject={each}" for each in ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")),
            f"take={','.join(map(str, range(5, 15)))}",
        ),
        "rest": f"take={','.join(map(str, range(5, 50)))}",
        "resolution": "bands:16x16",
    },
}
"""`choices` has each choice of the subjects at full resolution, with the windows that validate it."""
STUDIES = {
    "words": {
        "data": "words",
        "reading": {"pattern": "{group}/{label}/{subject}_{take}.ogg", "window_seconds": 1},
        "test": "group=8,9",
        "choices": {"group=2": "group=0,1"},
    },
    "sounds": {
        "data": "sounds",
        "reading": {"pattern": "{label}/{fold}-{id}.flac", "window_seconds": 5},
        "test": "fold=5",
        "choices": {"fold=1": "fold=4"},
    },
    "wrist": {
        "data": "wrist",
        "reading": {"pattern": "sub_{subject}.csv", "rate_hz": 20, "window_seconds": 10},
        "labels": "labels.csv",
        "test": "subject=0,5,10,15,20,25,30,35,45,50",
        "choices": {"subject=1,2,3,4": "subject=6,11,17,21,26,31,36,43,46,49"},
    },
    "ecg": {
        "data": "ecg",
        "reading": {"pattern": "{split}/{subject}.hea", "window_seconds": 5},
        "task": ("beat", "tags", ["V=V+E", "S=A+a+J+S"]),
        "test": "split=ds2",
        "choices": {"subject=208,209": "subject=106,114,116,124,201,205,223"},
    },
    "pulse": {
        "data": "pulse",
        "reading": {"pattern": "{kind}/{subject}_{task}.csv", "rate_hz": 125, "window_seconds": 8, "hop_seconds": 2},
        "labels": "bpm.csv",
        "test": "subject=4,8,12,15,18",
        "choices": {"subject=1,13": "subject=3,7,11,16,19"},
    },
} | TASKS
"""The two quick `TASKS`, and five harder ones."""


def import_task(fleet, name):
    """The windows that the demo's devices would send. Where one is stored twice, a dataset takes the finer."""
    task = TASKS[name]
    folder = unpack(task["data"])
    import_recordings(fleet, folder, full=task["full"], test=task["test"], **task["reading"])
    import_recordings(fleet, folder, full=task["rest"], resolution=task["resolution"], **task["reading"])
    return fleet
