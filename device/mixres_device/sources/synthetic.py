"""The source that makes up a signal, so that a device can be tried without a sensor."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from mixres_device.sources.source import Source, SourceContext, random_identity
from mixres_shared import synthetic
from mixres_shared.recordings import Block, Recording
from mixres_shared.stream import Stream
from mixres_shared.windowing.settings import Positive
from mixres_shared.windowing.windower import Capture


class Synthetic(Source):
    """A made-up wearable that goes through its activities in turn, and labels them. Each device moves differently."""

    type: Literal["synthetic"] = "synthetic"
    seconds: Positive | None = None
    """How much signal it makes. By default it never ends, and so runs in real time."""
    speed: Positive | None = None
    seed: int = Field(default=0, ge=0)
    is_playback: ClassVar[bool] = True

    @property
    def pace(self) -> float | None:
        return self.speed or (None if self.seconds else 1.0)

    def stream(self, context: SourceContext) -> Stream:
        return context.settings.stream_like(self._recording(context.device), context.stream_name)

    def captures(self, context: SourceContext) -> Iterator[Capture]:
        yield Capture(self._recording(context.device), random_identity())

    def _recording(self, wearer: str) -> Recording:
        def blocks() -> Iterator[Block]:
            total = None if self.seconds is None else round(self.seconds * synthetic.RATE_HZ)
            for number in itertools.count():
                left = None if total is None else total - number * synthetic.BOUT_SAMPLES
                if left is not None and left <= 0:
                    return
                activity, samples = synthetic.bout(wearer, number, self.seed)
                samples = samples[:, :left]
                yield Block(samples, labels=np.full(samples.shape[1], activity, dtype=object))

        start_time = time.time() - (0 if self.pace else self.seconds or 0)  # a backlog ends now
        name = Path("the synthetic wearable")
        return Recording(name, "sensor", synthetic.CHANNELS, synthetic.UNITS, synthetic.RATE_HZ, blocks, start_time)
