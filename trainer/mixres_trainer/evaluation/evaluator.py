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
from mixres_trainer.data.examples import Examples
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Integers, Mask, Windows, finest_first
from mixres_trainer.evaluation.costs import summary_cost
from mixres_trainer.evaluation.metrics import Breakdown, Evaluation, ResolutionScore, Scorer, TimedBreakdown

Predict = Callable[[Tensor], Any]
"""A function from inputs of the shape [batch, channels, *size] to logits of the shape [batch, labels]."""

MAX_TEST_WINDOWS = 50_000
"""Of more test windows than this, only so many are decoded and scored."""
_KEPT_A_KIND = 100
_PROBED_WINDOWS = 256
_FEW_WINDOWS = 100
_BATCH_WINDOWS = 256
_LEAST_TO_VALIDATE = 20
_TIMINGS = 100


class Evaluator:
    """The test windows of a split, ready to score a model whose classes are `labels`.

    `stored` lists the resolutions at which the windows are stored. `groups` has their examples at each of those and, if
    some are at full resolution, at each of `resolutions` too. A full-resolution window is reduced into every group.
    Fill the groups with `loaded` before scoring.
    """

    def __init__(
        self,
        windows: Windows,
        split: Split,
        front_end: FrontEnd,
        labels: Sequence[str],
        resolutions: Sequence[Resolution] = (),
    ) -> None:
        self._windows, self._split, self._labels = windows, split, labels
        self._mask = split.test & windows.feeding(front_end.view)
        if not self._mask.any():
            raise MixresError(f"No test window ({split.how}) can feed the {front_end.view} view. Choose with --test.")
        self._available = int(self._mask.sum())
        if self._available > MAX_TEST_WINDOWS:
            self._mask = _thinned(windows, self._mask)
        self._scorer = Scorer(windows, labels)
        self.stored = windows.resolutions(self._mask)
        self.groups = [
            Examples(front_end, each, np.flatnonzero(self._mask & windows.at(each, FULL)), keeps_sample=True)
            for each in finest_first([*self.stored, *(resolutions if FULL in self.stored else ())], windows.stream)
        ]

    def validated(self, trained: Sequence[Resolution]) -> list[Resolution]:
        """Return those of the `trained` resolutions at which devices may use the model.

        Each must have 20 test windows or, if none has so many, as many as the best tested one.
        """
        counts = {group.resolution: len(group) for group in self.groups if group.resolution in trained}
        least = min(_LEAST_TO_VALIDATE, max(counts.values(), default=0))
        return [each for each in trained if counts.get(each, 0) >= least]

    def probe(self, predict: Predict, resolutions: Collection[Resolution]) -> dict[str, float]:
        """Return a quick accuracy at each of these resolutions, from at most 256 windows, for the learning curve."""
        return {
            str(group.resolution): self.score(group, predict, group.spaced(_PROBED_WINDOWS)).accuracy
            for group in self.groups
            if group.resolution in resolutions
        }

    def score(self, group: Examples, predict: Predict, places: Integers | None = None) -> Breakdown:
        """Score a model on one of `groups`, or on only these places of it."""
        rows = group.rows if places is None else group.rows[places]
        return self._scorer.breakdown(rows, _predicted_classes(group, predict, places))

    def overall(self, predict: Predict) -> Breakdown:
        """Score a model on each test window once, at the resolution at which the window is stored."""
        return self._scorer.breakdown(*self._as_stored([_predicted_classes(group, predict) for group in self.groups]))

    def evaluate(
        self,
        model: bytes,
        trained: Collection[Resolution],
        subjects: Collection[str],
        enlarge: Callable[[Tensor], Tensor] | None,
    ) -> Evaluation:
        """Score and time the content of an ONNX file at every resolution.

        `trained` and `subjects` say what the model trained on, which decides the caveats. For a model that skips levels
        on small inputs, `enlarge` brings a batch to full size, so that it is also scored without skipping.
        """
        predict, stopwatch, guesses, scores = predictor(model), Stopwatch(model), [], []
        for group in self.groups:
            guesses.append(_predicted_classes(group, predict))
            first, without_skipping = group.take(np.zeros(1, np.int64)), None  # one window is timed
            if enlarge:
                unskipped = self.score(group, lambda batch: predict(enlarge(batch)))
                without_skipping = TimedBreakdown(**dict(unskipped), latency_ms=stopwatch.milliseconds(enlarge(first)))
            scores.append(
                ResolutionScore(
                    **dict(self._scorer.breakdown(group.rows, guesses[-1])),
                    latency_ms=stopwatch.milliseconds(first),
                    resolution=str(group.resolution),
                    trained=group.resolution in trained,
                    window_bytes=self._window_bytes(group),
                    without_skipping=without_skipping,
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
        """From each group's guesses, return each test window's row and the guess at its stored resolution."""
        masks = [self._windows.at(group.resolution)[group.rows] for group in self.groups]
        rows = [group.rows[mask] for group, mask in zip(self.groups, masks, strict=True)]
        return np.concatenate(rows), np.concatenate([each[mask] for each, mask in zip(guesses, masks, strict=True)])

    def _window_bytes(self, group: Examples) -> float:
        """Return the bytes that a device would send for each window, in batches of 256 from one recording."""
        windows, resolution, summaries = self._windows, group.resolution, list[Summary]()
        is_stored, length = windows.at(resolution), math.prod(windows.stream.shape)
        for row, values in sorted(group.sample.items()):
            reduced = values if is_stored[row] else resolution.method.reduce(values, windows.stream)
            origin = Origin(1, len(summaries) * length, length)
            summaries.append(Summary(origin, resolution, resolution.encode(reduced, len(reduced))[0]))
        cost = summary_cost(summaries, windows.stream)
        return round(cost.row_bytes + cost.batch_bytes / _BATCH_WINDOWS, 1)

    def _caveats(self, trained: Collection[Resolution], subjects: Collection[str]) -> list[str]:
        """Return a sentence for each thing that this test cannot show."""
        windows, caveats = self._windows, []
        if (count := int(self._mask.sum())) < self._available:
            caveats.append(f"The scores are of {count:,} of the {self._available:,} test windows, evenly spread.")
        if FULL not in self.stored:
            caveats.append(
                "No test window is at full resolution, so the accuracy does not show what the summaries lose."
            )
        if FULL not in trained:
            caveats.append(
                "No training window is at full resolution, so the accuracy does not show what full detail would add, "
                "and devices reduce each window before they classify it."
            )
        if untested := [str(each) for each in trained if each not in {group.resolution for group in self.groups}]:
            caveats.append(f"No test window shows how the model does at {', '.join(untested)}.")
        if set(windows.subject.among(self._mask)) & set(subjects):
            caveats.append("The same subjects train and test, so the accuracy does not show how new ones would fare.")
        tested = windows.label.among(self._mask)
        if unknown := [label for label in tested if label not in self._labels]:
            caveats.append(
                f"No training window has the label {', '.join(unknown)}, so its test windows count as wrong."
            )
        if missing := [label for label in self._labels if label not in tested]:
            caveats.append(f"No test window has the label {', '.join(missing)}.")
        if count < _FEW_WINDOWS:
            caveats.append(f"With {count} test windows, the accuracy may be off by {98 / count**0.5:.0f} points.")
        return caveats


class Stopwatch:
    """Times the content of an ONNX file in onnxruntime on one thread, as a device would run it."""

    def __init__(self, model: bytes) -> None:
        self._session = open_session(model)

    def milliseconds(self, inputs: Tensor) -> float:
        """Return the median time of a run on these inputs. It runs 5 to 100 times, for about a fifth of a second."""
        feed, times = {"window": inputs.contiguous().numpy()}, list[float]()
        while len(times) < 5 or (len(times) < _TIMINGS and sum(times) < 0.2):
            began = time.perf_counter()
            self._session.run(None, feed)
            times.append(time.perf_counter() - began)
        return round(1000 * statistics.median(times), 3)


def predictor(model: bytes) -> Predict:
    """Return a function that runs the content of an ONNX file, on as many threads as torch uses."""
    session = open_session(model, torch.get_num_threads())
    return lambda batch: session.run(None, {"window": batch.contiguous().numpy()})[0]


def resolutions_to_test(trained: Sequence[Resolution], front_end: FrontEnd) -> list[Resolution]:
    """Return the `trained` resolutions, given finest first, and two coarser ones, for a test.

    The coarser ones show how accuracy falls with bytes. A model that trained only at full resolution is also tested at
    the stream's usual summary.
    """
    stream, chosen = front_end.stream, list(trained)
    if chosen == [FULL]:
        usual = default_resolution(stream)
        chosen.append(usual if front_end.view in usual.method.views(stream) else parse_resolution("wavelet:db2/1"))
    for _ in range(2):
        chosen.append(chosen[-1].coarser(stream))
    return chosen


def _thinned(windows: Windows, mask: Mask) -> Mask:
    """Keep an evenly spread share of the windows, and a few more of each label and resolution so that none is lost."""
    rows, kept = np.flatnonzero(mask), np.zeros_like(mask)
    kinds = windows.label.codes[rows] * len(windows.resolution.names) + windows.resolution.codes[rows]
    parts = np.split(rows[kinds.argsort(kind="stable")], np.unique(kinds, return_counts=True)[1].cumsum()[:-1])
    least = min(_KEPT_A_KIND, MAX_TEST_WINDOWS // (2 * len(parts)))
    for part in parts:
        count = least + (MAX_TEST_WINDOWS - least * len(parts)) * len(part) // len(rows)
        kept[part[np.linspace(0, len(part) - 1, count).astype(np.int64)]] = True
    return kept


def _predicted_classes(group: Examples, predict: Predict, places: Integers | None = None) -> Integers:
    """Return the index of the largest logit for each example of a group."""
    return np.concatenate([np.asarray(predict(batch)).argmax(1) for batch in group.batches(places)])
