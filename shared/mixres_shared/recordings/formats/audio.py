"""Whatever libsndfile reads."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.rate import prefer_file_rate

_BLOCK_VALUES = 1 << 16
# How libsndfile's log says that the samples are not as long as the header declares.
_WRONG_LENGTH = re.compile(r"^\s*(data|SSND)\s*:.*should be", re.MULTILINE)
_CUT_SHORT = "the audio is not as long as its header says; read what is there"


def open_audio(path: Path, options: ReadOptions) -> Recording:
    """Open a sound file, whose samples are scaled so that full scale is 1."""
    with _open_sound(path) as sound:
        if sound.frames == 0:
            raise MixresError("the audio file holds no samples")
        warnings = [_CUT_SHORT] if _WRONG_LENGTH.search(sound.extra_info) else []
        channels = tuple(f"ch{index}" for index in range(sound.channels))
        rate_hz = prefer_file_rate(float(sound.samplerate), options, warnings)

    def blocks() -> Iterator[Block]:
        with _open_sound(path) as sound:
            remaining = sound.frames
            while len(frames := sound.read(_BLOCK_VALUES // len(channels), "float64", always_2d=True)):
                remaining -= len(frames)
                frames[np.isinf(frames)] = np.nan
                yield Block(np.ascontiguousarray(frames.T))
            if remaining == sound.frames:
                raise MixresError("the audio file holds no samples")
            if remaining > 0:
                warn(warnings, _CUT_SHORT)

    return Recording(path, "audio", channels, ("",) * len(channels), rate_hz, blocks, warnings=warnings)


def _open_sound(path: Path) -> soundfile.SoundFile:
    try:
        # By descriptor, so that the suffix has no say in the format. libsndfile closes it, on failure too.
        return soundfile.SoundFile(os.open(path, os.O_RDONLY))
    except soundfile.LibsndfileError as error:
        raise MixresError(
            "damaged, or not audio, delimited text, Parquet, Edge Impulse JSON or an image; save text as UTF-8 "
            f"(libsndfile says: {error.error_string.rstrip('.')})"
        ) from error
