import itertools
import os
import shutil
import signal
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from making import SENSOR, columns_of, summaries, write_config
from mixres_device.config import load_config
from mixres_device.control.controller import Controller
from mixres_device.spool.spool import Lane, Spool
from mixres_shared.annotation import Annotation
from mixres_shared.stream import Window
from mixres_shared.wire.forget import Forget, Scope, name_digest, recording_key
from mixres_shared.wire.journal import read_journal

JOSE = unicodedata.normalize("NFD", "José")
WEARERS = {1: (JOSE, 1000), 2: ("ben", 2000), 3: (None, 3000), 4: (JOSE, 4000), 5: (None, None), 6: (None, 6000)}
"""Each recording's subject, and when it starts."""
SCOPE = Scope(
    spans=[(3000 * 10**6, 3500 * 10**6)],
    spared=[(4000 * 10**6, 4500 * 10**6)],
    recordings={recording_key("pi", 5): [(0, 0)]},
)
ERASURE = Forget(number=4, kind="subject", who=name_digest("subject", "José"), scope=SCOPE)
LEFT = {2: 2, 4: 2, 5: 1, 6: 2}


def start(folder):
    config = load_config(write_config(folder, {"sensor": {"source": {"type": "synthetic"}, "ring_max_bytes": 10**6}}))
    spool = Spool(config.state / "spool", max_bytes=10**7, batch_delay_seconds=300, device="pi")
    return spool, Controller(config, spool)


def fill(folder):
    """A device that has two windows of each recording in each of five places, and a batch that is only José's."""
    spool, control = start(folder)
    made = [each for n, (who, at) in WEARERS.items() for each in summaries(2, recording=n, subject=who, at=at)]
    lane = Lane("summaries", SENSOR, "key")
    for rows in (made, made, made[:2]):
        spool.append(lane, rows)
        spool.tend(seal_all=True)
    spool.confirm(spool.batches()[0])
    spool.append(lane, made)
    spool.append(Lane("annotations", SENSOR, "notes"), [Annotation(each.origin, "walk") for each in made])
    control.requests.rings["sensor"].keep([Window(each.origin, np.ones((3, 128))) for each in made], SENSOR)
    (spool.folder / "last-corrupt").write_bytes(b"anyone's")
    return spool, control


def recordings_in(folder):
    """How many rows of each recording all the files of a device have."""
    tables = [columns_of(path.read_bytes()) for path in folder.rglob("*.parquet")]
    tables += [read_journal(path).rows for path in folder.rglob("*.journal")]
    return Counter(each for table in tables for each in table["recording"].to_pylist())


def check_erased(folder, spool, control):
    assert recordings_in(folder) == {recording: 5 * rows for recording, rows in LEFT.items()}
    assert spool.counters.counts() == {"stored": 7, "erased": 17, "erased_predictions": 5, "erased_details": 5}
    assert (spool.waiting_rows(), control.erasures.confirmed) == (21, {ERASURE.who[:8]: 4})
    assert not [*folder.rglob("last-corrupt"), *folder.rglob("*.partial")]


def test_a_subject_goes_from_every_file_by_name_time_or_recording_and_the_rest_stays(tmp_path):
    spool, control = fill(tmp_path)
    for _ in range(2):
        control.erasures.take(Forget.from_payload(ERASURE.payload()))
    check_erased(tmp_path, spool, control)
    assert all(map(spool.payload, spool.batches()))
    spool, control = start(tmp_path)
    later = [Window(each.origin, np.ones((3, 128))) for each in summaries(2, subject="José")]
    control.requests.rings["sensor"].keep(later, SENSOR)
    check_erased(tmp_path, spool, control)


@pytest.mark.parametrize(
    ("kind", "name", "left"),
    [("device", "pi", []), ("device", "other", [1, 2, 3, 4, 5, 6]), ("subject", "pi", [1, 2, 4])],
)
def test_an_erased_device_keeps_nothing_and_a_row_without_a_subject_is_the_devices(tmp_path, kind, name, left):
    _, control = fill(tmp_path)
    control.erasures.take(Forget(number=1, kind=kind, who=name_digest(kind, name)))
    assert sorted(recordings_in(tmp_path)) == left


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_erasure_that_is_killed_at_any_step_finishes_at_the_next_start_and_counts_each_row_once(tmp_path):
    fill(tmp_path / "filled")[0].sync()
    for steps in itertools.count(1):  # the first rename saves the message, which ingest would otherwise send again
        folder = shutil.copytree(tmp_path / "filled", tmp_path / str(steps))
        if not (child := os.fork()):
            erase_and_die_after(steps, folder)
        was_killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        check_erased(folder, *start(folder))
        if not was_killed:
            break
    assert steps > 10


def erase_and_die_after(steps, folder):
    """Kills this process just before it renames or deletes a file, once it has done so that many times."""
    try:
        erasures, done = start(folder)[1].erasures, itertools.count()

        def mortal(method):
            return lambda *given, **named: (
                os.kill(os.getpid(), signal.SIGKILL) if next(done) == steps else method(*given, **named)
            )

        Path.replace, Path.unlink = mortal(Path.replace), mortal(Path.unlink)
        erasures.take(ERASURE)
    finally:
        os._exit(0)
