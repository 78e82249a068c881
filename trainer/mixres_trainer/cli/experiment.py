"""The commands under `trainer experiment`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic_core import to_json
from typer import Option

from mixres_shared import flags
from mixres_shared.amounts import parse_share
from mixres_shared.command_line import App
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.terminal import print_json, print_table, printable

if TYPE_CHECKING:
    from mixres_trainer.papers.results import Findings

app = App("Run the papers' simulations and experiments. Give a stopped one's command again to resume it.")

_PATTERN = "{label}/{id}.*"
_STEPS = 100
_WINDOWS = 4000
_TRAINING = {
    "ratio": "Subset and Ratio: what low-resolution windows add to a share at full resolution, also at equal steps.",
    "size": "Downsampled and Size, and what they store: Figures 4 and 5.",
    "ablations": "The loss's weights and scale consistency: Tables 2 and 3.",
    "arrn": "ARRN's accuracy and time by resolution, with and without skipping and Laplacian dropout, beside a CNN.",
}
_SHARES = {"ratio": (0.1, 0.3, 0.7), "size": (0.1,), "ablations": (0.1,), "arrn": ()}
_PAPERS_SHARES = _SHARES | {"ratio": tuple(n / 10 for n in range(1, 10)), "ablations": (0.1, 0.3, 0.5, 0.7, 0.9)}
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
    from mixres_trainer.papers import bounds
    from mixres_trainer.papers import simulation as ensemble
    from mixres_trainer.papers import simulation as images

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
    from mixres_trainer.papers import bounds as tightness
    from mixres_trainer.papers import simulation as ensemble
    from mixres_trainer.papers import simulation as images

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
    from mixres_trainer.papers import results as cells
    from mixres_trainer.papers import simulation as images
    from mixres_trainer.papers import toy

    read = images.Images.read(data, pattern, test)
    cells.claim(out)
    _show("toy", toy.toy(read, seed, seeds), out, as_json)


def _training_command(name: str) -> Callable[..., None]:
    def command(
        data: Annotated[
            Path,
            Option(
                metavar="DIR",
                help="Recordings; or CIFAR-10, CIFAR-100, STL-10, AudioMNIST or TinyImageNet, as published.",
                show_default=False,
            ),
        ],
        pattern: flags.Pattern = None,
        test: flags.TestPick = None,
        paper: Annotated[
            bool, Option("--paper", help="At full size: the paper's recipe, all windows, all shares and five seeds.")
        ] = False,
        model: flags.ModelName = None,
        recipe: Annotated[
            str | None, Option(metavar="NAME|FILE", help="[default: the paper's, with a small model]")
        ] = None,
        share: Annotated[
            list[str] | None, Option(metavar="A,B", help="Of the windows, those at full resolution, like 10%.")
        ] = None,
        resolution: Annotated[
            list[str] | None, Option(metavar="R,R", help="The low resolutions. [default: the paper's, in proportion]")
        ] = None,
        windows: Annotated[
            int | None, Option(min=20, metavar="N", help=f"The most to train on, and to test on. [default: {_WINDOWS}]")
        ] = None,
        epochs: Annotated[
            int | None, Option(min=1, max=10**6, metavar="N", help="[default: 100; 40 for images; 15 for an ARRN]")
        ] = None,
        seeds: Annotated[int | None, Option(min=1, max=1000, metavar="N", help="Repeats. [default: 3]")] = None,
        seed: flags.Seed = 0,
        full_rate: Annotated[
            float | None, Option(min=0.001, max=1e7, metavar="HZ", help="Resample to this, as full resolution.")
        ] = None,
        rate: flags.Rate = None,
        window: flags.WindowSeconds = None,
        time_column: flags.TimeColumn = None,
        time_unit: flags.TimeUnit = None,
        label_column: flags.LabelColumn = None,
        decimal: flags.Decimal = None,
        timezone: flags.Timezone = None,
        labels: flags.Labels = None,
        out: Out = Path("experiments/fits"),
        as_json: flags.Json = False,
    ) -> None:
        from mixres_shared.recordings import ReadOptions
        from mixres_trainer.papers import arrn_curve as skipping
        from mixres_trainer.papers import corpus, fits
        from mixres_trainer.papers import mixed_resolution as mixing

        lows, shares = flags.names(resolution), _shares(name, flags.names(share), paper)
        if name in ("ratio", "ablations") and len(lows) > 1:
            raise MixresError(f"`{name}` takes one --resolution. `size` compares several.")
        reading = corpus.Reading(
            pattern=pattern,
            test=test,
            options=ReadOptions(rate, time_column, time_unit, label_column, decimal, timezone, labels),
            window_seconds=window,
            full_rate_hz=full_rate,
            most_windows=windows or (None if paper else _WINDOWS),
        )
        repeats = range(seed, seed + (seeds or (5 if paper else 3)))
        scale = fits.Scale(paper=paper, recipe=recipe, epochs=epochs, seeds=repeats)
        if name == "arrn" and model not in (None, "arrn"):
            raise MixresError("`arrn` compares an ARRN with a CNN. Leave out --model.")
        scale.check("arrn" if name == "arrn" else model)
        runs = fits.Fits(corpus.Corpus.read(data, reading), scale, out)
        if name == "arrn":
            findings = skipping.skipping(runs, lows)
        elif name == "size":
            findings = mixing.size(runs, runs.recipe(model), lows, *shares)
        else:
            findings = (mixing.ratio if name == "ratio" else mixing.ablations)(runs, runs.recipe(model), lows, shares)
        _show(name, findings, out, as_json)

    return command


for _name, _help in _TRAINING.items():
    app.command(_name, help=_help)(_training_command(_name))


def _shares(name: str, given: list[str], paper: bool) -> list[float]:
    shares = sorted(set(map(parse_share, given)))
    if shares and name == "arrn":
        raise MixresError("`arrn` trains on all windows at full resolution. Leave out --share.")
    if name == "size" and len(shares) > 1:
        raise MixresError("`size` takes one --share. `ratio` compares several.")
    if not all(0 < each < 1 for each in shares):
        raise MixresError("A --share lies between 0 and 100%, as a mix needs both resolutions.")
    return shares or list((_PAPERS_SHARES if paper else _SHARES)[name])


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
