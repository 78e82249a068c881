"""Windows that a program already holds, for fitting without a store."""

import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from mixres_shared.errors import MixresError, explain
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.quantisers.uniform import Bits
from mixres_shared.signal.resolution import FULL, Resolution
from mixres_shared.stream import MAX_TEXT_LENGTH, Kind, Samples, Stream
from mixres_trainer.data.windows import NO_SUBJECT, window_keys

_Each = Sequence[Any] | NDArray[Any]
_LEAST_OVERLAP = 8
_FEW_SIZES = 8
_LEAST_WINDOWS_A_SIZE = 10


class Arrays:
    """Each window is [channels, samples] or [channels, height, width], and spans the same duration or scene.

    The largest are at full resolution, and smaller ones are taken for low-pass versions. Signals need `rate_hz`,
    the rate at full resolution. `labels`, `subjects`, `recordings` and `held_out` have one entry a window.
    Give windows that overlap or adjoin one name in `recordings`, so that they stay on one side of a split.
    Without `recordings`, a window that repeats the last samples of the one before it is taken to continue that one.
    """

    version = None

    def __init__(
        self,
        windows: Sequence[ArrayLike] | NDArray[Any],
        labels: _Each,
        *,
        rate_hz: float | None = None,
        kind: Kind | None = None,
        channels: Sequence[str] | None = None,
        stream: str | None = None,
        subjects: _Each | None = None,
        recordings: _Each | None = None,
        held_out: _Each | None = None,
    ) -> None:
        self._windows = [_checked(window, number) for number, window in enumerate(windows)]
        if not (count := len(self._windows)):
            raise MixresError("There are no windows.")
        shapes = Counter(window.shape for window in self._windows)
        if len(shapes) > _FEW_SIZES and statistics.median(shapes.values()) < _LEAST_WINDOWS_A_SIZE:
            raise MixresError(
                f"The {count:,} windows have {len(shapes):,} sizes, as uncut clips or pictures do. A smaller window "
                "stands for the same duration or scene at a lower resolution, so cut or pad them to one size."
            )
        full = max(shapes, key=math.prod)
        if len(full) == 2 and rate_hz is None:
            raise MixresError("Windows of [channels, samples] need rate_hz, the sample rate at full resolution.")
        if channels is not None and len(channels) != full[0]:
            raise MixresError(f"The windows have {full[0]} channels, on their first axis, not {len(channels)}.")
        kind = kind or ("sensor" if len(full) == 2 else "image")
        names = tuple(channels or (f"ch{number}" for number in range(full[0])))
        try:
            self.stream = Stream(name=stream or kind, kind=kind, channels=names, rate_hz=rate_hz, shape=full[1:])
        except ValidationError as error:
            raise MixresError(
                f"Windows of shape {list(full)}, channels first, do not suit: {explain(error)}."
            ) from None
        resolutions = {shape: str(self._resolution(shape)) for shape in shapes}
        contents = [_digest(window.astype(np.float32).tobytes()) for window in self._windows]
        owners = _texts("recordings", recordings, count)
        flags = np.zeros(count, bool) if held_out is None else np.asarray(held_out)
        if flags.dtype != bool or flags.shape != (count,):
            raise MixresError(f"held_out needs True or False for each of the {count:,} windows.")
        people, names_given = _texts("subjects", subjects, count), _texts("labels", labels, count)
        recording = np.array(
            [_digest(name.encode()) if name else own for name, own in zip(owners, contents, strict=True)]
        )
        start, length = np.array(contents) >> 2, np.ones(count, np.int64)
        keys = window_keys(recording, start)  # by content, so that a run knows a window among any neighbours
        traits = list(zip(people, names_given, flags.tolist(), strict=True))
        for number in range(1, count if recordings is None else 0):
            before = number - 1
            if traits[before] == traits[number] and (hop := _hop(self._windows[before], self._windows[number])):
                recording[number], start[number] = recording[before], start[before] + hop
                length[before] = length[number] = self._windows[number].shape[1]
        self.table = pa.table(
            {
                "key": keys,
                "device": pa.nulls(count, pa.string()),
                "recording": recording,
                "start": start,
                "length": length,
                "time": pa.nulls(count, pa.int64()),
                "subject": [name or NO_SUBJECT for name in people],
                "label": pa.array(names_given, pa.string()),
                "fields": pa.nulls(count, pa.string()),
                "resolution": [resolutions[window.shape] for window in self._windows],
                "held_out": flags,
            }
        )

    def values(self) -> Iterator[tuple[int, Samples]]:
        return ((number, window.astype(np.float64)) for number, window in enumerate(self._windows))

    def _resolution(self, shape: tuple[int, ...]) -> Resolution:
        stream = self.stream
        full = (len(stream.channels), *stream.shape)
        if shape == full:
            return FULL
        if len(shape) == len(full) and shape[0] == full[0] and max(shape[1:]) < max(stream.shape):
            rate = round((stream.rate_hz or max(stream.shape)) * max(shape[1:]) / max(stream.shape), 6)
            if rate and Lowpass(rate).shape(stream) == shape[1:]:
                return Resolution(Lowpass(rate), Bits(16))
        raise MixresError(f"A window of shape {list(shape)} is no smaller version of the largest, {list(full)}.")


def _checked(window: ArrayLike, number: int) -> NDArray[Any]:
    try:
        values = np.asarray(window)
    except ValueError:
        raise MixresError(f"The channels of window {number} differ in length.") from None
    if values.ndim not in (2, 3) or not values.size:
        raise MixresError(
            f"Window {number} has shape {list(values.shape)}, not [channels, samples] or [channels, height, width]."
        )
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise MixresError(f"Window {number} holds values that are not finite numbers.")
    return values


def _hop(before: NDArray[Any], after: NDArray[Any]) -> int | None:
    """By how many samples `after` follows `before`, if it begins with the other's last ones and those are not flat."""
    if before.ndim != 2 or before.shape != after.shape:
        return None
    size, change = after.shape[1], int((after != after[:, :1]).any(0).argmax())
    if not change:
        return None
    hops = np.arange(1, size - max(_LEAST_OVERLAP, change + 1) + 1)
    for place in (change, change - 1):
        hops = hops[(before[:, hops + place] == after[:, [place]]).all(0)]
    return next((hop for hop in hops.tolist() if np.array_equal(before[:, hop:], after[:, : size - hop])), None)


def _texts(name: str, given: _Each | None, count: int) -> list[str | None]:
    """None and NaN are missing."""
    if given is None:
        return [None] * count
    entries = np.asarray(given, object)
    if entries.shape != (count,):
        raise MixresError(f"{name} needs one entry for each of the {count:,} windows, not {list(entries.shape)}.")
    texts = [None if each is None or each != each else str(each) or None for each in entries]
    if any(text and len(text) > MAX_TEXT_LENGTH for text in texts):
        raise MixresError(f"An entry of {name} may have {MAX_TEXT_LENGTH} characters at most.")
    return texts


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
