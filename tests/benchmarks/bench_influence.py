"""`make bench-influence`: how often the bounds hold, how well the plan chooses, and whether guided choice beats chance.

`ARGS` may name some of its parts: bounds, plan and choice. Finished results stay in build/bench-influence, so a
stopped run resumes. Remove that folder after changing the code.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import guided_choice
from mixres_ingest import Fleet
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.terminal import print_table
from mixres_trainer.evaluation.confidence import estimate
from recorded import TASKS, import_task, unpack
from reference import Reference
from running import ROOT, run_json

FOLDER = ROOT / "build" / "bench-influence"
SEEDS = range(5)
BUDGET = "2MB/day"


def bounds_hold():
    """Return the share of points whose variance ratio is within its bounds, at the level where that is lowest."""
    flags = ["--data", unpack("cifar10") / "train", "--out", FOLDER / "bounds"]
    levels = run_json("trainer", "experiment", "bounds", *flags, timeout=None)["levels"]
    shares = {removed: level["shares"] for removed, level in enumerate(levels) if removed}
    names = ("variance_ratio_in_bounds", "ratio_in_bounds", "difference_in_bounds")
    print_table(
        ("levels removed", *names),
        [(removed, *(f"{own[name]['mean']:.1%}" for name in names)) for removed, own in shares.items()],
    )
    return min((own["variance_ratio_in_bounds"] for own in shares.values()), key=lambda share: share["mean"])


def plans(task):
    """Return each seed's `trainer plan` for a store of the task's full-resolution, reduced and test windows."""
    paths = [FOLDER / f"plan-{task}-{seed}.json" for seed in SEEDS]
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        fleet = None if all(map(Path.exists, paths)) else import_task(Fleet(Path(scratch, "fleet")), task)
        for seed, path in zip(SEEDS, paths, strict=True):
            if not path.exists():
                print(f"Planning {task}, seed {seed}", file=sys.stderr)
                began = time.perf_counter()
                flags = ["--budget", BUDGET, "--seed", seed, "--fleet", fleet.folder]
                plan = run_json("trainer", "plan", *flags, cwd=scratch, timeout=None)
                path.write_text(json.dumps(plan | {"seconds": time.perf_counter() - began}))
    return [json.loads(path.read_text()) for path in paths]


def regret(reference, made):
    """Return the points of test accuracy by which the plans' choices trail the best candidate, with a margin.

    Every candidate that any plan in `made` found to fit the budget is trained and tested with all the seeds.
    """

    def option(candidate):
        return candidate["resolution"], candidate["full_share"]

    def trial(key):
        (resolution, share), seed = key
        whole = np.random.default_rng(seed).random(len(reference.windows)) < share
        return reference.test.trial(parse_resolution(resolution), whole, seed)

    fitting = {option(each): each for plan in made for each in plan["candidates"] if each["fits"]}
    found = reference.accuracies("candidates", [(each, seed) for each in fitting for seed in SEEDS], trial)
    points = {each: np.array([found[each, seed] for seed in SEEDS]) for each in fitting}
    best, chosen = max(points, key=lambda each: points[each].mean()), [option(plan["recommended"]) for plan in made]
    print_table(
        ("resolution", "full share", "bytes a window", "test accuracy", "times chosen"),
        [
            (
                each[0],
                f"{each[1]:.1%}",
                round(own["window_bytes"]),
                estimate(points[each]).spell(".1f"),
                chosen.count(each),
            )
            for each, own in sorted(fitting.items(), key=lambda item: item[1]["bytes_per_day"])
        ],
        title=f"{reference.name}: the candidates at {BUDGET}",
    )
    # Each seed's choice is judged by its mean over all seeds, and the margin adds the doubt about those means.
    by_choice = estimate([points[best].mean() - points[each].mean() for each in chosen])
    by_training = estimate(points[best] - np.mean([points[each] for each in chosen], axis=0))
    return {"mean": by_choice.mean, "margin": float(np.hypot(by_choice.margin, by_training.margin))}


def main(parts):
    """Run the named parts, and print their figures as JSON."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    figures = {}
    if "bounds" in parts:
        held = bounds_hold()
        figures |= {"bounds_hold": held["mean"], "bounds_hold_margin": held["margin"]}
    references = [Reference(task, FOLDER) for task in TASKS] if {"plan", "choice"} & parts else []
    if "plan" in parts:
        made = {each.name: plans(each.name) for each in references}
        regrets = {each.name: regret(each, made[each.name]) for each in references}
        figures["plan_regret"] = max(each["mean"] for each in regrets.values())
        for name, own in regrets.items():
            figures |= {f"plan_regret_{name}": own["mean"], f"plan_regret_{name}_margin": own["margin"]}
        figures["max_plan_seconds"] = max(plan["seconds"] for own in made.values() for plan in own)
    if "choice" in parts:
        figures |= guided_choice.compare(references, SEEDS)
    print(
        json.dumps(
            {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in figures.items()}
        )
    )


if __name__ == "__main__":
    main(set(sys.argv[1:] or ["bounds", "plan", "choice"]))
