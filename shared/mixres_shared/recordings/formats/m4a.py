"""M4A and AAC sound, as phones record it, through FFmpeg."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.rate import prefer_file_rate


def open_m4a(path: Path, options: ReadOptions) -> Recording:
    """Open the file's first track of sound, whose samples are scaled so that full scale is 1."""
    if (first := next(_frames(path), None)) is None:
        raise MixresError("the audio file holds no samples")
    form = (first.sample_rate, len(first.layout.channels))

    def blocks() -> Iterator[Block]:
        as_doubles = av.AudioResampler("dblp")
        for frame in _frames(path):
            if (frame.sample_rate, len(frame.layout.channels)) != form:
                raise MixresError("the sound's rate or channels change within the file")
            yield from (Block(np.array(each.to_ndarray(), np.float64)) for each in as_doubles.resample(frame))

    warnings: list[str] = []
    channels = tuple(f"ch{index}" for index in range(form[1]))
    rate_hz = prefer_file_rate(float(first.sample_rate), options, warnings)
    return Recording(path, "audio", channels, ("",) * len(channels), rate_hz, blocks, warnings=warnings)


def _frames(path: Path) -> Iterator[av.AudioFrame]:
    with path.open("rb") as file:
        # Naming the container keeps FFmpeg from taking the file for a playlist, and opening what that lists.
        container = "mp4" if file.peek(8)[4:8] == b"ftyp" else "aac"
        try:
            with av.open(file, "r", container) as sound:
                if sound.streams.audio:
                    yield from sound.decode(sound.streams.audio[0])
        except av.FFmpegError as error:
            raise MixresError(f"the M4A or AAC sound is damaged or cut short ({error.strerror})") from error
