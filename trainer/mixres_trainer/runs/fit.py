"""`trainer fit`: from the store, or from arrays, to a run."""

import hashlib
import logging
import os
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mixres_ingest import Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_shared.model import ModelCard
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.split import Split, fold_windows, held_out, split_windows
from mixres_trainer.evaluation.metrics import Fold, Point
from mixres_trainer.models.arrn import ARRN
from mixres_trainer.onnx_export.graph import finish, largest_error, trace, trial_batches
from mixres_trainer.runs.origin import Data, check_seed, open_windows, pack_split, recorded_split, runs_folder
from mixres_trainer.runs.report import report
from mixres_trainer.runs.run import SPLIT, UNFINISHED, WEIGHTS, Run, RunGiven, note_if_elsewhere, open_run, save_run
from mixres_trainer.runs.workspace import find_folder, working_in
from mixres_trainer.training.checkpoint import pack
from mixres_trainer.training.job import Job, JobSpec
from mixres_trainer.training.process_group import joined
from mixres_trainer.training.recipe import Recipe, RecipeGiven, load_recipe

_log = logging.getLogger(__name__)


def fit(
    data: Data,
    *,
    stream: str | None = None,
    version: str | None = None,
    selection: Selection | None = None,
    model: str | nn.Module | None = None,
    recipe: RecipeGiven | None = None,
    start_from: RunGiven | None = None,
    test: str | None = None,
    folds: int | None = None,
    full_only: bool = False,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Run:
    """Train on all labelled windows but the held-out ones, export, test, and write a run folder.

    `model` is "cnn", "vit", "arrn", or a network of your own, of which a copy is trained. `test` picks the held-out
    windows, as in "subject=7,8". A fit that was killed goes on when it is called again in the same way.
    """
    runs, earlier = runs_folder(data), None if start_from is None else open_run(start_from)
    network = model if isinstance(model, nn.Module) else None
    settings = _settle_recipe(model, recipe, steps, earlier)
    if isinstance(data, Arrays) and (stream or version or selection):
        raise MixresError("stream, version and selection choose within a store. Leave them out for arrays.")
    if folds is not None and folds < 2:
        raise MixresError(f"Cross-validation needs two folds or more, not {folds}.")
    check_seed(seed)
    stream = stream or (earlier.config["stream"] or earlier.stream if earlier else None)

    with joined() as team, torch.random.fork_rng(devices=[] if team.device == "cpu" else [team.device]):
        config = {
            "model": settings.model.name if settings.model else type(network).__name__,
            "recipe": settings.model_dump(mode="json", exclude_none=True),
            "start_from": earlier and {"run": earlier.folder.name, "created": earlier.created.isoformat()},
            "stream": stream,
            "version": version,
            "selection": (selection or Selection()).describe(),
            "arrays": _digest(data) if isinstance(data, Arrays) else None,
            "test": test,
            "folds": folds,
            "full_only": full_only,
            "seed": seed,
            "processes": team.size,
        }
        folder, begun_at = team.follow(lambda: find_folder(None if out is None else Path(out), runs, config))
        windows = open_windows(data, stream, begun_at or version, selection)
        if (agreed := team.follow(lambda: windows.source.version)) != windows.source.version:
            windows = open_windows(data, stream, agreed, selection)
        before = recorded_split(earlier, windows) if earlier else None
        split = split_windows(windows, test=test, seed=seed, earlier=before)
        splits = fold_windows(windows, held_out(windows, test).train, folds, seed, before) if folds else []
        order = JobSpec(
            windows=windows,
            recipe=settings,
            seed=seed,
            full_only=full_only,
            network=network,
            start_from=earlier,
            team=team,
        )
        job, own = Job(order, split), folder / UNFINISHED
        with working_in(folder, config, windows.source.version) if team.leads else nullcontext():
            if network is not None:  # now, rather than after hours of training
                team.follow(lambda: _export(job)[1])
            scores = [_fold(order, each, own, number) for number, each in enumerate(splits, start=1)]
            with job.loaded(own if own.is_dir() else None):
                curve = job.train(own / "checkpoint.npz")
                run = team.follow(lambda: _finish(job, order, split, folder, config, curve, scores))
        if team.leads and isinstance(data, Fleet):
            note_if_elsewhere(run, data.folder)
        return run


def _settle_recipe(
    model: str | nn.Module | None, recipe: RecipeGiven | None, steps: int | None, earlier: Run | None
) -> Recipe:
    before = earlier.config["recipe"] if earlier else None
    if isinstance(model, nn.Module):
        usual = None if before or not isinstance(model, ARRN) else load_recipe("arrn").model_dump(exclude_none=True)
        return load_recipe(recipe, steps=steps, earlier=before or usual).model_copy(update={"model": None})
    settings = load_recipe(recipe, model=model, steps=steps, earlier=before)
    if earlier and "model" not in earlier.config["recipe"]:
        raise MixresError(f"{earlier.folder} holds weights of your own {earlier.config['model']}. Pass one as `model`.")
    if settings.model is None:
        raise MixresError("The recipe is wrong: its model is None.")
    return settings


def _fold(order: JobSpec, split: Split, folder: Path, number: int) -> Fold:
    """Its last checkpoint stays until the run is finished, so a resumed fit only tests it again."""
    job = Job(order, split, tests_reduced=False)
    with job.loaded(folder if folder.is_dir() else None):
        job.train(folder / f"fold-{number}.npz", f"Fold {number}")
        return order.team.follow(lambda: Fold(**dict(job.test.overall(job.predict)), test_split=split.how))


def _export(job: Job) -> tuple[bytes, float, ModelCard]:
    validated = job.test.validated(job.resolutions)
    classifier, card = job.classifier.cpu().eval(), ModelCard(tuple(job.labels), job.front_end, tuple(validated))
    content = finish(trace(classifier, card), card)
    return content, largest_error(classifier, content, trial_batches(classifier, card)), card


def _finish(
    job: Job, order: JobSpec, split: Split, folder: Path, config: dict[str, Any], curve: list[Point], folds: list[Fold]
) -> Run:
    classifier, windows = job.classifier, order.windows
    content, error, card = _export(job)
    run = Run(
        **dict(
            job.test.evaluate(content, job.resolutions, job.subjects, classifier.enlarge if classifier.skips else None)
        ),
        folder=folder,
        created=datetime.now(UTC),
        stream=windows.stream.name,
        store_version=windows.source.version,
        config=config,
        front_end=job.front_end,
        labels=job.labels,
        train_windows={str(each): count for each, count in job.mix.counts.items()},
        train_subjects=job.subjects,
        validated=list(map(str, card.resolutions)),
        steps=job.steps,
        curve=curve,
        folds=folds,
        onnx_max_error=error,
    )
    files = {
        run.model.name: content,
        WEIGHTS: pack(classifier.state_dict()),
        SPLIT: pack_split(windows, job.train_mask, split.test, order.start_from),
        run.report.name: report(run),
    }
    save_run(run, files)
    return run


def _digest(arrays: Arrays) -> str:
    columns = arrays.table.select(["recording", "start", "subject", "label", "held_out"]).to_pydict()
    return hashlib.sha256(repr(columns).encode()).hexdigest()[:16]
