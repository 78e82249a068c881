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
from mixres_trainer.data.split_record import SplitRecord
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs.origin import open_windows
from mixres_trainer.runs.run import INT8_MODEL, MODEL, Run

_log = logging.getLogger(__name__)

_MOST_WINDOWS = 2000
_LEAST_UNSEEN = 30
"""With this many windows that neither of two models trained on, they are compared on those alone."""
_MARGIN = 0.01
"""A model is clearly worse only if its accuracy trails by more than this."""
_MARGIN_IF_TRAINED_ON = 0.1
"""The margin is wider on windows that the released model may have trained on, since they flatter it."""
_STANDARD_ERRORS = 2
_LEAST_TO_COMPARE = _STANDARD_ERRORS**2 + 1
"""On fewer windows than this, even losing every one of them stays within the standard errors."""
_MOST_LUCK = 0.025
"""A model that has learned nothing may pass this often, which is the chance of a lead of two standard errors."""
_TESTED_FILES = (MODEL, INT8_MODEL)
"""A run's recorded score holds for these files. An int8 model is kept only if it is within a point of that score."""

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
    record = run.split_record()  # outside the `try`, as a damaged run is no reason to skip the store
    try:
        windows, test = _held_out(fleet, run, record, model)
    except MixresError as error:
        reason = f"{str(error).rstrip('.')}."
        if replaced:
            name = f"release {replaced[0]['number']}"
            raise MixresError(f"The model cannot be compared with {name}. {reason} {_FORCE}") from None
        if path.name not in _TESTED_FILES or list(model.card.labels) != run.labels:
            raise MixresError(f"{path} is not the model that its run tested. {reason} {_FORCE}") from None
        # With nothing to replace and no windows to test on, the run's own record is judged.
        counts = {label: score.test_windows for label, score in run.per_class.items()}
        _check_beats_guessing(round(run.accuracy * run.test_windows), Counter(counts), "the run's own")
        return

    rows, rivals = _thinned(test), [_rival(fleet, windows, test, model, release) for release in replaced]
    every_row = np.concatenate([rows, *(each.rows for each in rivals)])
    right, *others = _right_answers(windows, [(model, every_row), *((each.model, each.rows) for each in rivals)])
    for rival, other in zip(rivals, others, strict=True):
        _check_not_worse(right[rival.rows], other[rival.rows], rival)
    labels = Counter(windows.label[row] for row in rows)
    _check_beats_guessing(int(right[rows].sum()), labels, "the store's", _bout_error(windows, rows, right[rows]))


def _check_beats_guessing(right: int, labels: Counter[str], whose: str, error: float = 0) -> None:
    """Refuse a model whose `right` answers do not clearly beat always giving the commonest of the test `labels`.

    The lead must pass a binomial test. It must also exceed twice `error`, the accuracy's standard error over bouts,
    where that is known. `whose` says in the messages where the test windows come from.
    """
    from scipy.special import bdtrc  # it is slow to load, and every `trainer` command imports this module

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
    luck = bdtrc(right - 1, count, share)  # the chance of that many right answers or more
    if luck > _MOST_LUCK or (right - most) / count <= _STANDARD_ERRORS * error:
        raise MixresError(
            f"The model is not clearly better than guessing: it scores {scores}, which could be luck. "
            f"To tell, {_MORE_WINDOWS}. {_FORCE}"
        )
    _log.info("the model scores %s", scores)


def _bout_error(windows: Windows, rows: Integers, right: Mask) -> float:
    """Return the standard error of the accuracy on `rows` over bouts, the stretches of a recording with one label.

    A bout's windows are alike, so a lucky guess at one is mostly right for all of them.
    """
    order = np.lexsort((windows.start[rows], windows.device.codes[rows], windows.recording[rows]))
    recordings, labels = windows.recording[rows[order]], windows.label.codes[rows[order]]
    bouts = np.r_[0, np.cumsum((recordings[1:] != recordings[:-1]) | (labels[1:] != labels[:-1]))]
    excess = np.bincount(bouts, right[order] - right.mean())
    return float(np.linalg.norm(excess)) / len(rows)


def _check_not_worse(new: Mask, old: Mask, rival: _Rival) -> None:
    """Refuse a model that trails its rival by more than the rival's margin, and by more than chance would explain.

    `new` and `old` say which of the rival's rows each model got right. The test for chance is McNemar's.
    """
    scores = f"{new.mean():.1%} against the {old.mean():.1%} of {rival.name}, on {len(new):,} held-out windows"
    if rival.margin != _MARGIN:
        scores += f" that {rival.name} may have trained on"
    lost, gained = int((old & ~new).sum()), int((new & ~old).sum())
    if lost - gained > max(rival.margin * len(new), _STANDARD_ERRORS * math.sqrt(lost + gained)):
        raise MixresError(f"The model is clearly worse: it scores {scores}. {_FORCE}")
    _log.info("the model scores %s", scores)


def _held_out(fleet: Fleet, run: Run, record: SplitRecord, model: Model) -> tuple[Windows, Mask]:
    """Return the store's windows, and the mask of those that can test the model. `record` is the run's split."""
    stream, remedy = run.config.stream or run.stream, f"To get some, {_MORE_WINDOWS}."
    try:
        windows = open_windows(fleet, stream, None, None, run.max_windows)
    except MixresError as error:
        raise MixresError(f"There are no held-out windows of '{stream}': {error} {remedy}") from None
    if not windows.stream.matches(model.stream):
        raise MixresError(f"It reads {model.stream}, and the store holds {windows.stream}. Fit again on the store.")
    split = record.among(windows, run.test_split)
    usable = windows.feeding(model.card.front_end.view) & (windows.label.codes >= 0)
    test = (split.test | windows.held_out) & ~split.seen & usable
    if not test.any():
        raise MixresError(f"The store has no labelled, held-out windows of '{stream}' that it can read. {remedy}")
    return windows, test


def _rival(fleet: Fleet, windows: Windows, test: Mask, model: Model, release: dict[str, Any]) -> _Rival:
    """Load a released model, and choose the `test` windows to compare on, preferring those that it has not seen."""
    name, released = f"release {release['number']}", Model(fleet.model(release["number"]))
    if not released.stream.matches(model.stream):
        raise MixresError(
            f"The model cannot be compared with {name}: it reads {model.stream}, and that reads {released.stream}. "
            f"No window suits both, so judge it with `trainer evaluate`. {_FORCE}"
        )
    test = test & windows.feeding(released.card.front_end.view)
    if test.sum() < _LEAST_TO_COMPARE:
        raise MixresError(
            f"The model cannot be compared with {name}: that takes {_LEAST_TO_COMPARE} held-out windows that both can "
            f"read, and the store has {test.sum()}. To get more, {_MORE_WINDOWS}. {_FORCE}"
        )
    unseen = test & windows.held_out
    with suppress(MixresError):  # its run may be gone
        if release["run"]:
            unseen = test & ~Run.open(release["run"]).split_record().among(windows, "").seen
    if unseen.sum() >= min(_LEAST_UNSEEN, test.sum()):
        return _Rival(name, released, _thinned(unseen), _MARGIN)
    return _Rival(name, released, _thinned(test), _MARGIN_IF_TRAINED_ON)


def _thinned(mask: Mask) -> Integers:
    """Return the rows of a mask, evenly thinned to at most 2,000."""
    rows = np.flatnonzero(mask)
    return rows[:: math.ceil(len(rows) / _MOST_WINDOWS)]


def _right_answers(windows: Windows, tests: Iterable[tuple[Model, Integers]]) -> list[Mask]:
    """Return for each model the mask of those of its rows that it gets right, decoding each window once.

    A model reads a full-resolution window as a device would, and a summary as it is.
    """
    tallies = [(model, set(rows.tolist()), np.zeros(len(windows), bool)) for model, rows in tests]
    for row, values in windows.source.values(np.array(sorted(set().union(*(rows for _, rows, _ in tallies))))):
        for model, rows, right in tallies:
            if row in rows:
                stored = parse_resolution(windows.resolution[row])
                front_end, finest = model.card.front_end, model.resolutions[0]
                inputs = front_end.at(finest, values) if stored == FULL else front_end(values, stored.method)
                right[row] = model.card.labels[model.logits(inputs[None]).argmax()] == windows.label[row]
    return [right for _, _, right in tallies]
