"""The `trainer` command. torch takes seconds to load, so only the commands that need it import it."""

import importlib.util
import itertools
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mixres_ingest import Fleet, Selection
from mixres_shared import flags
from mixres_shared.command_line import new_app, print_json, print_table, printable
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.signal.resolution import parse_resolution
from mixres_trainer import deploying
from mixres_trainer.demo.processes import CommandFailed
from mixres_trainer.demo.task import Task, fsdd_task, settle, synthetic_task
from mixres_trainer.demo.walk import Outcome, walk
from mixres_trainer.runs import check_free

app = new_app("Fit models on a fleet's store, and deploy them to its devices.")

ModelName = Annotated[str, Option("--model", metavar="NAME", help="The kind of model: cnn.")]
Steps = Annotated[int | None, Option(min=1, metavar="N", help="Optimiser steps. [default: 2000]")]


@app.command()
def demo(
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="Your recordings, or `fsdd` to download spoken digits. [default: synthetic]"),
    ] = None,
    pattern: flags.Pattern = None,
    rate: flags.Rate = None,
    window: flags.WindowSeconds = None,
    resolution: flags.ResolutionText = None,
    model: ModelName = "cnn",
    full: flags.FullPick = None,
    test: flags.TestPick = None,
    seed: flags.Seed = 0,
    steps: Steps = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    label_column: flags.LabelColumn = None,
    decimal: flags.Decimal = None,
    timezone: flags.Timezone = None,
    labels: flags.Labels = None,
    broker: Annotated[str | None, Option(metavar="URL", help="Use this broker, not the embedded one.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder. [default: demo/N]")] = None,
    as_json: flags.Json = False,
) -> None:
    """Run the whole loop: summarise, send, store, train, deploy and classify."""
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
    if model != "cnn":
        from mixres_trainer.models import check_model

        check_model(model)
    if resolution:
        parse_resolution(resolution)
    out = out or next(folder for n in itertools.count(1) if not (folder := Path("demo", str(n))).exists())
    check_free(out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    options = ReadOptions(rate, time_column, time_unit, label_column, decimal, timezone, labels)
    task = Task(Path(data or ""), pattern, options, window, resolution, full, test)
    if data is None:
        if pattern or options != ReadOptions():
            raise MixresError("--pattern, --rate and the like describe recordings. Name their folder with --data.")
        task = synthetic_task(task, out / "recordings", seed)
    elif data == "fsdd" and not (pattern and task.data.is_dir()):
        task = fsdd_task(task)
    try:
        outcome = walk(settle(task), out, model=model, steps=steps, seed=seed, broker=broker)
    except CommandFailed:
        raise Exit(1) from None
    if as_json:
        print_json(asdict(outcome))
    else:
        _print_outcome(outcome)


@app.command()
def fit(
    model: ModelName = "cnn",
    test: flags.TestPick = None,
    full_only: Annotated[bool, Option("--full-only", help="Leave the summaries out, as a baseline.")] = False,
    steps: Steps = None,
    seed: flags.Seed = 0,
    stream: flags.StreamName = None,
    version: flags.Version = None,
    device: flags.Devices = None,
    subject: flags.Subjects = None,
    label: flags.SelectedLabels = None,
    resolution: flags.Resolutions = None,
    since: flags.Since = None,
    until: flags.Until = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. [default: in the fleet's runs]")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Train on the store's mixed resolutions, test, and write an ONNX model."""
    from mixres_trainer import fitting

    selection = Selection(**flags.selection(device, subject, label, resolution), since=since, until=until)
    run = fitting.fit(
        Fleet(fleet),
        stream=stream,
        version=version,
        selection=selection,
        model=model,
        test=test,
        full_only=full_only,
        steps=steps,
        seed=seed,
        out=out,
    )
    if as_json:
        print_json({**run.model_dump(mode="json"), "run": str(run.folder), "model": str(run.model)})
        return
    scores = run.accuracy_by_resolution
    rows = [
        (each, run.train_windows.get(each, 0), f"{scores[each]:.1%}" if each in scores else "")
        for each in scores | run.train_windows
    ]
    title = f"Accuracy {run.accuracy:.1%} on {run.test_windows:,} held-out windows ({run.test_split})"
    print_table(("resolution", "training windows", "test accuracy"), rows, title=title)
    print(printable(f"Wrote {run.model}. Send it to the devices with `trainer deploy`."))


@app.command()
def deploy(
    run: Annotated[
        Path | None, Argument(help="A run's folder. [default: the fleet's latest]", show_default=False)
    ] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Sign a run's model as a release. `ingest serve` delivers it, also to devices that connect later."""
    number = deploying.deploy(Fleet(fleet), run)
    if as_json:
        print_json({"release": number})
    else:
        print(f"Signed release {number}. `ingest serve` delivers it, and `ingest status` shows who runs it.")


def _print_outcome(outcome: Outcome) -> None:
    rows = [
        ("Windows sent, stored", f"{outcome.windows_sent:,}, {outcome.windows_stored:,} (as {outcome.resolution})"),
        ("Their raw bytes", f"{outcome.raw_bytes:,}"),
        ("Bytes sent", f"{outcome.wire_bytes:,} ({outcome.raw_bytes / outcome.wire_bytes:.1f} times fewer)"),
        ("Accuracy without the summaries", f"{outcome.accuracy_full_only:.1%}"),
        ("Accuracy with the summaries", f"{outcome.accuracy_mixed:.1%}"),
        ("Accuracy on the devices", f"{outcome.accuracy_on_device:.1%} ({outcome.predictions_stored:,} predictions)"),
    ]
    print()
    print_table(("", ""), rows, title=f"Results on {outcome.data}:")
    print(printable(f"The model is {outcome.model}"))
