"""`make bench-store`: the real commands on stores of 10 and 100 million windows.

The stores are built once, in build/bench-store, and a build that was stopped goes on. The commands run on copies.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from benchmarks.large_store import grow, linked_copy, write_diaries
from mixres_ingest import Fleet
from mixres_ingest.store.index import stray_index_files
from mixres_ingest.store.migration import open_store
from mixres_shared.terminal import print_table
from running import ROOT, words

TURNS = 5
"""A machine's speed drifts, so the two sides of a ratio take this many turns, and their medians are compared."""
COUNT = "SELECT subject, label, count(*) AS n FROM {} GROUP BY ALL ORDER BY ALL"
PLAIN_DUCKDB = """
import duckdb, json, sys
rows = duckdb.connect(config={"autoinstall_known_extensions": False}).execute(sys.argv[1]).fetchall()
print(json.dumps([dict(zip(("subject", "label", "n"), row)) for row in rows]))
"""
HOUR = ["--subject", "s7", "--since", "2025-03-01T02:00Z", "--until", "2025-03-01T03:00Z"]


class Commands:
    """Runs commands, and keeps the seconds and the peak memory of each, by a name."""

    def __init__(self):
        self.seconds, self.peaks = {}, {}

    def run(self, name, command, *, until=None):
        """Run a command to its end, and return its JSON. With `until`, stop it once that function returns."""
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        try:
            output = until(process) if until else process.stdout.read()
            self.seconds.setdefault(name, []).append(time.perf_counter() - began)
        finally:
            if until:
                os.kill(process.pid, 9)
            _, status, usage = os.wait4(process.pid, 0)
        assert until or status == 0, command
        self.peaks[name] = max(self.peaks.get(name, 0), usage.ru_maxrss * 1024 / 1e6)
        print(f"{name}: {self.seconds[name][-1]:.1f} s, {usage.ru_maxrss // 1024} MiB", file=sys.stderr)
        return json.loads(output) if output else None

    def median(self, name):
        """Return a command's median time in seconds."""
        return statistics.median(self.seconds[name])


def apart(function, *arguments):
    """Call a function in another process. A command's peak memory would otherwise begin at this process's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def write_plain(fleet, folder):
    """Write the store's windows as plain Parquet files, each row with its subject and label."""
    reader = Fleet(fleet).sql("SELECT stream, device, subject, time, resolution, label, recording, start FROM windows")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    pieces = []
    for number, piece in enumerate(reader):
        if len(pieces := [*pieces, piece]) == 16:
            pq.write_table(pa.Table.from_batches(pieces), folder / f"{number}.parquet")
            pieces = []
    pq.write_table(pa.Table.from_batches(pieces, reader.schema), folder / "last.parquet")


def overhead_bytes(fleet):
    """Return all the store's bytes but those of the summaries' values, once replaced files have been deleted."""
    store = open_store(fleet)
    for name in stray_index_files(store.storage):
        store.storage.delete(name)
    values = 0
    for metadata in map(pq.read_metadata, DeltaTable(fleet / "store/summaries").file_uris()):
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(metadata.num_columns))
        lists = (each for each in chunks if each.path_in_schema.partition(".")[0] in ("steps", "offsets", "codes"))
        values += sum(each.total_compressed_size for each in lists)
    return sum(path.stat().st_size for path in fleet.glob("store/**/*") if path.is_file()) - values, values


def first_checkpoint(run):
    """Return a function that waits for a fit's first checkpoint, which comes after 20 s of steps."""

    def wait(process):
        while not any(run.glob("**/*.npz")):
            assert os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None, "the fit has failed"
            time.sleep(0.2)

    return wait


def main(folder, large):
    """Build the stores if they are not there, and measure."""
    sizes, commands, fleets = {"small": large // 10, "large": large}, Commands(), {}

    def ingest(name, size, *arguments, **options):
        command = words("ingest", *arguments, "--fleet", fleets[size], "--json")
        return commands.run(f"{name}, {size}", command, **options)

    for size, windows in sizes.items():
        built = folder / str(windows)
        if size == "large" and not built.exists():
            linked_copy(folder / str(sizes["small"]), built)
        apart(grow, built, windows)
        fleets[size] = linked_copy(built, folder / size)
        for diary in write_diaries(folder, windows):
            ingest(f"label {diary.stem}", size, "label", diary)
    overhead, values = apart(overhead_bytes, fleets["large"])
    apart(write_plain, fleets["large"], folder / "plain")
    for _ in range(TURNS):
        for size in sizes:
            windows = ingest("status", size, "status")["windows"]
            (folder / "hour.parquet").unlink(missing_ok=True)
            assert ingest("hour export", size, "export", folder / "hour.parquet", *HOUR)["windows"] > 4000
            ingest("serve start", size, "serve", "--port", 0, "--http", 0, until=lambda own: own.stdout.readline())
        counts = ingest("count", "large", "sql", COUNT.format("windows"))
        plain = [sys.executable, "-c", PLAIN_DUCKDB, COUNT.format(f"'{folder}/plain/*.parquet'")]
        assert commands.run("count, plain Parquet", plain) == counts
    assert sum(each["n"] for each in counts) == windows
    shutil.rmtree(folder / "run", ignore_errors=True)
    fit = words("trainer", "fit", "--fleet", fleets["large"], "--out", folder / "run")
    commands.run("fit to its first checkpoint, large", fit, until=first_checkpoint(folder / "run"))
    erased = ingest("erase", "large", "erase", "--subject", "s7", "--yes")["summaries"]
    theirs = sum(each["n"] for each in counts if each["subject"] == "s7")
    assert erased >= theirs == windows - ingest("status after erasing", "large", "status")["windows"]

    rows = ((name, f"{commands.median(name):.2f}", round(commands.peaks[name])) for name in commands.seconds)
    print_table(("command", "seconds", "peak MB"), rows, title=f"{windows:,} windows, on {os.cpu_count()} cores:")
    figures = {"windows": windows, "rss_mb": round(max(commands.peaks.values()))}
    for name in ("status", "hour export", "serve start"):
        ratio = commands.median(f"{name}, large") / commands.median(f"{name}, small")
        figures[f"{name.replace(' ', '_')}_10x"] = round(ratio, 2)
    figures["scan_ratio"] = round(commands.median("count, large") / commands.median("count, plain Parquet"), 2)
    figures |= {"overhead_bytes": round(overhead / windows, 2), "value_bytes": round(values / windows, 1)}
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=100_000_000, help="the size of the larger store")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench-store", help="where to keep the stores")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.windows)
