"""Training one model on one split."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.examples import choose_view, feeding, loaded
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Windows
from mixres_trainer.evaluation.evaluator import Test, resolutions_to_test
from mixres_trainer.evaluation.metrics import Point
from mixres_trainer.runs.run import Run
from mixres_trainer.training.augment import choose_augmentations
from mixres_trainer.training.batches import Batches
from mixres_trainer.training.initialisation import inherit, new_classifier
from mixres_trainer.training.loop import Loop
from mixres_trainer.training.process_group import ProcessGroup
from mixres_trainer.training.recipe import Recipe
from mixres_trainer.training.sampler import Mix


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What a fit's folds and its final model have in common."""

    windows: Windows
    recipe: Recipe
    seed: int = 0
    full_only: bool = False
    network: nn.Module | None = None
    start_from: Run | None = None
    team: ProcessGroup = field(default_factory=ProcessGroup)


class Job:
    """Making one refuses what cannot work, before anything is loaded or written. It seeds torch."""

    def __init__(self, order: JobSpec, split: Split, *, tests_reduced: bool = True) -> None:
        self._order, windows, recipe, earlier = order, order.windows, order.recipe, order.start_from
        if earlier and recipe.view not in (None, earlier.front_end.view):
            raise MixresError(f"{earlier.folder} reads the {earlier.front_end.view} view, and the recipe another.")
        view = choose_view(windows, split.train, earlier.front_end.view if earlier else recipe.view)
        self.front_end = earlier.front_end if earlier else FrontEnd.of(windows.stream, view)
        choose_augmentations(self.front_end, recipe.augment)
        self.train_mask = split.train & (windows.at(FULL) if order.full_only else feeding(windows, view))
        if not self.train_mask.any():
            raise MixresError("No training window is at full resolution. Import some, or leave out --full-only.")
        self.labels = windows.label.among(self.train_mask)
        if len(self.labels) < 2:
            raise MixresError(
                f"Every training window has the label '{self.labels[0]}', and a classifier needs two or more. "
                "Add recordings of another class, or check --pattern and --test."
            )
        places = np.array([self.labels.index(name) if name in self.labels else -1 for name in windows.label.names])
        self.targets = places[windows.label.codes]
        """Each window's place in `labels`, or -1."""
        self.mix = Mix(windows, self.train_mask, self.front_end, recipe, order.team)
        self.resolutions = list(self.mix.counts)
        self.steps = recipe.total_steps(self.mix.steps_per_epoch)
        reduced = resolutions_to_test(self.resolutions, self.front_end) if tests_reduced else []
        self.subjects = sorted({*windows.subject.among(self.train_mask), *(earlier.train_subjects if earlier else ())})
        self.test = Test(windows, split, self.front_end, self.labels, reduced)
        torch.manual_seed(order.seed)
        self.classifier = new_classifier(self.front_end, recipe, self.resolutions, len(self.labels), order.network)
        if earlier:
            inherit(self.classifier, self.labels, earlier, order.network)

    @contextmanager
    def loaded(self, scratch: Path | None) -> Iterator[None]:
        groups = [pool.examples for pool in self.mix.pools] + (self.test.groups if self._order.team.leads else [])
        with loaded(self._order.windows, groups, cache_mb=self._order.recipe.cache_mb, scratch=scratch):
            yield

    def batches(self) -> Batches:
        order = self._order
        return Batches(self.mix, self.targets, self.classifier, self.front_end, order.recipe, order.team.device)

    def train(self, checkpoint: Path | None, title: str = "Training") -> list[Point]:
        """Without a checkpoint it is a trial, which shows no progress and measures no learning curve."""
        order, classifier, batches = self._order, self.classifier, self.batches()
        if not order.start_from:
            classifier.input.calibrate(batches.sample.cpu())
            classifier.input.load_state_dict(order.team.follow(classifier.input.state_dict))
        classifier.to(order.team.device)
        loop = Loop(classifier, self.mix, batches, order.recipe, order.team, fine_tunes=bool(order.start_from))
        curve = loop.train(
            seed=order.seed,
            checkpoint=checkpoint,
            fingerprint=self._fingerprint(),
            probe=lambda: self.test.probe(self.predict, self.resolutions + self.test.stored) if checkpoint else {},
            title=title if checkpoint else "",
        )
        loop.settle_statistics(order.seed)
        return curve

    @torch.no_grad()
    def predict(self, batch: torch.Tensor) -> Any:
        return self.classifier.eval()(batch.to(self._order.team.device)).cpu()

    def _fingerprint(self) -> str:
        windows, digest = self._order.windows, hashlib.sha256(repr((self.labels, self.resolutions)).encode())
        for column in (windows.keys, windows.label.codes, windows.resolution.codes):
            digest.update(column[self.train_mask].tobytes())
        return digest.hexdigest()
