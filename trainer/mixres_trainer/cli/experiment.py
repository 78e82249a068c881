"""The commands under `trainer experiment`, which repeat the papers' simulations and training experiments."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic_core import to_json
from typer import Option

from mixres_shared import flags
from mixres_shared.amounts import parse_share
from mixres_shared.command_line import FlagGroup
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.terminal import print_json
from mixres_trainer.evaluation.tables import show

if TYPE_CHECKING:  # these import torch
    from mixres_trainer.papers.results import Findings
    from mixres_trainer.papers.simulation import Images

TRAINING_EXPERIMENTS = {
    "ratio": "Subset and Ratio: what low-resolution windows add to a share at full resolution, also at equal steps.",
    "size": "Downsampled and Size, and what they store: Figures 4 and 5.",
    "ablations": "The loss's weights and scale consistency: Tables 2 and 3.",
    "arrn": "ARRN's accuracy and time by resolution, with and without skipping and Laplacian dropout, beside a CNN.",
}
"""The experiments that train classifiers, each with its line in `--help`. They all take the same flags."""
_WINDOWS = 4000
_SHARES = {"ratio": (0.1, 0.3, 0.7), "size": (0.1,), "ablations": (0.1,), "arrn": ()}
_PAPERS_SHARES = _SHARES | {"ratio": tuple(n / 10 for n in range(1, 10)), "ablations": (0.1, 0.3, 0.5, 0.7, 0.9)}

Models = Annotated[int, Option(min=20, max=100_000, metavar="N", help="Networks to train for each seed.")]
Steps = Annotated[int, Option(min=1, max=100_000, metavar="N", help="Optimiser steps of each network.")]
Seeds = Annotated[int, Option(min=1, max=1000, metavar="N", help="Repeats, with seeds from --seed up.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder for the finished cells, the figures and the plot.")]


@dataclass(frozen=True, kw_only=True)
class ImageFlags(FlagGroup):
    """The flags that name the images of a simulation."""

    title = "Images"

    data: Annotated[Path, Option(metavar="DIR", help="A folder of images, such as CIFAR-10's.")]
    pattern: Annotated[str, Option("--pattern", metavar="PATTERN", help="The fields in a path.")] = "{label}/{id}.*"
    test: flags.TestPick = None

    def read(self) -> "Images":
        """Read the images from their folder."""
        from mixres_trainer.papers.simulation import Images

        return Images.read(self.data, self.pattern, self.test)


@dataclass(frozen=True, kw_only=True)
class DesignFlags(FlagGroup):
    """The flags that say what a training experiment compares, and at what size."""

    title = "The experiment"

    paper: Annotated[
        bool, Option("--paper", help="Run at full size: the paper's recipe, all windows, all shares and five seeds.")
    ] = False
    model: flags.ModelName = None
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="How to train. [default: the paper's, with a small model]")
    ] = None
    share: Annotated[
        list[str] | None, Option(metavar="A,B", help="The shares of the windows at full resolution, like 10%.")
    ] = None
    resolution: Annotated[
        list[str] | None, Option(metavar="R,R", help="The low resolutions. [default: the paper's, in proportion]")
    ] = None
    windows: Annotated[
        int | None, Option(min=20, metavar="N", help=f"The most to train on, and to test on. [default: {_WINDOWS}]")
    ] = None
    epochs: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="Epochs. [default: 100; 40 for images; 15 for an ARRN]")
    ] = None
    seeds: Annotated[int | None, Option(min=1, max=1000, metavar="N", help="Repeats. [default: 3]")] = None
    seed: flags.Seed = 0
    full_rate: Annotated[
        float | None, Option(min=0.001, max=1e7, metavar="HZ", help="Resample to this, as full resolution.")
    ] = None

    def compared(self, name: str) -> tuple[list[str], list[float]]:
        """Return the low resolutions and the shares for the named experiment, refusing flags that do not suit it."""
        lows, shares = flags.names(self.resolution), sorted(set(map(parse_share, flags.names(self.share))))
        if name == "arrn" and shares:
            raise MixresError("`arrn` trains on all windows at full resolution. Leave out --share.")
        if name == "arrn" and self.model not in (None, "arrn"):
            raise MixresError("`arrn` compares an ARRN with a CNN. Leave out --model.")
        if name == "size" and len(shares) > 1:
            raise MixresError("`size` takes one --share. `ratio` compares several.")
        if not all(0 < each < 1 for each in shares):
            raise MixresError("A --share lies between 0 and 100%, as a mix needs both resolutions.")
        if name in ("ratio", "ablations") and len(lows) > 1:
            raise MixresError(f"`{name}` takes one --resolution. `size` compares several.")
        return lows, shares or list((_PAPERS_SHARES if self.paper else _SHARES)[name])


def bounds(
    images: ImageFlags,
    models: Models = 10_000,
    steps: Steps = 100,
    seeds: Seeds = 5,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/bounds"),
    as_json: flags.Json = False,
) -> None:
    """Influence and its bounds as wavelet levels are removed: Figures 2 and 6, and Table 1."""
    from mixres_trainer.papers.bounds import bounds
    from mixres_trainer.papers.simulation import Simulation

    _publish("bounds", bounds(images.read(), out, Simulation(models, steps, seed=seed), seeds), out, as_json)


def tightness(
    images: ImageFlags,
    models: Models = 1000,
    steps: Steps = 100,
    seeds: Seeds = 3,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/tightness"),
    as_json: flags.Json = False,
) -> None:
    """How tight the bounds are, by the network's depth and input size: appendix E."""
    from mixres_trainer.papers.bounds import tightness
    from mixres_trainer.papers.simulation import Simulation

    _publish("tightness", tightness(images.read(), out, Simulation(models, steps, seed=seed), seeds), out, as_json)


def toy(
    images: ImageFlags,
    seeds: Seeds = 5,
    seed: flags.Seed = 0,
    out: Out = Path("experiments/toy"),
    as_json: flags.Json = False,
) -> None:
    """Why a point of high resolution moves a linear classifier more: section 4.2."""
    from mixres_trainer.papers.results import claim
    from mixres_trainer.papers.toy import toy

    pictures = images.read()
    claim(out)
    _publish("toy", toy(pictures, seed, seeds), out, as_json)


def training_experiment(name: str) -> Callable[..., None]:
    """Return the command that runs one of TRAINING_EXPERIMENTS."""

    def command(
        data: Annotated[
            Path,
            Option(metavar="DIR", help="Recordings; or CIFAR-10 or -100, STL-10, AudioMNIST or TinyImageNet."),
        ],
        design: DesignFlags,
        collection: flags.CollectionFlags,
        reading: flags.ReadingFlags,
        out: Out = Path("experiments/fits"),
        as_json: flags.Json = False,
    ) -> None:
        from mixres_trainer.papers import arrn_curve, mixed_resolution
        from mixres_trainer.papers.corpus import Corpus, Reading
        from mixres_trainer.papers.fits import Fits, Scale

        lows, shares = design.compared(name)
        seeds = range(design.seed, design.seed + (design.seeds or (5 if design.paper else 3)))
        scale = Scale(paper=design.paper, recipe=design.recipe, epochs=design.epochs, seeds=seeds)
        scale.check("arrn" if name == "arrn" else design.model)
        how = Reading(
            **asdict(collection),
            options=reading.read_options(),
            full_rate_hz=design.full_rate,
            most_windows=design.windows or (None if design.paper else _WINDOWS),
        )
        fits = Fits(Corpus.read(data, how), scale, out)
        if name == "arrn":
            findings = arrn_curve.skipping(fits, lows)
        elif name == "size":
            findings = mixed_resolution.size(fits, fits.recipe(design.model), lows, *shares)
        else:
            experiment = mixed_resolution.ratio if name == "ratio" else mixed_resolution.ablations
            findings = experiment(fits, fits.recipe(design.model), lows, shares)
        _publish(name, findings, out, as_json)

    command.__doc__ = TRAINING_EXPERIMENTS[name]
    return command


def _publish(name: str, findings: "Findings", out: Path, as_json: bool) -> None:
    """Write an experiment's figures and plot into its folder, and print the figures."""
    figures, plot = to_json(findings.figures, indent=1, inf_nan_mode="null"), out / f"{name}.svg"
    write_atomically(plot.with_suffix(".json"), figures)
    write_atomically(plot, findings.plot)
    if as_json:
        print_json(json.loads(figures) | {"plot": str(plot)})
    else:
        note = f"± is a 95% interval over the seeds. The plot is {plot}, and the figures are beside it."
        show(findings.tables, [note])
