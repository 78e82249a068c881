"""`make bench-trainer`: accuracy of the default models, the loop's overhead, ARRN's skipping, export and memory.

`ARGS` may name some of its parts: fits, export and memory.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from making import FRUGAL, audio, image
from mixres_ingest import Fleet, import_recordings
from mixres_shared.model import ModelCard, open_session
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_shared.tasks import ClassTask
from mixres_shared.terminal import print_table
from mixres_trainer.onnx_export.graph import finish, largest_error, trace, trial_batches
from mixres_trainer.training.initialisation import new_classifier
from mixres_trainer.training.loop import Loop
from mixres_trainer.training.objective import Objective
from mixres_trainer.training.process_group import ProcessGroup
from mixres_trainer.training.recipe import FAMILIES, load_recipe
from recorded import TASKS, unpack
from running import run_json
from tones import job

TIMED_STEPS = 96
ROUNDS = 5
CACHE_MB = 8
STORE_WINDOWS = (20_000, 200_000)
"""The two stores whose fits are compared for memory. Even the smaller one overflows the cache."""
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
"""The stream and the low resolution with which each paper's recipe is exported."""


def seconds(work):
    """Return how long a call of `work` takes."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def import_at_default(fleet, data, *, full, rest, test=None, **reading):
    """Import the `full` and `test` recordings whole, and the `rest` as coarse summaries."""
    import_recordings(fleet, data, full=full, test=test, **reading)
    coarse = parse_resolution("bands:32x32@dct2.4" if fleet.dataset().stream.kind == "audio" else FRUGAL)
    import_recordings(fleet, data, full=rest, resolution=str(coarse), **reading)
    return coarse


def loop_overhead(fleet, used, cache_mb, folder):
    """Return the real loop's time over a bare torch loop's, as the median of rounds in which they take turns."""
    recipe = load_recipe(used | {"cache_mb": cache_mb}, steps=TIMED_STEPS)
    own = job(fleet.dataset(), recipe.model_dump(exclude_none=True))
    with own.loaded(folder):
        batches, classifier = own.batches(), own.classifier
        classifier.input.calibrate(batches.sample)
        ready = [
            (each.inputs, each.targets.argmax(1)) for each in batches.prepare(0, list(islice(own.sampler.draws(0), 16)))
        ]
        objective = Objective(classifier, own.kind, recipe, own.sampler.sizes)
        loop = Loop(classifier, own.sampler, batches, objective, recipe, ProcessGroup(), fine_tunes=False)
        optimiser = recipe.optimiser.build(classifier)

        def real():
            loop.train(seed=0, checkpoint=folder / "checkpoint.npz", fingerprint="", probe=dict, title="Timing")
            (folder / "checkpoint.npz").unlink()

        def bare():
            classifier.train()
            for inputs, targets in ready * (TIMED_STEPS // len(ready)):
                optimiser.zero_grad()
                with recipe.autocast("cpu"):
                    loss = torch.nn.functional.cross_entropy(classifier(inputs), targets)
                loss.backward()
                with recipe.autocast("cpu"):
                    optimiser.step()

        return statistics.median(seconds(real) / seconds(bare) for _ in range(ROUNDS))


def export_paper(name):
    """Export a paper's recipe with random weights, and return the ONNX file and its largest error against torch."""
    torch.manual_seed(0)
    stream, low = PAPERS[name]
    front_end, resolutions = FrontEnd.of(stream, "waveform"), (FULL, parse_resolution(low))
    task = ClassTask(labels=tuple("0123456789"))
    classifier = new_classifier(front_end, load_recipe(name), resolutions, task, None)
    with torch.no_grad():
        for resolution in resolutions * 10:
            classifier(torch.randn(2, len(stream.channels), *front_end.size(resolution)))
    card = ModelCard(task, front_end, resolutions)
    content = finish(trace(classifier, card), card)
    return content, largest_error(classifier, content, trial_batches(classifier, card))


def arrn_speedup(content):
    """Return how many times faster onnxruntime runs the model on 8×8 images than on 32×32, in batches of 32."""
    session = open_session(content)
    large, small = ({"window": np.random.default_rng(0).random((32, 3, side, side), np.float32)} for side in (32, 8))
    return statistics.median(
        seconds(lambda: session.run(None, large)) / seconds(lambda: session.run(None, small)) for _ in range(ROUNDS)
    )


def peak_bytes(folder, windows):
    """Return the peak memory of `trainer fit` on that many windows of noise, a tenth of them at full resolution."""
    (folder / "data").mkdir(parents=True)
    for number in range(windows // 500):
        samples = np.random.default_rng(number).integers(-2000, 2000, (6, 500 * 128)) * (1.0 + number % 4)
        table = pa.table(dict(zip("abcdef", samples, strict=True)))
        pq.write_table(table, folder / "data" / f"{number % 4}_{number // 4 % 10}_{number}.parquet")
    picks = {"full": "subject=0", "rest": "subject=1,2,3,4,5,6,7,8,9"}
    reading = {"pattern": "{label}_{subject}_{take}.parquet", "rate_hz": 50}
    import_at_default(Fleet(folder / "fleet"), folder / "data", **picks, **reading)
    (folder / "recipe.toml").write_text(f"cache_mb = {CACHE_MB}\nsteps = 300")
    # The child reports its own peak, because its ru_maxrss would start from this process's.
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    script += "from mixres_trainer.__main__ import main; main()"
    status = subprocess.check_output(
        [sys.executable, "-c", script, "fit", "--recipe", "recipe.toml"], cwd=folder, text=True
    )
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure_fits(folder):
    """Fit each default model on each reference task, and time its loop against a bare one."""
    runs, rows = [], []
    for name, task in TASKS.items():
        fleet, picks = Fleet(folder / name), {key: task[key] for key in ("full", "rest", "test")}
        default = str(import_at_default(fleet, unpack(task["data"]), **picks, **task["reading"]))
        for model in FAMILIES:
            print(f"Fitting {model} on {name} at {default}", file=sys.stderr)
            began = time.perf_counter()
            run = run_json("trainer", "fit", "--model", model, "--fleet", fleet.folder, timeout=3600)
            run["seconds"] = time.perf_counter() - began
            run["overheads"] = [loop_overhead(fleet, run["config"]["recipe"], each, folder) for each in (1024, 0)]
            accuracies = (f"{each:.1%}" for each in (run["accuracy"], run["accuracy_by_resolution"][default]))
            overheads = (f"{each:.2f}" for each in run["overheads"])
            rows.append((name, model, *accuracies, round(run["seconds"]), *overheads, f"{run['onnx_max_error']:.1e}"))
            runs.append(run)
    print_table(("task", "model", "accuracy", "on summaries", "seconds", "overhead", "from disk", "ONNX error"), rows)
    return {
        "min_accuracy": min(run["accuracy"] for run in runs),
        "max_fit_seconds": max(run["seconds"] for run in runs),
        "loop_overhead": max(each for run in runs for each in run["overheads"]),
        "onnx_max_error": max(run["onnx_max_error"] for run in runs),
    }


def measure_export(_folder):
    """Export each paper's model, and time what the CIFAR-10 ARRN saves on small images."""
    files = {name: export_paper(name) for name in PAPERS}
    print_table(
        ("recipe", "MB", "ONNX error"),
        [(name, f"{len(content) / 1e6:.1f}", f"{error:.1e}") for name, (content, error) in files.items()],
    )
    return {
        "arrn_speedup": arrn_speedup(files["arrn-cifar10"][0]),
        "onnx_max_error": max(error for _, error in files.values()),
    }


def measure_memory(folder):
    """Find what each further window adds to a fit's peak memory. The difference leaves out torch's fixed cost."""
    peaks = [peak_bytes(folder / str(count), count) for count in STORE_WINDOWS]
    print_table(("windows", "peak MB"), zip(STORE_WINDOWS, (round(peak / 1e6) for peak in peaks), strict=True))
    return {"rss_bytes_per_window": (peaks[1] - peaks[0]) / (STORE_WINDOWS[1] - STORE_WINDOWS[0])}


PARTS = {"fits": measure_fits, "export": measure_export, "memory": measure_memory}


def main(folder, parts):
    """Run the named parts, and print their figures as JSON. Where two parts give one figure, the larger stands."""
    figures = {}
    for measure in [PARTS[name] for name in parts]:
        figures |= {key: max(value, figures.get(key, value)) for key, value in measure(folder).items()}
    print(json.dumps({key: float(f"{value:.3g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        main(Path(scratch), sys.argv[1:] or PARTS)
