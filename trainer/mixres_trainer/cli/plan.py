"""The commands `trainer influence` and `trainer plan`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from mixres_ingest import Fleet, Selection
from mixres_shared import flags
from mixres_shared.disk import write_atomically
from mixres_shared.terminal import print_json, print_table, printable
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.runs.run import free_file
from mixres_trainer.theory import DRAWS
from mixres_trainer.trials import TRIAL_STEPS

_log = logging.getLogger(__name__)

Steps = Annotated[int, Option(min=1, metavar="N", help="Optimiser steps of each model.")]
Test = Annotated[
    str | None, Option(metavar="FIELD=A,B", help="The test windows, which take no part. [default: as `fit` chooses]")
]


def influence(
    resolution: Annotated[
        list[str] | None,
        Option(metavar="R,R", help="Compare full resolution with these. [default: the store's, and two coarser]"),
    ] = None,
    draws: Annotated[int, Option(metavar="N", help="Models in the ensemble of each of three folds.")] = DRAWS,
    model: flags.ModelName = None,
    steps: Steps = TRIAL_STEPS,
    test: Test = None,
    seed: flags.Seed = 0,
    stream: flags.StreamName = None,
    version: flags.Version = None,
    device: flags.Devices = None,
    subject: flags.Subjects = None,
    label: flags.SelectedLabels = None,
    since: flags.Since = None,
    until: flags.Until = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The plot. [default: influence.svg]")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Show how much less a window teaches as a summary, by resolution, class and subject."""
    path = free_file(out, "influence.svg")
    from mixres_trainer.theory import findings as showing
    from mixres_trainer.theory import study

    found = study.influence(
        Fleet(fleet),
        stream=stream,
        version=version,
        selection=Selection(**flags.selection(device, subject, label, None), since=since, until=until),
        resolutions=flags.names(resolution),
        model=model,
        test=test,
        draws=draws,
        steps=steps,
        seed=seed,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, showing.plot(found))
    if as_json:
        print_json(found.model_dump(mode="json") | {"plot": str(path)})
        _warn(found.caveats)
    else:
        _print(showing.tables(found), [showing.READING, *found.caveats, f"The plot is {path}"])


def plan(
    budget: Annotated[str | None, Option(metavar="2MB/day", help="The best accuracy for a device's bytes.")] = None,
    within: Annotated[
        float | None, Option(metavar="POINTS", help="The fewest bytes that lose no more accuracy. [default: 1]")
    ] = None,
    windows: Annotated[
        str | None, Option(metavar="500/day", help="What a device senses. [default: without pause; images, 1/min]")
    ] = None,
    resolution: Annotated[list[str] | None, Option(metavar="R,R", help="Choose only among these.")] = None,
    full_share: Annotated[str | None, Option(metavar="5%", help="Fix the share at full resolution.")] = None,
    batch_delay: Annotated[
        str | None, Option(metavar="5min", help="Fix the batch delay. [default: 5min, or up to 6h for a tight budget]")
    ] = None,
    model: flags.ModelName = None,
    steps: Steps = TRIAL_STEPS,
    test: Test = None,
    seed: flags.Seed = 0,
    stream: flags.StreamName = None,
    version: flags.Version = None,
    device: flags.Devices = None,
    subject: flags.Subjects = None,
    label: flags.SelectedLabels = None,
    since: flags.Since = None,
    until: flags.Until = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The policy. Its plot goes beside it. [default: plan.toml]")
    ] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Find what devices should send, by trying it on the full-resolution windows at hand, and write that policy."""
    from mixres_trainer.planning import plan as showing
    from mixres_trainer.planning import planner as command

    found = command.plan(
        Fleet(fleet),
        budget=budget,
        within=within,
        windows=windows,
        resolutions=flags.names(resolution),
        full_share=full_share,
        batch_delay=batch_delay,
        stream=stream,
        version=version,
        selection=Selection(**flags.selection(device, subject, label, None), since=since, until=until),
        model=model,
        test=test,
        steps=steps,
        seed=seed,
        out=out,
    )
    if as_json:
        print_json(found.model_dump(mode="json"))
        _warn(found.caveats)
    else:
        written = f"The plot is {found.plot}. To put the plan in force: ingest policy {found.policy}"
        _print([showing.table(found)], [*showing.advice(found), *found.caveats, written])


def _print(tables: Iterable[Table], lines: Iterable[str]) -> None:
    for table in tables:
        print_table(table.headings, table.rows, title=table.title)
    for line in lines:
        print(printable(line))


def _warn(caveats: Iterable[str]) -> None:
    for caveat in caveats:
        _log.warning("%s", printable(caveat))
