"""File readers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.recordings.audio import open_audio
from mixres_shared.recordings.recording import Block, ReadOptions, Recording

__all__ = ["SUFFIXES", "Block", "ReadOptions", "Recording", "open_recording"]

SUFFIXES = frozenset({".wav", ".flac", ".csv"})


def open_recording(path: Path, options: ReadOptions = ReadOptions()) -> Recording:  # noqa: B008
    if path.suffix.lower() != ".csv":
        return open_audio(path, options)
    if options.rate_hz is None:
        raise MixresError(f"{path}: the file states no sample rate; give it with --rate HZ")
    with path.open() as file:
        channels = tuple(file.readline().strip().split(","))

    def blocks() -> Iterator[Block]:
        yield Block(np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).T.copy())

    return Recording(path, "sensor", channels, ("",) * len(channels), options.rate_hz, blocks)
