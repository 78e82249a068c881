"""The demo's steps, in the order of the loop."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.terminal import printable
from mixres_trainer.demo.processes import CommandFailed, Processes
from mixres_trainer.demo.task import AUTO, Task
from mixres_trainer.trials import TRIAL_STEPS


@dataclass(frozen=True)
class Outcome:
    data: str
    resolution: str
    devices: int
    windows_sent: int
    windows_stored: int
    raw_bytes: int
    wire_bytes: int
    test_windows: int
    predictions_stored: int
    accuracy_full_only: float
    accuracy_mixed: float
    accuracy_on_device: float
    deploy_forced: bool
    """Whether `trainer deploy` refused the model, as it would for a real fleet."""
    model: str


def walk(
    task: Task, out: Path, *, model: str, steps: int | None, seed: int, broker: str | None, trusted_network: bool
) -> Outcome:
    fleet = Fleet(out / "fleet")
    in_fleet = ["--fleet", fleet.folder]
    trust = ["--trusted-network"] * trusted_network
    _say(f"The demo runs on {task.description}.")
    with Processes() as processes:
        _say("1. Start ingest, and import what is held at full resolution and what is held out.")
        service = processes.start(
            "ingest", "serve", *(["--broker", broker] if broker else ["--port", 0]), "--http", 0, *trust, *in_fleet
        )
        emulate = ["emulate", *task.flags(), "--broker", processes.first_line(service)["broker"], *trust, *in_fleet]
        processes.run("ingest", "import", *task.flags(), *in_fleet)
        resolution = task.resolution
        if resolution == AUTO:
            _say(
                "   Find the fewest bytes that lose at most a point, on the imported recordings that are not held out."
            )
            asked = ["--within", 1, "--full-share", 0, "--model", model, "--seed", seed]
            plan = processes.run(
                "trainer",
                "plan",
                *asked,
                *(["--steps", min(steps, TRIAL_STEPS)] if steps else []),
                "--out",
                out / "plan.toml",
                *in_fleet,
            )
            resolution = plan["recommended"]["resolution"]

        _say("2. Emulated devices summarise the other recordings, and send them as Parquet batches over MQTT.")
        sent = processes.run("device", *emulate, "--resolution", resolution)
        stored = processes.run("ingest", "status", *in_fleet)["devices"]

        _say("3. Train on the mix and, as a baseline with as many steps, on the full-resolution windows alone.")
        fit = ["fit", "--model", model, "--seed", seed, *(["--steps", steps] if steps else []), *in_fleet]
        half = {"OMP_NUM_THREADS": str(max(1, min(4, _cores() // 2)))}
        fitting = processes.start("trainer", *fit, "--out", out / "mixed", environment=half)
        # Two bars would overwrite each other, so the baseline is told that it has no terminal.
        baseline = processes.start(
            "trainer", *fit, "--full-only", "--out", out / "full-only", environment=half | {"TTY_COMPATIBLE": "0"}
        )
        mixed, full_only = processes.results(fitting, baseline)

        _say("4. Deploy the model. Devices verify it, classify the held-out recordings and send their predictions.")
        deploy, is_forced = ["deploy", out / "mixed", "--wait", 0, *in_fleet], False
        try:
            processes.run("trainer", *deploy)
        except CommandFailed:
            _say("   A real fleet would not get this model. These devices are only emulated, so the demo forces it.")
            processes.run("trainer", *deploy, "--force")
            is_forced = True
        processes.run("device", *emulate, "--held-out")

    predictions = fleet.predictions().filter(pc.field("label").is_valid())
    if not len(predictions):
        raise MixresError(f"No prediction reached the store. `ingest status --fleet {fleet.folder}` may say why.")
    return Outcome(
        data=task.description,
        resolution=str(resolution),
        devices=sent["devices"],
        windows_sent=sent["windows_sent"],
        windows_stored=sum(device["summaries"] for device in stored if device["wire_bytes"]),
        raw_bytes=sent["raw_bytes"],
        wire_bytes=sent["wire_bytes"],
        test_windows=mixed["test_windows"],
        predictions_stored=len(predictions),
        accuracy_full_only=full_only["accuracy"],
        accuracy_mixed=mixed["accuracy"],
        accuracy_on_device=pc.mean(pc.equal(predictions["prediction"], predictions["label"])).as_py(),
        deploy_forced=is_forced,
        model=str(Path(mixed["model"]).resolve()),
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
