"""The windows that advice may rest on: labelled, at full resolution, and not for the test."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mixres_ingest import Selection
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.split import split_windows
from mixres_trainer.data.windows import Mask, Windows
from mixres_trainer.runs.origin import Data, open_windows

_LEAST_WINDOWS_A_LABEL = 10
_KEPT_A_LABEL = 30
_MOST_VALUES = 2**25


@dataclass(frozen=True)
class AtHand:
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
