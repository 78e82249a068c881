"""The checks before a release: a model must beat guessing, and be no worse than the models that it replaces."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs.origin import recorded_keys
from mixres_trainer.runs.run import Run

_log = logging.getLogger(__name__)

_MOST_WINDOWS = 2000
_LEAST_UNSEEN = 30
_MARGIN = 0.01
_MARGIN_IF_TRAINED_ON = 0.1
_STANDARD_ERRORS = 2
_LEAST_TO_COMPARE = _STANDARD_ERRORS**2 + 1
"""On fewer windows, even losing them all is within that many standard errors."""
_MOST_LUCK = 0.025
"""How often a model that has learned nothing may pass. It is the chance of a lead of two standard errors."""
_TESTED_FILES = ("model.onnx", "model.int8.onnx")
"""The files that a run's recorded score speaks for. An int8 model is kept only if it is within a point of that."""

_MORE_WINDOWS = "add labelled recordings with `ingest import --test FIELD=A,B`, or label more windows and fit again"
_FORCE = "To deploy it anyway, add --force."


@dataclass(frozen=True)
class _Rival:
    """A released model, the rows on which it is compared with the new one, and the share of them that it may win."""

    name: str
    model: Model
    rows: Integers
    margin: float


def check_model(fleet: Fleet, run: Run, path: Path, model: Model, replaced: Sequence[dict[str, Any]]) -> None:
    """Raise MixresError unless the run's model, read from `path`, is fit to deploy.

    `replaced` holds the releases that it would replace, as `Fleet.releases` gives them. Every model must also beat
    guessing, since it is the first model of any device that has none or that joins later.
    """
    keys = recorded_keys(run)
    try:
        windows, test = _held_out(fleet, run, keys, model)
    except MixresError as error:
        reason = f"{str(error).rstrip('.')}."
        if replaced:
            raise MixresError(f"The model cannot be compared with {_name(replaced[0])}. {reason} {_FORCE}") from None
        if path.name not in _TESTED_FILES or list(model.card.labels) != run.labels:
            raise MixresError(f"{path} is not the model that its run tested. {reason} {_FORCE}") from None
        counts = {label: own.test_windows for label, own in run.per_class.items()}
        _check_beats_guessing(round(run.accuracy * run.test_windows), Counter(counts), "the run's own")
        return

    rows, rivals = _thinned(test), [_rival(fleet, windows, test, model, release) for release in replaced]
    every_row = np.concatenate([rows, *(each.rows for each in rivals)])
    right, *others = _right_answers(windows, [(model, every_row), *((each.model, each.rows) for each in rivals)])
    for rival, other in zip(rivals, others, strict=True):
        _check_not_worse(right[rival.rows], other[rival.rows], rival)
    labels = Counter(windows.label.names[code] for code in windows.label.codes[rows])
    _check_beats_guessing(int(right[rows].sum()), labels, "the store's", _bout_error(windows, rows, right[rows]))


def _check_beats_guessing(right: int, labels: Counter[str], whose: str, error: float = 0) -> None:
    """A binomial test of `right` answers, against always giving the commonest of the test windows' `labels`.

    The lead must also be large beside `error`, the accuracy's standard error over bouts, where that is known.
    """
    ((commonest, most),), count = labels.most_common(1), labels.total()
    share, tested = most / count, f"{count:,} held-out window{'s' * (count > 1)}"
    if share**count > _MOST_LUCK:
        if most == count:
            cause, need = f"no label but '{commonest}' is among {whose} {tested}", "windows of two labels or more"
        else:
            cause = f"on {whose} {tested}, even a perfect score could be luck"
            need = f"{math.ceil(math.log(_MOST_LUCK, share)):,} windows or more in this mix of labels"
        raise MixresError(f"The model cannot be checked: {cause}. That takes {need}: {_MORE_WINDOWS}. {_FORCE}")
    scores = f"{right / count:.1%} against the {share:.1%} of always answering '{commonest}', on {whose} {tested}"
    if right <= most:
        raise MixresError(
            f"The model is no better than guessing: it scores {scores}. "
            f"Check the labels, or fit with more windows or more steps. {_FORCE}"
        )
    if _luck(right, count, share) > _MOST_LUCK or (right - most) / count <= _STANDARD_ERRORS * error:
        raise MixresError(
            f"The model is not clearly better than guessing: it scores {scores}, which could be luck. "
            f"To tell, {_MORE_WINDOWS}. {_FORCE}"
        )
    _log.info("the model scores %s", scores)


def _bout_error(windows: Windows, rows: Integers, right: Mask) -> float:
    """The standard error of the accuracy on `rows`, over bouts: stretches of a recording that have one label.

    A bout's windows are alike, so a lucky guess at one is mostly right for all of them.
    """
    order = np.lexsort((windows.start[rows], windows.recording[rows]))
    recordings, labels = windows.recording[rows[order]], windows.label.codes[rows[order]]
    bouts = np.r_[0, np.cumsum((recordings[1:] != recordings[:-1]) | (labels[1:] != labels[:-1]))]
    excess = np.bincount(bouts, right[order] - right.mean())
    return float(np.linalg.norm(excess)) / len(rows)


def _luck(right: int, count: int, share: float) -> float:
    """The chance of that many right answers or more in `count`, if each is right with the probability `share`."""
    ways = math.lgamma(count + 1)
    return sum(
        math.exp(
            ways
            - math.lgamma(hits + 1)
            - math.lgamma(count - hits + 1)
            + hits * math.log(share)
            + (count - hits) * math.log1p(-share)
        )
        for hits in range(right, count + 1)
    )


def _check_not_worse(new: Mask, old: Mask, rival: _Rival) -> None:
    """Clearly worse is by over the rival's margin, and by more than chance would explain."""
    scores = f"{new.mean():.1%} against the {old.mean():.1%} of {rival.name}, on {len(new):,} held-out windows"
    if rival.margin != _MARGIN:
        scores += f" that {rival.name} may have trained on"
    lost, gained = int((old & ~new).sum()), int((new & ~old).sum())
    if lost - gained > max(rival.margin * len(new), _STANDARD_ERRORS * math.sqrt(lost + gained)):
        raise MixresError(f"The model is clearly worse: it scores {scores}. {_FORCE}")
    _log.info("the model scores %s", scores)


def _held_out(fleet: Fleet, run: Run, keys: tuple[Integers, Integers], model: Model) -> tuple[Windows, Mask]:
    """The store's windows, and those that can test the model. `keys` are the run's training and test windows."""
    stream, remedy = run.config["stream"] or run.stream, f"To get some, {_MORE_WINDOWS}."
    try:
        windows = Windows(fleet.dataset(stream))
    except MixresError as error:
        raise MixresError(f"There are no held-out windows of '{stream}': {error} {remedy}") from None
    if not windows.stream.matches(model.stream):
        raise MixresError(f"It reads {model.stream}, and the store holds {windows.stream}. Fit again on the store.")
    trained, tested = (np.isin(windows.keys, each) for each in keys)
    test = (tested | windows.held_out) & ~trained & _readable(windows, model) & (windows.label.codes >= 0)
    if not test.any():
        raise MixresError(f"The store has no labelled, held-out windows of '{stream}' that it can read. {remedy}")
    return windows, test


def _rival(fleet: Fleet, windows: Windows, test: Mask, model: Model, release: dict[str, Any]) -> _Rival:
    """Prefers those of the `test` windows that the released model has not trained on either."""
    name, released = _name(release), Model(fleet.model(release["number"]))
    if not released.stream.matches(model.stream):
        raise MixresError(
            f"The model cannot be compared with {name}: it reads {model.stream}, and that reads {released.stream}. "
            f"No window suits both, so judge it with `trainer evaluate`. {_FORCE}"
        )
    test = test & _readable(windows, released)
    if test.sum() < _LEAST_TO_COMPARE:
        raise MixresError(
            f"The model cannot be compared with {name}: that takes {_LEAST_TO_COMPARE} held-out windows that both can "
            f"read, and the store has {test.sum()}. To get more, {_MORE_WINDOWS}. {_FORCE}"
        )
    unseen = test & windows.held_out
    with suppress(MixresError):  # its run may be gone
        if release["run"]:
            unseen = test & ~np.isin(windows.keys, recorded_keys(Run.open(release["run"]))[0])
    if unseen.sum() >= min(_LEAST_UNSEEN, test.sum()):
        return _Rival(name, released, _thinned(unseen), _MARGIN)
    return _Rival(name, released, _thinned(test), _MARGIN_IF_TRAINED_ON)


def _name(release: dict[str, Any]) -> str:
    return f"release {release['number']}"


def _readable(windows: Windows, model: Model) -> Mask:
    view, resolutions = model.card.front_end.view, map(parse_resolution, windows.resolution.names)
    return windows.at(*(each for each in resolutions if view in each.method.views(windows.stream)))


def _thinned(mask: Mask) -> Integers:
    rows = np.flatnonzero(mask)
    return rows[:: math.ceil(len(rows) / _MOST_WINDOWS)]


def _right_answers(windows: Windows, tests: Iterable[tuple[Model, Integers]]) -> list[Mask]:
    """For each model, the windows among its rows that it gets right. All share one pass over the store.

    A model reads a full-resolution window as a device would, and a summary as it is.
    """
    tallies = [(model, set(rows.tolist()), np.zeros(len(windows), bool)) for model, rows in tests]
    for row, values in windows.source.values():
        for model, rows, right in tallies:
            if row in rows:
                stored = parse_resolution(windows.resolution.names[windows.resolution.codes[row]])
                front_end = model.card.front_end
                inputs = (
                    front_end.at(model.resolutions[0], values) if stored == FULL else front_end(values, stored.method)
                )
                answer = model.card.labels[model.logits(inputs[None]).argmax()]
                right[row] = answer == windows.label.names[windows.label.codes[row]]
    return [right for _, _, right in tallies]
