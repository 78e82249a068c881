"""`make bench-trainer`: accuracy of the default models, the loop's overhead, ARRN's skipping, export and memory."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from making import audio, image
from mixres_ingest import Fleet, import_recordings
from mixres_shared.model import ModelCard, open_session
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_shared.terminal import print_table
from mixres_trainer.onnx_export.graph import finish, largest_error, trace, trial_batches
from mixres_trainer.training.initialisation import new_classifier
from mixres_trainer.training.loop import Loop
from mixres_trainer.training.process_group import ProcessGroup
from mixres_trainer.training.recipe import FAMILIES, load_recipe
from recorded import TASKS, import_task
from running import run_json
from tones import job

TIMED_STEPS = 96
ROUNDS = 7
CACHE_MB = 32
SMALL_STORE = 20_000
"""Windows of 3 kB, and so twice the cache."""
PAPERS = {
    "resnet18-cifar10": (image(), "lowpass:8"),
    "vit-cifar": (image(), "lowpass:8"),
    "audionet-audiomnist": (audio(4000, 4000), "lowpass:240"),
    "vit-audiomnist": (audio(4000, 4000), "lowpass:240"),
    "arrn-cifar10": (image(), "lowpass:8"),
    "arrn-cifar100": (image(), "lowpass:8"),
    "arrn-tinyimagenet": (image(64, 64), "lowpass:16"),
    "arrn-stl10": (image(96, 96), "lowpass:24"),
    "arrn-1d": (audio(4000, 4000), "lowpass:240"),
}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def loop_overhead(fleet, model, cache_mb, folder):
    """The real loop and a bare one take turns on the same model. The median of the rounds' ratios."""
    recipe = load_recipe({"base": model, "cache_mb": cache_mb}, steps=TIMED_STEPS)
    own = job(fleet.dataset(), recipe.model_dump(exclude_none=True))
    with own.loaded(folder):
        batches, classifier = own.batches(), own.classifier
        classifier.input.calibrate(batches.sample)
        ready = [
            (each.inputs, each.targets.argmax(1)) for each in batches.prepare(0, list(islice(own.mix.draws(0), 16)))
        ]
        loop = Loop(classifier, own.mix, batches, recipe, ProcessGroup(), fine_tunes=False)
        optimiser = recipe.optimiser.build(classifier)

        def real():
            loop.train(seed=0, checkpoint=folder / "checkpoint.npz", fingerprint="", probe=dict, title=model)
            (folder / "checkpoint.npz").unlink()

        def bare():
            classifier.train()
            for inputs, targets in ready * (TIMED_STEPS // len(ready)):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(classifier(inputs), targets).backward()
                optimiser.step()

        return statistics.median(seconds(real) / seconds(bare) for _ in range(ROUNDS))


def export_paper(name):
    """With random weights, and batch statistics from noise."""
    torch.manual_seed(0)
    stream, low = PAPERS[name]
    front_end, resolutions = FrontEnd.of(stream, "waveform"), (FULL, parse_resolution(low))
    classifier = new_classifier(front_end, load_recipe(name), resolutions, 10, None)
    with torch.no_grad():
        for resolution in resolutions * 10:
            classifier(torch.randn(2, len(stream.channels), *front_end.size(resolution)))
    card = ModelCard(tuple("0123456789"), front_end, resolutions)
    content = finish(trace(classifier, card), card)
    return content, largest_error(classifier, content, trial_batches(classifier, card))


def arrn_speedup(content):
    session = open_session(content)
    large, small = ({"window": np.random.default_rng(0).random((32, 3, side, side), np.float32)} for side in (32, 8))
    return statistics.median(
        seconds(lambda: session.run(None, large)) / seconds(lambda: session.run(None, small)) for _ in range(ROUNDS)
    )


def peak_mb(folder, windows):
    """Of a whole `trainer fit`, on six channels of noise."""
    (folder / "data").mkdir(parents=True)
    for number in range(windows // 500):
        samples = np.random.default_rng(number).integers(-2000, 2000, (6, 500 * 128)) * (1.0 + number % 4)
        table = pa.table(dict(zip("abcdef", samples, strict=True)))
        pq.write_table(table, folder / "data" / f"{number % 4}_{number // 4 % 10}_{number}.parquet")
    import_recordings(Fleet(folder / "fleet"), folder / "data", pattern="{label}_{subject}_{take}.parquet", rate_hz=50)
    (folder / "recipe.toml").write_text(f"cache_mb = {CACHE_MB}\nsteps = 300")
    # A child's ru_maxrss would start from this process's.
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    script += "from mixres_trainer.__main__ import main; main()"
    status = subprocess.check_output(
        [sys.executable, "-c", script, "fit", "--recipe", "recipe.toml"], cwd=folder, text=True
    )
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main(folder):
    fleets, fits = {task: import_task(Fleet(folder / task), task) for task in TASKS}, {}
    for task, model in product(TASKS, FAMILIES):
        print(f"Fitting {model} on {task}", file=sys.stderr)
        began = time.perf_counter()
        run = run_json("trainer", "fit", "--model", model, "--fleet", fleets[task].folder, timeout=3600)
        run["seconds"] = time.perf_counter() - began
        run["overheads"] = [loop_overhead(fleets[task], model, cache_mb, folder) for cache_mb in (1024, 0)]
        fits[task, model] = run
    print_table(
        ("task", "model", "accuracy", "on summaries", "seconds", "overhead", "from disk", "ONNX error"),
        [
            (
                *case,
                *(f"{run['accuracy_by_resolution'][each]:.1%}" for each in run["train_windows"]),
                round(run["seconds"]),
                *(f"{each:.2f}" for each in run["overheads"]),
                f"{run['onnx_max_error']:.1e}",
            )
            for case, run in fits.items()
        ],
    )
    files = {name: export_paper(name) for name in PAPERS}
    print_table(
        ("recipe", "MB", "ONNX error"),
        [(name, f"{len(content) / 1e6:.1f}", f"{error:.1e}") for name, (content, error) in files.items()],
    )
    peaks = {count: peak_mb(folder / str(count), count) for count in (SMALL_STORE, 10 * SMALL_STORE)}
    print_table(("windows", "peak MB"), [(count, round(peak)) for count, peak in peaks.items()])
    figures = {
        "min_accuracy": min(run["accuracy"] for run in fits.values()),
        "max_fit_seconds": max(run["seconds"] for run in fits.values()),
        "loop_overhead": max(each for run in fits.values() for each in run["overheads"]),
        "arrn_speedup": arrn_speedup(files["arrn-cifar10"][0]),
        "onnx_max_error": max(*(run["onnx_max_error"] for run in fits.values()), *(each for _, each in files.values())),
        "rss_ratio_10x": peaks[10 * SMALL_STORE] / peaks[SMALL_STORE],
    }
    print(json.dumps({key: float(f"{value:.3g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        main(Path(scratch))
