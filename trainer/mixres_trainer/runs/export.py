"""`trainer export`: from a run's weights to a checked model file."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from torch import nn

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.examples import Examples, loaded
from mixres_trainer.evaluation.evaluator import Test
from mixres_trainer.onnx_export.graph import check_runs, finish, largest_error, trace, trial_batches
from mixres_trainer.onnx_export.int8 import Int8Trial, compare, quantise
from mixres_trainer.runs.origin import Data, open_as_run, recorded_split
from mixres_trainer.runs.run import Run, RunGiven, model_card, open_run
from mixres_trainer.training.initialisation import load_classifier, recipe_of

_CALIBRATION_WINDOWS = 256


@dataclass(frozen=True)
class Exported:
    model: Path
    onnx_max_error: float
    """Of the float model."""
    int8: Int8Trial | None


def export(
    run: RunGiven,
    out: str | os.PathLike[str] | None = None,
    *,
    int8: bool = False,
    data: Data | None = None,
    network: nn.Module | None = None,
) -> Exported:
    """To `out`, or by default in the run's folder. Nothing is overwritten but an earlier int8 file there.

    `int8` needs the `data` that the run was fitted on. If it is not worth it, the float model is given instead.
    """
    run = open_run(run)
    if out is not None and Path(out).exists():
        raise MixresError(f"{out} exists, and is left as it is. Name another file.")
    if int8 and data is None:
        raise MixresError("int8 is calibrated and tested on the run's own windows. Pass them as `data`.")
    classifier, card = load_classifier(run, network), model_card(run)
    traced, batches = trace(classifier, card), trial_batches(classifier, card)
    content, path, trial = finish(traced, card), run.model, None
    error = largest_error(classifier, content, batches)
    if int8 and data:
        small, trial = _try_int8(run, data, traced, content)
        if trial.kept:
            check_runs(small, batches)
            content, path = small, run.folder / "model.int8.onnx"
    path = path if out is None else Path(out)
    if path == run.model and path.exists():
        try:
            error = largest_error(classifier, path.read_bytes(), batches)
        except MixresError:
            raise MixresError(f"{path} does not match the run's weights. Remove it, and export again.") from None
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return Exported(path, error, trial)


def _try_int8(run: Run, data: Data, traced: onnx.ModelProto, plain: bytes) -> tuple[bytes, Int8Trial]:
    """Training windows set the ranges. The test windows only have a veto."""
    windows, card = open_as_run(run, data, run.store_version), model_card(run)
    split = recorded_split(run, windows)
    rows = {each: np.flatnonzero(split.train & windows.at(each, FULL)) for each in card.resolutions}
    if not split.test.any() or not all(map(len, rows.values())):
        raise MixresError(f"The data lacks windows that {run.folder} was fitted on, so int8 cannot be measured.")
    seen = [Examples(run.front_end, each, own[:: 1 + len(own) // _CALIBRATION_WINDOWS]) for each, own in rows.items()]
    test = Test(windows, split, run.front_end, run.labels, card.resolutions)
    groups = [group for group in test.groups if group.resolution in card.resolutions] or test.groups
    with loaded(windows, [*seen, *groups], cache_mb=recipe_of(run).cache_mb, scratch=None):
        small = finish(traced, card, quantise(traced, (batch for group in seen for batch in group.batches())))
        return small, compare(plain, small, test, groups)
