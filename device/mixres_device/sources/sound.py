"""What the live sources of sound have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from mixres_device.sources.live import LiveSource
from mixres_device.sources.source import Surroundings
from mixres_device.sources.tap import Tap
from mixres_shared.recordings import Block, Recording
from mixres_shared.stream import MAX_CHANNELS, Samples

# The bytes of a sample, and how many of them, from the low end, hold its value.
WIDTHS = {"U8": (1, 1), "S16_LE": (2, 2), "S24_3LE": (3, 3), "S24_LE": (4, 3), "S32_LE": (4, 4), "FLOAT_LE": (4, 4)}


@dataclass(frozen=True)
class Sound:
    """Whole frames of interleaved samples."""

    format: str
    channels: int
    rate_hz: float
    data: bytes = b""

    def __len__(self) -> int:
        return len(self.data)

    def samples(self) -> Samples:
        width, used = WIDTHS[self.format]
        if self.format == "FLOAT_LE":
            values = np.frombuffer(self.data, "<f4").astype(np.float64)
        elif self.format == "U8":
            values = np.frombuffer(self.data, np.uint8) / 128 - 1
        else:
            words = np.zeros((len(self.data) // width, 4), np.uint8)
            words[:, -used:] = np.frombuffer(self.data, np.uint8).reshape(-1, width)[:, :used]
            values = words.view("<i4") / 2**31
        return np.ascontiguousarray(values.reshape(-1, self.channels).T)


class SoundSource(LiveSource):
    """A live source whose pieces are `Sound`."""

    channel_count: int = Field(default=1, ge=1, le=MAX_CHANNELS)

    def _recording(self, tap: Tap[Sound], surroundings: Surroundings) -> Recording | None:
        first = next(tap.peek(), None)
        return None if first is None else self._describe(first, (Block(sound.samples()) for sound in tap))

    def _describe(self, sound: Sound, blocks: Iterator[Block]) -> Recording:
        names = tuple(f"ch{index}" for index in range(sound.channels))
        return Recording(Path(self.description), "audio", names, ("",) * len(names), sound.rate_hz, lambda: blocks)
