"""`trainer evaluate`: testing a run's model file again, at other resolutions or on other windows."""

from collections.abc import Sequence

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.examples import loaded
from mixres_trainer.data.split import Split, held_out, labelled, unseen
from mixres_trainer.evaluation.evaluator import Test, resolutions_to_test
from mixres_trainer.evaluation.metrics import Evaluation
from mixres_trainer.runs.origin import Data, open_as_run, parse_resolutions, recorded_split
from mixres_trainer.runs.run import RunGiven, model_file, open_run, trained_resolutions
from mixres_trainer.training.initialisation import load_classifier, recipe_of


def evaluate(
    run: RunGiven,
    data: Data,
    *,
    test: str | None = None,
    version: str | None = None,
    resolutions: Sequence[str] = (),
) -> Evaluation:
    """By default on the run's own test windows; with `test`, on those that it picks from today's store.

    Windows that the run has trained on are always left out. Of arrays that hold none of its test windows, all
    others are taken. `resolutions` are those to reduce the full-resolution windows to.
    """
    path, run = model_file(run), open_run(run)
    try:
        Model(content := path.read_bytes())
    except MixresError as error:
        raise MixresError(f"{path} cannot be tested, as {error}.") from None
    trained, front_end = trained_resolutions(run), run.front_end
    asked = parse_resolutions(resolutions, front_end.stream)
    for each in asked:
        if front_end.view not in each.method.views(front_end.stream):
            raise MixresError(f"{each} cannot feed the {front_end.view} view, which this model reads.")

    windows = open_as_run(run, data, version or (None if test else run.store_version))
    split = recorded_split(run, windows)
    if test or not split.test.any():
        chosen = held_out(windows, test)
        if isinstance(data, Fleet) and not chosen.test.any():
            raise MixresError("The store holds none of the run's test windows. Choose some with --test.")
        if isinstance(data, Arrays) and not chosen.test.any():
            chosen = Split(chosen.train, labelled(windows), "all that the run has not trained on")
        split = Split(split.train, unseen(windows, chosen.test, split.train), chosen.how)
    trial = Test(windows, split, front_end, run.labels, asked or resolutions_to_test(trained, front_end))
    if FULL not in trial.stored and (missing := [str(each) for each in asked if each not in trial.stored]):
        raise MixresError(f"No test window is at full resolution, so none can be reduced to {', '.join(missing)}.")
    recipe = recipe_of(run)
    enlarge = load_classifier(run).enlarge if recipe.model and recipe.model.family == "arrn" else None
    with loaded(windows, trial.groups, cache_mb=recipe.cache_mb, scratch=None):
        found = trial.evaluate(content, trained, run.train_subjects, enlarge)
    if isinstance(data, Arrays) and not split.train.any():
        found.caveats.append(
            "The run knows its training windows by their values, so altered copies would count as new."
        )
    return found
