"""Windows as a model reads them: in memory while they fit the cache, and past that in a scratch file."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Samples, View
from mixres_shared.terminal import progress_bar
from mixres_trainer.data.windows import Integers, Mask, Windows

_log = logging.getLogger(__name__)

_SAMPLE_WINDOWS = 256
_SAMPLE_VALUES = 2**21
_LARGEST_VALUE = 1e30


class Examples:
    """Some windows at one resolution. Those that are stored at full resolution are reduced as a device would."""

    def __init__(
        self, front_end: FrontEnd, resolution: Resolution, rows: Integers, *, keeps_sample: bool = False
    ) -> None:
        self.resolution, self.rows, self._front_end = resolution, rows, front_end
        self.size = front_end.size(resolution)
        self.shape = (len(front_end.stream.channels), *self.size)
        self.row_bytes = 4 * math.prod(self.shape)
        self.sample: dict[int, Samples] = {}
        """With `keeps_sample`, the stored values of a few from all over, by row."""
        full_values = self.shape[0] * math.prod(front_end.stream.shape)
        most = max(1, min(_SAMPLE_WINDOWS, _SAMPLE_VALUES // full_values))
        self._sampled = set(self.spaced(most).tolist() if keeps_sample else ())
        self._held: NDArray[np.float32] | IO[bytes] = np.empty(0, np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Integers) -> Tensor:
        """[places, channels, *size]"""
        if isinstance(self._held, np.ndarray):
            return torch.from_numpy(self._held[places])
        # Mapping the file would be as quick, but its pages would count as this process's memory.
        taken, descriptor = np.empty((len(places), *self.shape), np.float32), self._held.fileno()
        for row, place in zip(taken, places.tolist(), strict=True):
            os.preadv(descriptor, [row.data], place * self.row_bytes)
        return torch.from_numpy(taken)

    def batches(self, places: Integers | None = None) -> Iterator[Tensor]:
        places = np.arange(len(self)) if places is None else places
        step = max(1, min(64, 2**18 // math.prod(self.shape)))
        return (self.take(places[first : first + step]) for first in range(0, len(places), step))

    def spaced(self, most: int) -> Integers:
        """Places that are spread evenly over all."""
        return np.unique(np.linspace(0, len(self) - 1, min(most, len(self))).astype(np.int64))

    def hold_in(self, file: IO[bytes] | None) -> None:
        self._held = file or np.empty((len(self), *self.shape), np.float32)

    def hold(self, inputs: NDArray[np.float32]) -> None:
        """Inputs that are ready, one for each of `rows`."""
        self._held = inputs

    def offer(self, row: int, values: Samples, stored_at: Resolution) -> None:
        place = int(self.rows.searchsorted(row))
        if place == len(self) or self.rows[place] != row:
            return
        if stored_at == self.resolution:
            inputs = self._front_end(values, stored_at.method)
        else:
            inputs = self._front_end.at(self.resolution, values)
        if isinstance(self._held, np.ndarray):
            self._held[place] = inputs
        else:
            self._held.seek(place * self.row_bytes)
            self._held.write(inputs.tobytes())
        if place in self._sampled:
            self.sample[row] = values.copy()


@contextmanager
def loaded(windows: Windows, groups: Sequence[Examples], *, cache_mb: float, scratch: Path | None) -> Iterator[None]:
    """Fills the groups in one pass over the source. Scratch files have no name, and so end with the process."""
    with ExitStack() as stack:
        room, files, wanted = cache_mb * 2**20, [], np.zeros(len(windows), bool)
        for group in sorted(groups, key=lambda each: len(each) * each.row_bytes):
            room -= len(group) * group.row_bytes
            if room < 0:
                files.append(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))
            group.hold_in(files[-1] if room < 0 else None)
            wanted[group.rows] = True
        resolutions = list(map(parse_resolution, windows.resolution.names))
        with progress_bar("Loading", len(windows)) as update:
            for done, (row, values) in enumerate(windows.source.values(), start=1):
                if wanted[row]:
                    check_values(windows, row, values)
                    for group in groups:
                        group.offer(row, values, resolutions[windows.resolution.codes[row]])
                if done % 500 == 0 or done == len(windows):
                    update(done, "")
        for file in files:
            file.flush()
        yield


def check_values(windows: Windows, row: int, values: Samples) -> None:
    if np.abs(values).max() > _LARGEST_VALUE:
        subject = windows.subject.names[windows.subject.codes[row]]
        raise MixresError(f"A window of '{subject}' holds values too large for a model.")


def feeding(windows: Windows, view: View) -> Mask:
    """The windows whose resolution can feed a view."""
    resolutions = map(parse_resolution, windows.resolution.names)
    return windows.at(*(each for each in resolutions if view in each.method.views(windows.stream)))


def choose_view(windows: Windows, train: Mask, wanted: View | None) -> View:
    """Unless one is wanted, the view that the most windows can feed; on a tie, the stream's usual one."""
    views: list[View] = [windows.stream.default_view, "waveform", "spectrum"]
    view = wanted or max(views, key=lambda each: int((train & feeding(windows, each)).sum()))
    if not (train & feeding(windows, view)).any():
        raise MixresError(f"No training window can feed the {view} view. Choose another recipe.")
    if unused := windows.resolution.among(train & ~feeding(windows, view)):
        _log.warning("left out the windows at %s, which cannot feed the %s view", ", ".join(unused), view)
    return view
