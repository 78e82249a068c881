"""Whatever libsndfile reads."""

from collections.abc import Iterator
from pathlib import Path

import soundfile

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Block, ReadOptions, Recording


def open_audio(path: Path, options: ReadOptions) -> Recording:
    try:
        info = soundfile.info(str(path))
    except soundfile.SoundFileError as error:
        raise MixresError(f"{path}: {error}") from error

    def blocks() -> Iterator[Block]:
        with soundfile.SoundFile(str(path)) as sound:
            while len(frames := sound.read(65536, always_2d=True)):
                yield Block(frames.T.copy())

    channels = tuple(f"ch{index}" for index in range(info.channels))
    return Recording(path, "audio", channels, ("",) * len(channels), float(info.samplerate), blocks)
