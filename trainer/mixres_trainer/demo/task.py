"""What the demo learns from: made-up recordings, the user's own, or the spoken digits, which it fetches.

The Free Spoken Digit Dataset is by Zohar Jackson and contributors (CC BY-SA 4.0).
"""

import hashlib
import http.client
import math
import os
import re
import tarfile
import tempfile
import urllib.request
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mixres_shared import synthetic
from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import TENTH, Entry, find_recordings, split_recordings
from mixres_shared.signal.resolution import default_resolution, parse_resolution
from mixres_shared.windowing.capture import infer_stream
from mixres_shared.windowing.settings import StreamSettings

PATTERN = "{label}_{subject}_{take}.wav"
FULL = "subject=george"
TEST = "take=0,1,2,3,4"
CREDIT = "Free Spoken Digit Dataset, Zohar Jackson and contributors, CC BY-SA 4.0"

_COMMIT = "26eb9aaf76e81b692f806f9140c2d2777410d7a1"
URL = f"https://github.com/Jakobovski/free-spoken-digit-dataset/archive/{_COMMIT}.tar.gz"
DIGEST = "a2e8a660492f28d9eed6270b290d26cbc5c81d6077ce87d3c0ad5adf4d4ee696"
"""Of the recordings rather than the archive, whose bytes GitHub does not promise to keep the same."""

_RECORDING = re.compile(r"[^/]+/recordings/([0-9]_[a-z]+_[0-9]+\.wav)")
_MAX_UNPACKED_BYTES = 200 * 2**20
AUTO = "auto"
"""In place of a resolution: the one that `trainer plan` recommends."""
_WEARERS = 24
_BOUTS = 10
_FEWEST_SUBJECTS = 4


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixres" / "fsdd"


def recordings_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.wav")):
        digest.update(path.name.encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def fetch(folder: Path, url: str = URL, digest: str = DIGEST) -> Path:
    """Download the recordings into `folder`, unless it holds them already."""
    if recordings_digest(folder) == digest:
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".download-") as scratch:
        fresh = Path(scratch, "recordings")
        fresh.mkdir()
        try:
            _download(url, fresh)
        except (OSError, EOFError, http.client.HTTPException, tarfile.TarError, zlib.error) as error:
            raise MixresError(
                f"Cannot download the spoken digits from {url}: {getattr(error, 'reason', error)}. "
                "Check the network, or leave out --data for the synthetic wearable."
            ) from None
        if recordings_digest(fresh) != digest:
            raise MixresError(
                f"The recordings from {url} do not have the expected digest, and were not kept. Try again."
            )
        if folder.exists():
            folder.replace(Path(scratch, "stale"))
        fresh.replace(folder)
    return folder


def _download(url: str, folder: Path) -> None:
    unpacked = 0
    with urllib.request.urlopen(url, timeout=30) as response, tarfile.open(fileobj=response, mode="r|gz") as archive:
        for member in archive:
            unpacked += member.size + tarfile.BLOCKSIZE
            if unpacked > _MAX_UNPACKED_BYTES:
                raise OSError("the archive is far larger than the data set")
            name = _RECORDING.fullmatch(member.name)
            if name and member.isfile() and (file := archive.extractfile(member)):
                (folder / name[1]).write_bytes(file.read())


@dataclass(frozen=True)
class Task:
    data: Path
    pattern: str | None
    options: ReadOptions
    window_seconds: float | None
    resolution: str | None
    full: str | None
    test: str | None
    description: str = ""

    def flags(self) -> list[object]:
        """What `ingest import` and `device emulate` both take."""
        values = {
            "--data": self.data,
            "--pattern": self.pattern,
            "--rate": self.options.rate_hz,
            "--time-column": self.options.time_column,
            "--time-unit": self.options.time_unit,
            "--label-column": self.options.label_column,
            "--decimal": self.options.decimal,
            "--timezone": self.options.timezone,
            "--labels": self.options.labels,
            "--window": self.window_seconds,
            "--full": self.full,
            "--test": self.test,
        }
        return [word for flag, value in values.items() if value is not None for word in (flag, value)]


def synthetic_task(task: Task, folder: Path, seed: int) -> Task:
    """Writes the wearers' recordings as a user's would be: CSV files in folders."""
    for wearer in map(str, range(1, _WEARERS + 1)):
        (folder / wearer).mkdir(parents=True)
        for number in range(_BOUTS):
            activity, samples = synthetic.bout(wearer, number, seed)
            path = folder / wearer / f"{activity}_{number}.csv"
            np.savetxt(path, samples.T, "%.4f", ",", header=",".join(synthetic.CHANNELS), comments="")
    description = f"synthetic data ({_WEARERS} made-up wearers), so the accuracy says nothing about real signals"
    options = ReadOptions(rate_hz=synthetic.RATE_HZ)
    return replace(task, data=folder, pattern="{subject}/{label}_{bout}.csv", options=options, description=description)


def fsdd_task(task: Task) -> Task:
    folder = fetch(cache_folder(), os.environ.get("MIXRES_FSDD_URL") or URL)
    return replace(
        task,
        data=folder,
        pattern=PATTERN,
        full=task.full or FULL,
        test=task.test or TEST,
        description=CREDIT,
    )


def settle(task: Task) -> Task:
    """Fill in what the user left open, and refuse now what would fail minutes later."""
    entries = find_recordings(task.data, task.pattern, task.options.labels)
    labels = {entry.fields["label"] for entry in entries if "label" in entry.fields}
    if len(labels) == 1:
        raise MixresError(
            f"Every recording has the label '{labels.pop()}', and a classifier needs two or more. "
            "Add recordings of another class, or check --pattern."
        )
    settings = StreamSettings.from_flags(window_seconds=task.window_seconds)
    stream = infer_stream(entries, task.options, settings, None)
    resolution = task.resolution or str(default_resolution(stream))
    if resolution != AUTO:
        parse_resolution(resolution).shape(stream)
        resolution = str(parse_resolution(resolution))

    test = task.test
    if test is None:
        subjects = _subjects(split_recordings(entries, full=task.full, test=None).rest)
        enough = len(subjects) >= _FEWEST_SUBJECTS
        test = f"subject={','.join(subjects[-math.ceil(len(subjects) / 5) :])}" if enough else f"{TENTH}=0"
    full = task.full
    if full is None:
        subjects = _subjects(split_recordings(entries, full=None, test=test).rest)
        enough = len(subjects) >= _FEWEST_SUBJECTS - 1
        full = f"subject={','.join(subjects[: math.ceil(len(subjects) / 10)])}" if enough else f"{TENTH}=1"
        if not enough and min(sum(e.fields.get("label") == each for e in entries) for each in labels or [None]) < 3:
            raise MixresError("The demo needs three recordings of each label: to hold out, to import and to send.")
    split = split_recordings(entries, full=full, test=test)
    if not split.full or not split.rest:
        left = "to send" if split.full else "at full resolution"
        raise MixresError(f"--full {full} and --test {test} leave no recordings {left}. Pick others.")
    description = task.description or f"{len(entries):,} recordings in {task.data}"
    return replace(task, resolution=resolution, full=full, test=test, description=description)


def _subjects(entries: list[Entry]) -> list[str]:
    """None at all if one of them could not be written in a pick."""
    subjects = sorted({entry.fields.get("subject", "") for entry in entries}, key=natural_order)
    return subjects if all(each and each == each.strip() and "," not in each for each in subjects) else []
