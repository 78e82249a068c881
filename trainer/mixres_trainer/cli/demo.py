"""The command `trainer demo`."""

import importlib.util
import itertools
import signal
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mixres_shared import flags
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.terminal import print_json, print_table, printable
from mixres_trainer.cli.runs import Classes, Steps
from mixres_trainer.data.targets import parse_classes
from mixres_trainer.demo.steps import CommandFailed, Outcome, run_demo
from mixres_trainer.demo.task import AUTO, Task, complete, find_data
from mixres_trainer.evaluation.tables import METRIC_NAMES, spell
from mixres_trainer.runs.run import check_free


def demo(
    collection: flags.MixedCollectionFlags,
    reading: flags.ReadingFlags,
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="Your recordings, or `fsdd` to download spoken digits. [default: synthetic]"),
    ] = None,
    resolution: Annotated[
        str | None,
        Option(
            metavar="R",
            help="How windows are reduced, like wavelet:db2/3 or bands:16x8; or auto, to let `trainer plan` choose. "
            "[default: one that suits the stream, such as full@prd20 for a sensor]",
        ),
    ] = None,
    classes: Classes = None,
    model: flags.ModelName = None,
    steps: Steps = None,
    seed: flags.Seed = 0,
    broker: Annotated[str | None, Option(metavar="URL", help="Use this broker, not the embedded one.")] = None,
    trusted_network: flags.TrustedNetwork = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder. [default: demo/N]")] = None,
    as_json: flags.Json = False,
) -> None:
    """Run the whole loop: summarise, send, store, train, deploy and predict."""
    if importlib.util.find_spec("torch") is None:  # only the child processes load it, and they start much later
        raise ModuleNotFoundError(name="torch")
    if (model := model or "cnn") != "cnn":
        from mixres_trainer.training.recipe import check_family

        check_family(model)
    if resolution and resolution != AUTO:
        parse_resolution(resolution)
    parse_classes(flags.names(classes))
    out = out or next(folder for n in itertools.count(1) if not (folder := Path("demo", str(n))).exists())
    check_free(out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    asked = Task(**asdict(collection), reading=reading, resolution=resolution, classes=tuple(classes or ()))
    task = complete(find_data(asked, data, out / "recordings", seed))
    try:
        outcome = run_demo(task, out, model=model, steps=steps, seed=seed, broker=broker, is_trusted=trusted_network)
    except CommandFailed:
        raise Exit(1) from None
    if as_json:
        print_json(asdict(outcome))
    else:
        _print_outcome(outcome)


def _print_outcome(outcome: Outcome) -> None:
    name, spelled = METRIC_NAMES[outcome.metric].capitalize(), partial(spell, outcome.metric)
    rows = [
        ("Windows sent, stored", f"{outcome.windows_sent:,}, {outcome.windows_stored:,} (as {outcome.resolution})"),
        ("Their raw bytes", f"{outcome.raw_bytes:,}"),
        ("Bytes sent", f"{outcome.wire_bytes:,} ({outcome.raw_bytes / outcome.wire_bytes:.1f} times fewer)"),
        (f"{name} of a constant answer", spelled(outcome.score_trivial)),
        (f"{name} without the summaries", spelled(outcome.score_full_only)),
        (f"{name} with the summaries", spelled(outcome.score_mixed)),
        (f"{name} on the devices", f"{spelled(outcome.score_on_device)} ({outcome.predictions_stored:,} predictions)"),
    ]
    print()
    print_table(("", ""), rows, title=f"Results on {outcome.data}:")
    print(printable(f"The model is {outcome.model}"))
