"""The finest resolutions that may leave a device. Only its own config sets them."""

import math

from mixres_device.config import DeviceConfig
from mixres_shared.errors import MixresError
from mixres_shared.signal.bands import Bands
from mixres_shared.signal.full import Full
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution, parse_resolution
from mixres_shared.stream import Stream

PRIVATE_BANDS = 16
_CARRIES_SPEECH_HZ = 1000
"""A stream this fast counts as sound, whatever its source calls it."""


class Ceiling:
    def __init__(self, device: DeviceConfig, stream: Stream) -> None:
        self._stream = stream
        self._config = device.streams[stream.name]
        self._finest = [parse_resolution(text) for text in self._config.ceiling or ["full"]]
        self._private: Resolution | None = None
        if device.private and (stream.kind == "audio" or (stream.rate_hz or 0) >= _CARRIES_SPEECH_HZ):
            seconds = stream.window_seconds + 1e-9
            # The difference between two windows that overlap would tell what a shorter stretch held.
            if seconds < 1 or (self._config.hop_seconds or seconds) < stream.window_seconds:
                raise MixresError(
                    f"On a private device, the windows of '{stream.name}' last a second or more and do not overlap. "
                    "Change its window_seconds or hop_seconds."
                )
            self._private = parse_resolution(str(Bands(PRIVATE_BANDS, min(math.floor(seconds), 1024))))

    def allows(self, resolution: Resolution) -> bool:
        return self.allows_model(resolution) and any(self._is_within(resolution, each) for each in self._finest)

    def allows_model(self, resolution: Resolution) -> bool:
        """A model's answers leave the device too, so on a private one it hears no more than ingest does."""
        return self._private is None or self._is_within(resolution, self._private)

    def choose(self) -> Resolution:
        """The config's resolution, or else the usual one or the finest that is allowed."""
        if self._config.ring_max_bytes and not self.allows(FULL):
            raise MixresError(
                f"The stream '{self._stream.name}' would keep full-resolution windows, which are above its ceiling. "
                "Remove its ring_max_bytes."
            )
        if self._config.resolution:
            wanted = [parse_resolution(self._config.resolution)]
        else:
            wanted = [default_resolution(self._stream), *filter(None, [self._private]), *self._finest]
        wanted[0].shape(self._stream)
        if chosen := next(filter(self.allows, wanted), None):
            return chosen
        limits = self._finest if self.allows_model(wanted[0]) or self._private is None else [self._private]
        raise MixresError(
            f"The stream '{self._stream.name}' would send {wanted[0].method}, which is above its ceiling, "
            f"{', '.join(str(each.method) for each in limits)}. Set a `resolution` within that."
        )

    def _is_within(self, resolution: Resolution, limit: Resolution) -> bool:
        if isinstance(limit.method, Full):
            return True
        if resolution.method.family != limit.method.family:
            return False
        sizes = zip(resolution.shape(self._stream), limit.shape(self._stream), strict=True)
        return all(size <= most for size, most in sizes)
