"""Folds for the little data that is at hand at full resolution."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mixres_shared.errors import MixresError
from mixres_trainer.data.split import Split, apart_from
from mixres_trainer.data.windows import Integers, Mask, Windows

FOLDS = 3
_LEAST_GROUPS = 2 * FOLDS
_STRETCHES = 3 * FOLDS


@dataclass(frozen=True)
class Folds:
    splits: list[Split]
    groups: Integers
    """For each window. Those of one group are alike, and so count as one for an interval."""
    unit: Literal["subject", "recording", "stretch"]


def cross_folds(windows: Windows, tried: Mask, seed: int) -> Folds:
    """Each of `tried` is validated once. Folds keep apart the largest groups of which every label has several."""
    labels = windows.label.codes

    def suffices(groups: Integers) -> bool:
        holders = (len(np.unique(groups[tried & (labels == label)])) for label in np.unique(labels[tried]))
        return len(np.unique(groups[tried])) >= _LEAST_GROUPS and min(holders) >= FOLDS

    if suffices(windows.subject.codes):
        return _dealt(windows, tried, windows.subject.codes, "subject", seed)
    if suffices(windows.recording):
        return _dealt(windows, tried, windows.recording, "recording", seed)
    stretches, order = np.full(len(windows), -1), np.lexsort((windows.start, windows.recording))
    for label in np.unique(labels[tried]):
        rows = order[(tried & (labels == label))[order]]
        stretches[rows] = label * _STRETCHES + np.arange(len(rows)) * _STRETCHES // len(rows)
    return _dealt(windows, tried, stretches, "stretch", seed)


def _dealt(
    windows: Windows, tried: Mask, groups: Integers, unit: Literal["subject", "recording", "stretch"], seed: int
) -> Folds:
    """Each group goes to the fold that has had its labels the least."""
    held, fold_of = np.zeros((FOLDS, len(windows.label.names))), np.full(len(windows), -1)
    for group in np.random.default_rng(seed).permutation(np.unique(groups[tried])):
        own = np.unique(windows.label.codes[tried & (groups == group)])
        fold = np.lexsort((held.sum(1), held[:, own].sum(1)))[0]
        held[fold, own] += 1
        fold_of[groups == group] = fold
    tests = [tried & (fold_of == fold) for fold in range(FOLDS)]
    splits = [Split(apart_from(windows, fold_of != fold, test), test, unit) for fold, test in enumerate(tests)]
    if any(len(np.unique(windows.label.codes[split.train])) < 2 for split in splits):
        raise MixresError("There is too little data to tell: the windows overlap so much that none can be kept apart.")
    return Folds(splits, groups, unit)
