"""The `trainer` command. torch takes seconds to load, so only the commands that need it import it."""

import importlib.util
import itertools
import logging
import os
import shlex
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mixres_ingest import Fleet, Selection
from mixres_shared import flags
from mixres_shared.command_line import App
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.terminal import print_json, print_table, printable
from mixres_trainer.cli import experiment as experiments
from mixres_trainer.cli import plan as advising
from mixres_trainer.cli import runs as commands
from mixres_trainer.demo.processes import CommandFailed
from mixres_trainer.demo.steps import Outcome, walk
from mixres_trainer.demo.task import AUTO, Task, fsdd_task, settle, synthetic_task
from mixres_trainer.evaluation import tables
from mixres_trainer.evaluation.metrics import Evaluation
from mixres_trainer.runs.run import Run, check_free, latest_run

app = App("Fit models on a fleet's store, and deploy them to its devices.")

_log = logging.getLogger(__name__)

Steps = Annotated[int | None, Option(min=1, metavar="N", help="Optimiser steps. [default: the recipe's]")]


@app.command()
def demo(
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="Your recordings, or `fsdd` to download spoken digits. [default: synthetic]"),
    ] = None,
    pattern: flags.Pattern = None,
    rate: flags.Rate = None,
    window: flags.WindowSeconds = None,
    resolution: Annotated[
        str | None,
        Option(
            metavar="R",
            help="How windows are reduced, like wavelet:db2/3 or bands:16x8; or auto, to let `trainer plan` choose. "
            "[default: one that suits the stream, such as bands:32x32@dct2.4 for sound]",
        ),
    ] = None,
    model: flags.ModelName = None,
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
    trusted_network: flags.TrustedNetwork = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder. [default: demo/N]")] = None,
    as_json: flags.Json = False,
) -> None:
    """Run the whole loop: summarise, send, store, train, deploy and classify."""
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
    if model not in (None, "cnn"):
        from mixres_trainer.training.recipe import check_family

        check_family(model)
    if resolution and resolution != AUTO:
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
        outcome = walk(
            settle(task),
            out,
            model=model or "cnn",
            steps=steps,
            seed=seed,
            broker=broker,
            trusted_network=trusted_network,
        )
    except CommandFailed:
        raise Exit(1) from None
    if as_json:
        print_json(asdict(outcome))
    else:
        _print_outcome(outcome)


@app.command()
def fit(
    model: flags.ModelName = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="A paper's recipe, like vit-cifar, or a TOML file of your own.")
    ] = None,
    start_from: Annotated[Path | None, Option("--from", metavar="RUN", help="Fine-tune this run's model.")] = None,
    test: flags.TestPick = None,
    folds: Annotated[int | None, Option(min=2, metavar="K", help="Also cross-validate, by subject.")] = None,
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
    """Train on the store's mixed resolutions, test, and write an ONNX model. Repeat a killed fit to resume it."""
    from mixres_trainer.runs import fit as fitting

    selection = Selection(**flags.selection(device, subject, label, resolution), since=since, until=until)
    run = fitting.fit(
        Fleet(fleet),
        stream=stream,
        version=version,
        selection=selection,
        model=model,
        recipe=recipe,
        start_from=start_from,
        test=test,
        folds=folds,
        full_only=full_only,
        steps=steps,
        seed=seed,
        out=out,
    )
    if run.config["processes"] > 1 and os.environ.get("RANK") != "0":
        return
    if as_json:
        print_json(
            {**run.model_dump(mode="json"), "run": str(run.folder), "model": str(run.model), "report": str(run.report)}
        )
        _warn(run)
        return
    _print_results(run, tables.by_resolution(run), *([tables.by_fold(run.folds)] if run.folds else []))
    deploy = shlex.join(["trainer", "deploy", *([str(run.folder)] if out or full_only else [])])
    print(printable(f"Wrote {run.model} and {run.report.name}. Send the model to the devices with `{deploy}`."))


@app.command()
def evaluate(
    run: flags.RunFolder = None,
    test: Annotated[
        str | None, Option(metavar="FIELD=A,B", help="Test on these windows of today's store. [default: the run's own]")
    ] = None,
    version: Annotated[str | None, Option(metavar="V", help="The store's version. [default: the run's]")] = None,
    resolution: Annotated[list[str] | None, Option(metavar="R,R", help="Reduce the test windows to these.")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Give a model's accuracy, macro F1 and latency at each resolution, by class and by subject."""
    chosen = run or latest_run(fleet).folder
    Run.open(chosen)
    from mixres_trainer.runs import evaluate as evaluating

    resolutions = flags.names(resolution)
    found = evaluating.evaluate(chosen, Fleet(fleet), test=test, version=version, resolutions=resolutions)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        _print_results(found, tables.by_resolution(found), tables.by_class(found), tables.by_subject(found))


@app.command()
def export(
    run: flags.RunFolder = None,
    int8: Annotated[bool, Option("--int8", help="Quantise, if that is faster or smaller for under a point.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="The model file. [default: in the run's folder]")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Write a run's weights as one ONNX file for all sizes, checked against torch."""
    chosen = Run.open(run) if run else latest_run(fleet)
    from mixres_trainer.runs import export as command

    done = command.export(chosen, out, int8=int8, data=Fleet(fleet))
    if as_json:
        print_json(asdict(done) | {"model": str(done.model)})
        return
    print(f"The float model is within {done.onnx_max_error:.1g} of torch at every size that was tried.")
    if done.int8:
        print(done.int8)
    print(printable(f"The model is {done.model}"))


app.command()(commands.deploy)
app.command()(commands.rollback)
app.command()(advising.influence)
app.command()(advising.plan)
app.add_typer(experiments.app, name="experiment")


def _print_results(found: Evaluation, *shown: tables.Table) -> None:
    print(printable(tables.headline(found)), end="\n\n")
    for table in shown:
        print_table(table.headings, table.rows, title=table.title)
    for caveat in found.caveats:
        print(printable(caveat))


def _warn(found: Evaluation) -> None:
    for caveat in found.caveats:
        _log.warning("%s", printable(caveat))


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
