"""`trainer fit`: from the store to a run."""

import io
import logging
import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch

from mixres_ingest import Dataset, Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, Resolution, parse_resolution
from mixres_shared.wire.model_card import ModelCard
from mixres_trainer.examples import choose_view, load_sides
from mixres_trainer.export import export
from mixres_trainer.loop import accuracy, train
from mixres_trainer.models import Classifier, check_model
from mixres_trainer.runs import Run, check_free, new_run_folder, save_run
from mixres_trainer.split import split_windows

_log = logging.getLogger(__name__)

DEFAULT_STEPS = 2000


def fit(
    fleet: Fleet,
    *,
    stream: str | None = None,
    version: str | None = None,
    selection: Selection | None = None,
    model: str = "cnn",
    test: str | None = None,
    full_only: bool = False,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Run:
    """Train on all of a stream's labelled windows but the held-out ones, test, and write a run folder.

    `test` picks the held-out windows, as in "subject=7,8". `full_only` leaves the summaries out, as a baseline.
    A run's `store_version` as `version` repeats it, whatever has arrived since.
    """
    check_model(model)
    steps = DEFAULT_STEPS if steps is None else steps
    if steps < 1:
        raise MixresError(f"A fit needs at least one step, not {steps}.")
    folder = Path(out) if out else new_run_folder(fleet.folder)
    check_free(folder)
    dataset = fleet.dataset(stream, version=version, selection=selection)
    split = split_windows(dataset.windows, test=test, seed=seed)
    resolutions = [parse_resolution(window.resolution) for window in dataset.windows]
    view = choose_view(dataset.stream, Counter(resolutions[index] for index in split.train))
    usable = {each for each in set(resolutions) if view in each.method.views(dataset.stream)}
    training = [index for index in split.train if resolutions[index] in ({FULL} if full_only else usable)]
    testing = [index for index in split.test if resolutions[index] in usable]
    if not training:
        raise MixresError("No training window is at full resolution. Import some, or leave out --full-only.")
    if not testing:
        raise MixresError(f"No test window ({split.how}) can feed the {view} view. Choose others with --test.")
    labels = _labels(dataset, training, testing)

    front_end = FrontEnd.of(dataset.stream, view)
    reduced = sorted({resolutions[index] for index in training} - {FULL}, key=str)
    targets: dict[str | None, int] = {label: number for number, label in enumerate(labels)}
    train_side, test_side = load_sides(dataset, [training, testing], front_end, targets, reduced)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        classifier = Classifier(model, front_end, len(labels))
        train(classifier, train_side, front_end, steps=steps, seed=seed)

    scores: dict[Resolution, float] = {}
    for each in sorted(
        {*test_side.stored, *test_side.degraded}, key=lambda r: (r.fineness(dataset.stream), str(r)), reverse=True
    ):
        scores[each] = accuracy(
            classifier, (side[each] for side in (test_side.stored, test_side.degraded) if each in side)
        )
    if FULL not in scores:
        _log.warning("no test window is at full resolution, so the accuracy says nothing of what the summaries lose")
    # A device uses the first of these, so it must be one that the model has both learned and been tested at.
    validated = [each for each in scores if each in train_side.stored] or list(scores)
    example = next(iter(train_side.stored.values())).inputs[:4]
    content, error = export(classifier, ModelCard(tuple(labels), front_end, tuple(validated)), example)

    run = Run(
        folder=folder,
        created=datetime.now(UTC),
        stream=dataset.stream.name,
        store_version=dataset.version,
        config={"model": model, "steps": steps, "seed": seed, "test": test, "full_only": full_only}
        | (selection or Selection()).describe(),
        view=view,
        labels=labels,
        train_windows={str(each): len(examples) for each, examples in train_side.stored.items()},
        test_windows=len(testing),
        test_split=split.how,
        accuracy=accuracy(classifier, test_side.stored.values()),
        accuracy_by_resolution={str(each): score for each, score in scores.items()},
        onnx_max_error=error,
    )
    weights = io.BytesIO()
    np.savez(weights, allow_pickle=False, **{name: each.numpy() for name, each in classifier.state_dict().items()})
    save_run(run, {"model.onnx": content, "weights.npz": weights.getvalue()})
    return run


def _labels(dataset: Dataset, training: list[int], testing: list[int]) -> list[str]:
    learned, tested = ({dataset.windows[index].label or "" for index in side} for side in (training, testing))
    if len(learned) < 2:
        raise MixresError(
            f"Every training window has the label '{learned.pop()}', and a classifier needs two or more. "
            "Add recordings of another class, or check --pattern and --test."
        )
    if unseen := tested - learned:
        _log.warning(
            "no training window has the label %s, so its test windows count as wrong", ", ".join(sorted(unseen))
        )
    return sorted(learned, key=natural_order)
