"""The few images that the simulations take, and their projection to a few dimensions."""

import hashlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import find_recordings, split_recordings
from mixres_shared.replay import infer_stream, open_capture
from mixres_shared.signal.methods.wavelet import Wavelet
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Windowing
from mixres_shared.windowing.settings import StreamSettings

LEVELS = 3
PER_CLASS = 100
_LARGEST_SIDE = 128


@dataclass(frozen=True)
class Images:
    stream: Stream
    labels: list[str]
    pixels: NDArray[np.float64]
    """[images, channels, height, width]: those of the first label, then those of the second."""

    @classmethod
    def read(cls, folder: Path, pattern: str, test: str | None) -> Self:
        """The first hundred of each of the first two labels."""
        entries = split_recordings(find_recordings(folder, pattern), full=None, test=test).rest
        labels = sorted({each.fields["label"] for each in entries if "label" in each.fields}, key=natural_order)[:2]
        chosen = [[each for each in entries if each.fields["label"] == label][:PER_CLASS] for label in labels]
        if sum(map(len, chosen)) < 2 * PER_CLASS:
            raise MixresError(
                f"The simulations take {PER_CLASS} images of each of the first two labels, and {folder} has "
                f"{' and '.join(str(len(each)) for each in chosen) or 'no labels'}. --pattern gives their {{label}}."
            )
        options, settings = ReadOptions(), StreamSettings()
        stream = infer_stream(chosen[0], options, settings, None)
        if stream.kind != "image" or min(stream.shape) < 2**LEVELS or max(stream.shape) > _LARGEST_SIDE:
            raise MixresError(
                f"The simulations take images of {2**LEVELS} to {_LARGEST_SIDE} pixels a side, not {stream}."
            )
        windowing = Windowing(stream, settings)
        pixels = [next(windowing.windows(open_capture(each, options)))[0].samples for each in chain(*chosen)]
        if not np.ptp(pixels, axis=0).any():
            raise MixresError(f"The images of {folder} are all the same.")
        return cls(stream, labels, np.stack(pixels))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.pixels.tobytes()).hexdigest()[:16]

    def projected(self, dimensions: int) -> NDArray[np.float32]:
        """[levels removed, images, dimensions]. One linear map serves all levels, so that high = low + residual."""
        planes = self.pixels.reshape(-1, *self.stream.shape)
        lower = (Wavelet("db2", level).separate(planes, self.stream)[0] for level in range(1, LEVELS + 1))
        flat = np.stack([planes, *lower]).reshape(LEVELS + 1, len(self.pixels), -1)
        flat = flat - flat[0].mean(0)
        points = flat @ principal_axes(flat[0], dimensions)
        return np.asarray(points / points[0].std(), np.float32)


def principal_axes(centred: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """[values, count], each turned so that its largest entry is positive."""
    axes = np.linalg.svd(centred, full_matrices=False)[2][:count]
    return np.asarray((axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1)[:, None], 1))).T)
