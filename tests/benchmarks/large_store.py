"""A store as a hundred wearables would fill it, written by ingest's own commits and upkeep, and their diaries."""

import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from making import FRUGAL, SENSOR
from mixres_ingest.store.migration import open_store
from mixres_ingest.store.store import Sender, stored_rows
from mixres_ingest.store.upkeep import Upkeep
from mixres_shared import synthetic
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_shared.stream import Origin, Window
from mixres_shared.wire.batch import summary_rows

DEVICES, SUBJECTS = 100, 30
BEGAN = datetime(2025, 3, 1, tzinfo=UTC).timestamp()
BATCH_WINDOWS = 117
"""Five minutes of signal."""
ROUND_BATCHES = 24
"""Each commit has this many batches of every device. `serve` would commit them one by one, and then merge the files."""
ROUND_WINDOWS = DEVICES * ROUND_BATCHES * BATCH_WINDOWS
_ROUNDS_A_DAY = 12
_FULL_WINDOWS = 3
"""Each device also sends this many windows of a round at full resolution, which is about one in a thousand."""


def _signals():
    """Return real summaries of made-up motion to draw on, at the default resolution and at full."""
    bouts = [synthetic.bout(str(wearer), number)[1].round(3) for wearer in range(100) for number in range(40)]
    windows = [Window(Origin(0, 0, 128), piece) for samples in bouts for piece in np.split(samples, 12, axis=1)]
    return [
        pa.table(summary_rows(resolution.summarise(some, SENSOR)))
        for resolution, some in ((parse_resolution(FRUGAL), windows), (FULL, windows[::10]))
    ]


def _round(number, summaries, details):
    """Return two hours of every device, as stored rows in the order of their arrival. Each device restarts daily."""
    rng, (day, turn) = np.random.default_rng(number), divmod(number, _ROUNDS_A_DAY)
    recordings = np.random.default_rng([day, 1]).integers(-(2**63), 2**63, DEVICES)
    batch, device, window = (each.ravel() for each in np.indices((ROUND_BATCHES, DEVICES, BATCH_WINDOWS)))
    index = batch * BATCH_WINDOWS + window
    # A device stamps each window by its own clock, which wanders by up to a millisecond.
    times = round(BEGAN * 1e6) + (number * ROUND_BATCHES * BATCH_WINDOWS + index) * 2_560_000
    times += rng.integers(0, 1000, len(index))
    starts = (turn * ROUND_BATCHES * BATCH_WINDOWS + index) * 128
    in_full = rng.random((DEVICES, ROUND_BATCHES * BATCH_WINDOWS)).argsort()[:, :_FULL_WINDOWS].ravel()
    in_full = np.ravel_multi_index(
        (in_full // BATCH_WINDOWS, np.arange(DEVICES).repeat(_FULL_WINDOWS), in_full % BATCH_WINDOWS),
        (ROUND_BATCHES, DEVICES, BATCH_WINDOWS),
    )
    parts = []
    for pool, at, size in ((summaries, np.arange(len(index)), BATCH_WINDOWS), (details, in_full, _FULL_WINDOWS)):
        rows = pool.take(rng.integers(0, len(pool), len(at)))
        for name, values in (("recording", recordings[device[at]]), ("start", starts[at]), ("time", times[at])):
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, rows[name].type))
        numbers = turn * (ROUND_BATCHES + 1) + (batch[at] if pool is summaries else np.full(len(at), ROUND_BATCHES))
        senders = [
            Sender(f"d{own}", size, 0, f"{int(recordings[own]) % 2**64:016x}", count, rng.bytes(16).hex(), sent)
            for own, count, sent in zip(
                device[at][::size].tolist(),
                numbers[::size].tolist(),
                rng.integers(2500, 4000, len(at) // size),
                strict=True,
            )
        ]
        rows = stored_rows("summaries", rows, SENSOR, senders)["summaries"]
        arrived = pa.array(
            (times[at][::size] + rng.integers(3e8, 3.1e8, len(senders))).repeat(size), rows["received"].type
        )
        parts.append(rows.set_column(rows.column_names.index("received"), "received", arrived))
    return pa.concat_tables(parts)


def grow(fleet_folder, windows):
    """Add rounds to a store until it has so many windows. Each is one commit, so this can be stopped and resumed."""
    store, signals = open_store(fleet_folder), _signals()
    store.define(SENSOR)
    upkeep = Upkeep(store)
    store.summaries.log.refresh()
    done = sum(each.rows for each in store.summaries.log.files()) // (ROUND_WINDOWS + DEVICES * _FULL_WINDOWS)
    for number in range(done, rounds := -(-windows // ROUND_WINDOWS)):
        store.summaries.append(_round(number, *signals))
        upkeep.run()
        store.summaries.delete_strays(store.summaries.stray_files())  # as `serve` does ten minutes later
        print(f"\rround {number + 1} of {rounds}", end="", file=sys.stderr)
    upkeep.finish()
    print(file=sys.stderr)


def linked_copy(source, target):
    """Copy a fleet without copying its bytes. The store replaces files, and never changes one."""
    shutil.rmtree(target, ignore_errors=True)
    link = lambda old, new: Path(new).hardlink_to(old)  # noqa: E731
    return shutil.copytree(source, target, copy_function=link, ignore=shutil.ignore_patterns("*.lock"))


def write_diaries(folder, windows):
    """Write who had which device, and what each subject did, in bouts of 5 to 60 minutes. Return the two paths."""
    end, rng = BEGAN + windows / DEVICES * 2.56, np.random.default_rng(0)
    wearers = [f"d{device},s{device % SUBJECTS},{BEGAN:.0f},\n" for device in range(DEVICES)]
    rows = []
    for subject in range(SUBJECTS):
        edges = BEGAN + 60 * rng.integers(5, 60, 10_000).cumsum()
        edges = edges[edges < end]
        labels = rng.choice(["walking", "sitting", "standing", "lying", "running", "cycling"], len(edges))
        rows += [f"s{subject},{a:.0f},{b:.0f},{label}\n" for a, b, label in zip(edges, edges[1:], labels, strict=False)]
    (folder / "wearers.csv").write_text("".join(["device,subject,start,end\n", *wearers]))
    (folder / "diary.csv").write_text("".join(["subject,start,end,label\n", *rows]))
    return folder / "wearers.csv", folder / "diary.csv"
