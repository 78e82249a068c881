"""Testing a model on held-out windows, at each resolution."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixres_shared.errors import MixresError
from mixres_shared.model import open_session
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, Resolution, Summary, default_resolution, parse_resolution
from mixres_shared.stream import Origin
from mixres_trainer.data.examples import Examples, feeding
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Integers, Windows, finest_first
from mixres_trainer.evaluation.costs import summary_cost
from mixres_trainer.evaluation.metrics import Breakdown, Evaluation, ResolutionScore, Scorer, Timed

Predict = Callable[[Tensor], Any]
"""From inputs to logits."""

_PROBED_WINDOWS = 256
_FEW_WINDOWS = 100
_BATCH_WINDOWS = 256
_LEAST_TO_VALIDATE = 20
_TIMINGS = 100


class Test:
    """The test windows as they are stored, and the full-resolution ones also reduced to `resolutions`."""

    def __init__(
        self,
        windows: Windows,
        split: Split,
        front_end: FrontEnd,
        labels: Sequence[str],
        resolutions: Sequence[Resolution] = (),
    ) -> None:
        self._windows, self._split, self._labels = windows, split, labels
        self._mask = split.test & feeding(windows, front_end.view)
        if not self._mask.any():
            raise MixresError(f"No test window ({split.how}) can feed the {front_end.view} view. Choose with --test.")
        self._scorer = Scorer(windows, labels)
        self.stored = windows.resolutions(self._mask)
        self.groups = [
            Examples(front_end, each, np.flatnonzero(self._mask & windows.at(each, FULL)), keeps_sample=True)
            for each in finest_first([*self.stored, *(resolutions if FULL in self.stored else ())], windows.stream)
        ]

    def validated(self, trained: Sequence[Resolution]) -> list[Resolution]:
        """Those that devices may use: learned and, as far as there are windows for it, tested on more than a few."""
        counts = {group.resolution: len(group) for group in self.groups if group.resolution in trained}
        least = min(_LEAST_TO_VALIDATE, max(counts.values(), default=0))
        return [each for each in trained if counts.get(each, 0) >= least]

    def probe(self, predict: Predict, resolutions: Collection[Resolution]) -> dict[str, float]:
        """Quick accuracies, from some of the windows."""
        found = {}
        for group in self.groups:
            if group.resolution in resolutions:
                places = group.spaced(_PROBED_WINDOWS)
                found[str(group.resolution)] = self.score(group, predict, places).accuracy
        return found

    def score(self, group: Examples, predict: Predict, places: Integers | None = None) -> Breakdown:
        rows = group.rows if places is None else group.rows[places]
        return self._scorer.breakdown(rows, _guesses(group, predict, places))

    def overall(self, predict: Predict) -> Breakdown:
        return self._scorer.breakdown(*self._as_stored([_guesses(group, predict) for group in self.groups]))

    def evaluate(
        self,
        model: bytes,
        trained: Collection[Resolution],
        subjects: Collection[str],
        enlarge: Callable[[Tensor], Tensor] | None,
    ) -> Evaluation:
        """Of a model file that was trained at those resolutions on those subjects. `enlarge` is for one that skips."""
        predict, stopwatch, guesses, scores = predictor(model), Stopwatch(model), [], []
        for group in self.groups:
            guesses.append(_guesses(group, predict))
            first, whole = group.take(np.zeros(1, np.int64)), None
            if enlarge:
                unskipped = self.score(group, lambda batch: predict(enlarge(batch)))
                whole = Timed(**dict(unskipped), latency_ms=stopwatch.milliseconds(enlarge(first)))
            scores.append(
                ResolutionScore(
                    **dict(self._scorer.breakdown(group.rows, guesses[-1])),
                    latency_ms=stopwatch.milliseconds(first),
                    resolution=str(group.resolution),
                    trained=group.resolution in trained,
                    window_bytes=self._window_bytes(group),
                    without_skipping=whole,
                )
            )
        stored = self._as_stored(guesses)
        return Evaluation(
            **dict(self._scorer.breakdown(*stored)),
            test_split=self._split.how,
            confusion=self._scorer.confusion(*stored),
            resolutions=scores,
            caveats=self._caveats(trained, subjects),
        )

    def _as_stored(self, guesses: Sequence[Integers]) -> tuple[Integers, Integers]:
        """Each window once, and the guess at its stored resolution."""
        own = [self._windows.at(group.resolution)[group.rows] for group in self.groups]
        rows = [group.rows[is_own] for group, is_own in zip(self.groups, own, strict=True)]
        return np.concatenate(rows), np.concatenate([each[is_own] for each, is_own in zip(guesses, own, strict=True)])

    def _window_bytes(self, group: Examples) -> float:
        """As a device would send them from one recording, with the overhead of a batch of 256 however few there are."""
        windows, resolution, summaries = self._windows, group.resolution, list[Summary]()
        is_own, length = windows.at(resolution), math.prod(windows.stream.shape)
        for row, values in sorted(group.sample.items()):
            reduced = values if is_own[row] else resolution.method.reduce(values, windows.stream)
            origin = Origin(1, len(summaries) * length, length)
            summaries.append(Summary(origin, resolution, resolution.encode(reduced, len(reduced))[0]))
        cost = summary_cost(summaries, windows.stream)
        return round(cost.row_bytes + cost.batch_bytes / _BATCH_WINDOWS, 1)

    def _caveats(self, trained: Collection[Resolution], subjects: Collection[str]) -> list[str]:
        windows, found = self._windows, []
        if FULL not in self.stored:
            found.append("No test window is at full resolution, so the accuracy does not show what the summaries lose.")
        if FULL not in trained:
            found.append(
                "No training window is at full resolution, so the accuracy does not show what full detail would add, "
                "and devices reduce each window before they classify it."
            )
        if untested := [str(each) for each in trained if each not in {group.resolution for group in self.groups}]:
            found.append(f"No test window shows how the model does at {', '.join(untested)}.")
        if set(windows.subject.among(self._mask)) & set(subjects):
            found.append("The same subjects train and test, so the accuracy does not show how new ones would fare.")
        tested = windows.label.among(self._mask)
        if unknown := [label for label in tested if label not in self._labels]:
            found.append(f"No training window has the label {', '.join(unknown)}, so its test windows count as wrong.")
        if missing := [label for label in self._labels if label not in tested]:
            found.append(f"No test window has the label {', '.join(missing)}.")
        if (count := int(self._mask.sum())) < _FEW_WINDOWS:
            found.append(f"With {count} test windows, the accuracy may be off by {98 / count**0.5:.0f} points.")
        return found


class Stopwatch:
    def __init__(self, model: bytes) -> None:
        self._session = open_session(model)

    def milliseconds(self, inputs: Tensor) -> float:
        """The median of as many runs as fit into a fifth of a second, and of five at least."""
        feed, times = {"window": inputs.contiguous().numpy()}, list[float]()
        while len(times) < 5 or (len(times) < _TIMINGS and sum(times) < 0.2):
            began = time.perf_counter()
            self._session.run(None, feed)
            times.append(time.perf_counter() - began)
        return round(1000 * statistics.median(times), 3)


def predictor(model: bytes) -> Predict:
    session = open_session(model, torch.get_num_threads())
    return lambda batch: session.run(None, {"window": batch.contiguous().numpy()})[0]


def resolutions_to_test(trained: Sequence[Resolution], front_end: FrontEnd) -> list[Resolution]:
    """The trained ones, finest first, and two steps below them, to show how accuracy falls with bytes."""
    stream, found = front_end.stream, list(trained)
    if found == [FULL]:
        usual = default_resolution(stream)
        found.append(usual if front_end.view in usual.method.views(stream) else parse_resolution("wavelet:db2/1"))
    for _ in range(2):
        found.append(found[-1].coarser(stream))
    return found


def _guesses(group: Examples, predict: Predict, places: Integers | None = None) -> Integers:
    return np.concatenate([np.asarray(predict(batch)).argmax(1) for batch in group.batches(places)])
