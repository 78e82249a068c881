"""Fitting a resolution to a task: codebooks from a trained model's gradients, and a quick choice among them.

Squared error is a poor guide to what a summary may lose. So each candidate is judged by how far it moves the model's
answers for windows that the model has not seen, which takes no further training.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mixres_shared.signal.methods.method import Full, Method
from mixres_shared.signal.quantisers.fitted import Codebook, Fitted
from mixres_shared.signal.resolution import Resolution, Summary, default_resolution, discreet_resolution
from mixres_shared.stream import Origin, Samples, Stream
from mixres_trainer.data.windows import Integers, Mask
from mixres_trainer.evaluation.costs import summary_cost
from mixres_trainer.training.job import Job
from mixres_trainer.trials.sample import Sample

STEPS = tuple(round(2 ** (rung / 4), 1) if rung >= 0 else round(2 ** (rung / 4), 2) for rung in range(-12, 19))
"""The steps of `fit` that a search tries, from 0.12 to 23. Each takes about a quarter fewer bytes than the last."""
_MOST_WINDOWS, _MOST_VALUES = 400, 2**25
_BATCH_WINDOWS = 32
_FEWEST_VALUES = 16
_DISTURBANCE = 0.25
"""Candidates are compared where they move the answers by this share of how much two windows' answers differ."""


def fitted_methods(stream: Stream) -> list[Method]:
    """Return the methods that are worth a codebook. Images and tiny windows have none.

    They are the defaults', which keep all that a model reads. The quantiser drops high frequencies by itself, and a
    smaller method would set a floor under the loss that no step can lift.
    """
    usual = default_resolution(stream).method
    if stream.kind == "image" or not _FEWEST_VALUES <= math.prod(usual.shape(stream)) <= stream.shape[0]:
        return []
    return list(dict.fromkeys([usual, discreet_resolution(stream).method]))


def at_step(resolution: Resolution, step: float) -> Resolution:
    """Return a fitted resolution with another step, and the same method and codebook."""
    assert isinstance(resolution.quantiser, Fitted)
    return Resolution(resolution.method, replace(resolution.quantiser, deviations=step))


class Teacher:
    """A trained job's model, with the full-resolution windows of a sample that it `learnt` from, and `unseen` ones."""

    def __init__(self, job: Job, sample: Sample, learnt: Mask, unseen: Mask) -> None:
        self._kind, self._front_end, self._sample = job.kind, job.front_end, sample
        self._classifier = job.classifier.cpu().eval()
        self._learnt, self._unseen = (self._some(np.flatnonzero(each)) for each in (learnt, unseen))
        self._answers = self._answer(self._reduced(Full(), self._unseen), Full())
        others = self._answers[np.random.default_rng(0).permutation(len(self._answers))]
        self._allowed = _DISTURBANCE * float((self._answers - others).abs().mean())

    def fitted(self, resolution: Resolution) -> Resolution:
        """Return a resolution whose quantiser is `fit` with a codebook for this model.

        If the model reads another view than the method's own, no gradient reaches the values, and all frequencies
        weigh alike.
        """
        values, gradients = self._reduced(method := resolution.method, self._learnt), []
        if method.views(self._sample.stream)[0] != self._front_end.view:
            return resolution.fitted_to(values)
        targets = torch.from_numpy(self._kind.targets(self._learnt, 0)).split(_BATCH_WINDOWS)
        for batch, truth in zip(self._batches(values, method), targets, strict=True):
            logits = self._classifier(batch.requires_grad_()).double()
            gradients.append(torch.autograd.grad(-(truth * self._kind.log_probabilities(logits)).sum(), batch)[0])
        return resolution.fitted_to(values, torch.cat(gradients).double().numpy())

    def rank(self, methods: Sequence[Method]) -> dict[Resolution, float]:
        """Return resolutions that disturb the model alike, each with its bytes a window, the cheapest first.

        Each method is tried with its whole codebook, without the weights, and with the empty one.
        """
        found: dict[Resolution, float] = {}
        for method in (each for each in methods if self._front_end.view in each.views(self._sample.stream)):
            quantiser, values = (
                self.fitted(Resolution(method, Fitted(1))).quantiser,
                self._reduced(method, self._unseen),
            )
            assert isinstance(quantiser, Fitted)
            whole = quantiser.codebook or Codebook()
            for codebook in dict.fromkeys([whole, replace(whole, weights=()), Codebook()]):
                found |= self._coarsest(Resolution(method, Fitted(1, codebook)), values)
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _coarsest(self, resolution: Resolution, values: Samples) -> dict[Resolution, float]:
        """Bisect for the largest step that the model bears, and interpolate the bytes. There may be no such step."""
        low, high, tried = -1, len(STEPS), {}
        while high - low > 1:
            middle = (low + high) // 2
            tried[middle] = self._try(at_step(resolution, STEPS[middle]), values)
            low, high = (middle, high) if tried[middle][0] <= self._allowed else (low, middle)
        if low < 0:
            return {}
        moves, sizes = np.transpose([tried[low], tried.get(high, tried[low])])
        size = np.interp(self._allowed, moves, sizes)
        return {at_step(resolution, STEPS[low]): float(size)}

    def _try(self, resolution: Resolution, values: Samples) -> tuple[float, float]:
        """Return how far a resolution moves the answers for some reduced windows, and the bytes of each."""
        stream = self._sample.stream
        coded = resolution.encode(values.reshape(-1, *values.shape[2:]), len(stream.channels))
        summaries = [Summary(Origin(0, 0, 1), resolution, each) for each in coded]
        answers = self._answer(np.stack([each.values(stream) for each in summaries]), resolution.method)
        return float((answers - self._answers).abs().mean()), summary_cost(summaries, stream).row_bytes

    @torch.no_grad()
    def _answer(self, values: Samples, method: Method) -> Tensor:
        logits = torch.cat(list(map(self._classifier, self._batches(values, method))))
        return self._kind.log_probabilities(logits).exp()

    def _batches(self, values: Samples, method: Method) -> Iterator[Tensor]:
        for first in range(0, len(values), _BATCH_WINDOWS):
            yield torch.from_numpy(
                np.stack([self._front_end(each, method) for each in values[first:][:_BATCH_WINDOWS]])
            )

    def _reduced(self, method: Method, rows: Integers) -> Samples:
        held, stream = self._sample.held, self._sample.stream
        return np.stack([method.reduce(np.asarray(held[row], np.float64), stream) for row in rows.tolist()])

    def _some(self, rows: Integers) -> Integers:
        """Return as many of these rows as are needed, evenly spread."""
        stream = self._sample.stream
        most = max(1, min(_MOST_WINDOWS, _MOST_VALUES // (len(stream.channels) * math.prod(stream.shape))))
        return rows[:: math.ceil(len(rows) / most)]
