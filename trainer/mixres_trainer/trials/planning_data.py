"""The windows that advice may rest on, which are labelled, at full resolution and not for the test, and their folds."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from mixres_ingest import Selection
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.split import Split, apart_from, split_windows
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs.origin import Data, open_windows

_LEAST_WINDOWS_A_LABEL = 10
_KEPT_A_LABEL = 30
_MOST_VALUES = 2**25
FOLDS = 3
_LEAST_GROUPS = 2 * FOLDS
_STRETCHES = 3 * FOLDS


@dataclass(frozen=True)
class PlanningData:
    windows: Windows
    train: Mask
    """Those that a fit would train on."""
    full: Mask
    """Those of them that are at full resolution, and whose label has enough to learn from and to try on."""
    test_split: str
    caveats: list[str]

    @classmethod
    def open(
        cls, data: Data, stream: str | None, version: str | None, selection: Selection | None, test: str | None
    ) -> Self:
        """The test windows are those of a plain `trainer fit`, whatever the selection and the seed."""
        windows = whole = open_windows(data, stream, version, None)
        split, caveats = split_windows(whole, test=test, seed=0), []
        if selection and selection.describe():
            windows = open_windows(data, stream, whole.source.version, selection)
        if not test and not (split.test & whole.held_out).any():
            caveats.append(
                f"It left out what a plain `trainer fit` tests on today: {split.how}. That moves with fit's seed and "
                "as the store grows, so give both commands one --test."
            )
        train = np.isin(windows.keys, whole.keys[split.train])
        if not (full := train & windows.at(FULL)).any():
            others = f" that is not held out ({split.how})" if (windows.at(FULL) & ~train).any() else ""
            raise MixresError(
                f"No labelled window{others} is at full resolution, so there is nothing to compare summaries with. "
                "Get some with `ingest import`, `ingest request` or `ingest policy --full-share`."
            )
        names = windows.label.names
        counts = np.bincount(windows.label.codes[full], minlength=len(names))
        kept = [name for name, count in zip(names, counts, strict=True) if count >= _LEAST_WINDOWS_A_LABEL]
        if len(kept) < 2:
            raise MixresError(
                f"There is too little data to tell: it takes two labels with {_LEAST_WINDOWS_A_LABEL} full-resolution "
                f"windows each, outside the test windows, and {'only one has' if kept else 'none has'} so many."
            )
        if rare := ", ".join(name for name in names if name not in kept):
            caveats.append(f"Left out, with under {_LEAST_WINDOWS_A_LABEL} full-resolution windows: {rare}.")
        return cls(windows, train, full & windows.label.is_in(kept), split.how, caveats)

    def thinned(self, mask: Mask, most: int, seed: int) -> Mask:
        """A random part, if there are more than `most`, or more than memory should hold. Rare labels keep theirs."""
        stream, labels = self.windows.stream, self.windows.label.codes
        most = min(most, _MOST_VALUES // (len(stream.channels) * math.prod(stream.shape)))
        rows, turn = np.random.default_rng(seed).permutation(np.flatnonzero(mask)), np.full(len(mask), _KEPT_A_LABEL)
        for label in np.unique(labels[rows]):
            first = rows[labels[rows] == label][:_KEPT_A_LABEL]
            turn[first] = np.arange(len(first))
        kept = np.zeros_like(mask)
        kept[rows[turn[rows].argsort(kind="stable")[:most]]] = True
        return kept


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
