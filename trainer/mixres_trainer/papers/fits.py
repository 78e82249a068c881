"""Many fits on one corpus, each of which is a cell, and the recipes that they follow."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.resolution import FULL, Resolution
from mixres_shared.stream import Stream
from mixres_trainer.papers.corpus import Corpus, spread_over_labels
from mixres_trainer.papers.results import Cells
from mixres_trainer.runs.origin import parse_resolutions
from mixres_trainer.training.recipe import Recipe, load_recipe, named_recipes
from mixres_trainer.trials.trial import Trained, Trial, Trials, verdicts

_IMAGE_EPOCHS, _SIGNAL_EPOCHS, _ARRN_EPOCHS = 40, 100, 15
"""Scaled down. A tenth of the windows makes only a few steps an epoch, and an ARRN is slow."""
Points = NDArray[np.float64]
"""Of accuracy, one for each seed."""


class Fit(NamedTuple):
    recipe: Recipe
    share: float
    """Of the training windows, those at full resolution."""
    low: Resolution | None = None
    """The others' resolution. Without one they are left out."""
    reads: tuple[Resolution, ...] = ()
    """Test resolutions besides `full`."""


class Outcome(NamedTuple):
    read: dict[Resolution, Points]
    enlarged: dict[Resolution, Points]
    """For a model that skips: with each input enlarged, so that it cannot."""

    @property
    def points(self) -> Points:
        return self.read[FULL]


@dataclass(frozen=True, kw_only=True)
class Scale:
    paper: bool = False
    recipe: str | None = None
    epochs: int | None = None
    seeds: range = range(3)

    def check(self, family: str | None) -> None:
        """Before any data is read."""
        load_recipe(self.recipe, model=family)


class Fits:
    def __init__(self, corpus: Corpus, scale: Scale, folder: Path) -> None:
        self.corpus, self.stream, self._scale = corpus, corpus.sample.stream, scale
        self._cells, self._trials = Cells(folder, {"corpus": corpus.digest}), Trials(corpus.sample)
        self.windows = self._trials.windows
        self._rows = np.flatnonzero(~self.windows.held_out)

    def recipe(self, family: str | None, *, like: str | None = None) -> Recipe:
        """The user's, or the paper's for such data. Scaled down, that has the small default model and its optimiser.

        `like` takes all but the model from another family's.
        """
        scale = self._scale
        if scale.recipe and not like:
            recipe = load_recipe(scale.recipe, model=family)
        else:
            recipe = load_recipe(self._paper(family or "cnn"))
            if not scale.paper:
                small = load_recipe(None, model=family)
                # Unclipped, the rare full-resolution batches and their large weights drown the others.
                optimiser = small.optimiser.model_copy(update={"clip_norm": recipe.optimiser.clip_norm})
                changes = {"model": small.model, "optimiser": optimiser, "batch_size": small.batch_size}
                recipe = recipe.model_copy(update=changes | {"epochs": None})
            if like:
                recipe = self.recipe(like).model_copy(update={"model": recipe.model})
        usual = _ARRN_EPOCHS if family == "arrn" else _IMAGE_EPOCHS if self.stream.kind == "image" else _SIGNAL_EPOCHS
        return recipe.model_copy(update={"steps": None, "epochs": scale.epochs or recipe.epochs or usual})

    def resolutions(self, given: Sequence[str], usual: Iterable[float], recipe: Recipe) -> list[Resolution]:
        """Coarsest first. `usual` are shares of the rate, or of an image's side."""
        found = parse_resolutions(given or [_lowpass(self.stream, share) for share in usual], self.stream)
        for each in found:
            if each == FULL:
                raise MixresError("--resolution names low resolutions, which `full` is not.")
            if recipe.view and recipe.view not in each.method.views(self.stream):
                raise MixresError(f"{each.method} cannot feed the recipe's {recipe.view} view. Try --recipe cnn.")
        return sorted(found, key=lambda each: each.fineness(self.stream))

    def steps(self, fit: Fit) -> int:
        whole = self._count(fit.share)
        counts = (whole, len(self._rows) - whole if fit.low else 0)
        return fit.recipe.total_steps(sum(math.ceil(count / fit.recipe.batch_size) for count in counts))

    def run(self, fits: Iterable[Fit]) -> dict[Fit, Outcome]:
        fits, seeds = list(dict.fromkeys(fits)), self._scale.seeds
        names = {
            fit: repr((fit.recipe.model_dump_json(), fit.share, str(fit.low), *map(str, fit.reads))) for fit in fits
        }
        named = {name: fit for fit, name in names.items()}
        keys = [(name, seed) for seed in seeds for name in named]
        found = self._cells.fill(keys, lambda key: self._work(named[key[0]], key[1]), "Fitting")

        def outcome(fit: Fit) -> Outcome:
            points = np.array([found[names[fit], seed] for seed in seeds]).T
            return Outcome(*(dict(zip((FULL, *fit.reads), each, strict=True)) for each in points))

        return {fit: outcome(fit) for fit in fits}

    def describe(self, recipe: Recipe) -> dict[str, Any]:
        return {
            "data": self.corpus.name,
            "test_split": self.corpus.test_split,
            "train_windows": len(self._rows),
            "test_windows": len(self.windows) - len(self._rows),
            "seeds": len(self._scale.seeds),
            "recipe": recipe.model_dump(mode="json", exclude_none=True),
        }

    def _paper(self, family: str) -> str:
        name = self.corpus.name
        if self.stream.kind != "image":
            return {"cnn": "audionet-audiomnist", "vit": "vit-audiomnist", "arrn": "arrn-1d"}[family]
        stem = {"cnn": "resnet18", "vit": "vit", "arrn": "arrn"}[family]
        return next(each for each in (f"{stem}-{name}", f"{stem}-cifar10", "vit-cifar") if each in named_recipes())

    def _count(self, share: float) -> int:
        return max(2, round(share * len(self._rows))) if share else 0

    def _work(self, fit: Fit, seed: int) -> Any:
        """A seed's smaller shares lie within its larger ones."""
        whole, test = np.zeros(len(self.windows), bool), self.windows.held_out
        order = spread_over_labels(self.windows.label.codes[self._rows].tolist(), seed)
        whole[self._rows[order[: self._count(fit.share)]]] = True
        trial = Trial({FULL: whole}, test, fit.recipe, seed, (FULL, *fit.reads))
        if fit.low:
            trial = replace(trial, train={FULL: whole, fit.low: ~whole & ~test})
        return self._trials.work(trial, partial(_points, trial.reads))


def _points(reads: Sequence[Resolution], trained: Trained) -> list[list[float]]:
    ways = (False, trained.job.classifier.skips)
    return [[100 * verdicts(trained, each, enlarged=way)[0].mean() for way in ways] for each in reads]


def _lowpass(stream: Stream, share: float) -> str:
    rate = round(stream.rate_hz * share, 4) if stream.rate_hz else max(1, round(max(stream.shape) * share))
    return str(Lowpass(rate))
