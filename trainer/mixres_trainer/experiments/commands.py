"""The commands under `trainer experiment`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic_core import to_json
from typer import Option

from mixres_shared import flags
from mixres_shared.command_line import new_app, print_json, print_table, printable
from mixres_shared.disk import write_atomically

if TYPE_CHECKING:
    from mixres_trainer.experiments.cells import Findings

app = new_app("Run the papers' simulations. Give a stopped one's command again to resume it.")

_PATTERN = "{label}/{id}.*"
_STEPS = 100
Data = Annotated[Path, Option(metavar="DIR", help="A folder of images, such as CIFAR-10's.", show_default=False)]
Pattern = Annotated[str, Option("--pattern", metavar="PATTERN", help="The fields in a path.")]
Models = Annotated[int, Option(min=20, max=100_000, metavar="N", help="Networks to train for each seed.")]
Steps = Annotated[int, Option(min=1, max=100_000, metavar="N", help="Optimiser steps of each network.")]
Seeds = Annotated[int, Option(min=1, max=1000, metavar="N", help="Repeats, with seeds from --seed up.")]
Out = Annotated[Path, Option(metavar="DIR", help="For the finished cells, the figures and the plot.")]


@app.command()
def bounds(
    data: Data,
    pattern: Pattern = _PATTERN,
    test: flags.TestPick = None,
    models: Models = 10_000,
    steps: Steps = _STEPS,
    seeds: Seeds = 5,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/bounds"),
    as_json: flags.Json = False,
) -> None:
    """Influence and its bounds as wavelet levels are removed: Figures 2 and 6, and Table 1."""
    from mixres_trainer.experiments import bounds, ensemble, images

    simulation = ensemble.Simulation(models, steps, seed=seed)
    _show("bounds", bounds.bounds(images.Images.read(data, pattern, test), out, simulation, seeds), out, as_json)


@app.command()
def tightness(
    data: Data,
    pattern: Pattern = _PATTERN,
    test: flags.TestPick = None,
    models: Models = 1000,
    steps: Steps = _STEPS,
    seeds: Seeds = 3,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/tightness"),
    as_json: flags.Json = False,
) -> None:
    """How tight the bounds are, by the network's depth and input size: appendix E."""
    from mixres_trainer.experiments import ensemble, images, tightness

    simulation = ensemble.Simulation(models, steps, seed=seed)
    _show(
        "tightness", tightness.tightness(images.Images.read(data, pattern, test), out, simulation, seeds), out, as_json
    )


@app.command()
def toy(
    data: Data,
    pattern: Pattern = _PATTERN,
    test: flags.TestPick = None,
    seeds: Seeds = 5,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/toy"),
    as_json: flags.Json = False,
) -> None:
    """Why a point of high resolution moves a linear classifier more: section 4.2."""
    from mixres_trainer.experiments import cells, images, toy

    read = images.Images.read(data, pattern, test)
    cells.claim(out)
    _show("toy", toy.toy(read, seed, seeds), out, as_json)


def _show(name: str, findings: "Findings", out: Path, as_json: bool) -> None:
    figures, plot = to_json(findings.figures, indent=1, inf_nan_mode="null"), out / f"{name}.svg"
    write_atomically(plot.with_suffix(".json"), figures)
    write_atomically(plot, findings.plot)
    if as_json:
        print_json(json.loads(figures) | {"plot": str(plot)})
        return
    for table in findings.tables:
        print_table(table.headings, table.rows, title=table.title)
    print(printable(f"± is a 95% interval over the seeds. The plot is {plot}, and the figures are beside it."))
