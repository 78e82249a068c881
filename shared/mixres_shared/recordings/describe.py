"""What a file holds, after reading it to the end."""

import math
from dataclasses import dataclass
from pathlib import Path

from mixres_shared.recordings.formats import open_recording
from mixres_shared.recordings.recording import ReadOptions


@dataclass(frozen=True)
class Description:
    """What `device inspect` reports about a file."""

    kind: str
    channels: tuple[str, ...]
    units: tuple[str, ...]
    rate_hz: float | None
    samples: int
    """Of each channel, as in the file. For an image, its pixels."""
    first: tuple[float | None, ...]
    """Each channel's first sample; None where it is missing."""
    warnings: tuple[str, ...]


def describe(path: Path, options: ReadOptions) -> Description:
    """Read a file to its end, and return what it holds and what was assumed in reading it."""
    recording = open_recording(path, options)
    samples = 0
    first: tuple[float | None, ...] = ()
    for block in recording.blocks():
        values = block.samples.reshape(len(recording.channels), -1)
        first = first or tuple(None if math.isnan(value) else value for value in values[:, 0].tolist())
        samples += values.shape[1]
    return Description(
        recording.kind,
        recording.channels,
        recording.units,
        recording.rate_hz,
        samples,
        first,
        tuple(recording.warnings),
    )
