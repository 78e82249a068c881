"""Whether a run's model is clearly worse than one that devices run, on the same held-out windows."""

import logging
import math
from contextlib import suppress
from typing import Any

import numpy as np

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_trainer.data.record import recorded_keys
from mixres_trainer.data.windows import Mask, Windows
from mixres_trainer.runs import Run

_log = logging.getLogger(__name__)

_MOST_WINDOWS = 2000
_LEAST_UNSEEN = 30
_MARGIN = 0.01
_MARGIN_IF_TRAINED_ON = 0.1
_STANDARD_ERRORS = 2


def check_not_worse(fleet: Fleet, run: Run, model: Model, release: dict[str, Any]) -> None:
    """Clearly worse is by over a point, and by more than chance would explain."""
    name, current = f"release {release['number']}", Model(fleet.model(release["number"]))
    try:
        windows = Windows(fleet.dataset(run.config["stream"] or run.stream))
        if not current.stream.matches(model.stream) or not windows.stream.matches(model.stream):
            raise MixresError("they read different signals")
        test, margin = _common_test(windows, run, release, [model, current])
    except MixresError as error:
        _log.warning("cannot compare the model with %s: %s", name, str(error).rstrip("."))
        return
    new, old = _right_answers(windows, test, [model, current]).T
    scores = f"{new.mean():.1%} against the {old.mean():.1%} of {name}, on {len(new):,} held-out windows"
    if margin != _MARGIN:
        scores += f" that {name} may have trained on"
    lost, gained = int((old & ~new).sum()), int((new & ~old).sum())
    if lost - gained > max(margin * len(new), _STANDARD_ERRORS * math.sqrt(lost + gained)):
        raise MixresError(f"The model is clearly worse: it scores {scores}. To deploy it anyway, add --force.")
    _log.info("the model scores %s", scores)


def _common_test(windows: Windows, run: Run, release: dict[str, Any], models: list[Model]) -> tuple[Mask, float]:
    trained, tested = (np.isin(windows.keys, keys) for keys in recorded_keys(run))
    views = {model.card.front_end.view for model in models}
    resolutions = map(parse_resolution, windows.resolution.names)
    usable = windows.at(*(each for each in resolutions if views <= set(each.method.views(windows.stream))))
    test = (tested | windows.held_out) & ~trained & usable & (windows.label.codes >= 0)
    if not test.any():
        raise MixresError("the store has no held-out windows that both can read")
    unseen = test & windows.held_out
    with suppress(MixresError):  # its run may be gone
        if release["run"]:
            unseen = test & ~np.isin(windows.keys, recorded_keys(Run.open(release["run"]))[0])
    return (unseen, _MARGIN) if unseen.sum() >= min(_LEAST_UNSEEN, test.sum()) else (test, _MARGIN_IF_TRAINED_ON)


def _right_answers(windows: Windows, test: Mask, models: list[Model]) -> Mask:
    """[windows, models]. Each reads a full-resolution window as a device would, and a summary as it is."""
    rows = np.flatnonzero(test)
    chosen, found = set(rows[:: math.ceil(len(rows) / _MOST_WINDOWS)].tolist()), []
    for row, values in windows.source.values():
        if row in chosen:
            stored = parse_resolution(windows.resolution.names[windows.resolution.codes[row]])
            answers = []
            for model in models:
                front_end = model.card.front_end
                inputs = (
                    front_end.at(model.resolutions[0], values) if stored == FULL else front_end(values, stored.method)
                )
                answers.append(model.card.labels[model.logits(inputs[None]).argmax()])
            found.append([answer == windows.label.names[windows.label.codes[row]] for answer in answers])
    return np.array(found)
