"""The ceiling is the finest that a stream may leave the device. Only the device's own config sets it."""

import math

from mixres_device.config import DeviceConfig
from mixres_shared.errors import MixresError
from mixres_shared.signal.coarsening import is_within
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution, discreet_resolution, parse_resolution
from mixres_shared.stream import Stream

_PRIVATE_BANDS = 16


class Ceiling:
    """Decides which resolutions a policy may ask of one stream, and which its model may read.

    Sound from the device's surroundings has a ceiling even if the config names none: the config's own resolution, and
    the discreet one. On a private device, all sound is held to coarse bands as well.
    """

    def __init__(self, device: DeviceConfig, stream: Stream) -> None:
        self._stream = stream
        self._config = config = device.streams[stream.name]
        is_sound = stream.may_hold_speech
        self._private = self._private_bands() if device.private and is_sound else None
        self._finest = [parse_resolution(text) for text in config.ceiling or ["full"]]
        self._allows_ring = self.allows(FULL)
        """A config that keeps a ring has asked for full resolution outright, so the default for sound does not bar it.
        """
        if is_sound and not config.source.is_playback and not (config.ceiling or self._private):
            self._finest = [discreet_resolution(stream), *map(parse_resolution, filter(None, [config.resolution]))]

    @property
    def withholds_speech(self) -> bool:
        """Whether windows that hold speech must stay on the device."""
        return self._private is not None

    def allows(self, resolution: Resolution) -> bool:
        """Return whether summaries at this resolution may leave the device."""
        return self.allows_model(resolution) and any(self._is_within(resolution, each) for each in self._finest)

    def allows_model(self, resolution: Resolution) -> bool:
        """Return whether a model may read this resolution.

        A model's answers leave the device too, so on a private device it hears no more than ingest does.
        """
        return self._private is None or self._is_within(resolution, self._private)

    def choose(self) -> Resolution:
        """Return the resolution to send without a policy: the config's, or else the default, or the finest allowed.

        Raises MixresError if the config asks for more than its own ceiling.
        """
        if self._config.ring_max_bytes and not self._allows_ring:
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

    def caveat(self) -> str | None:
        """Say if the stream keeps less of its signal than the default does, though its config has not asked."""
        chosen, config = self.choose(), self._config
        if config.resolution or config.ceiling or self._private or chosen == default_resolution(self._stream):
            return None
        return (
            f"'{self._stream.name}' is fast enough to hold speech, so it sends {chosen}, which has only the lowest "
            f'quarter of its frequencies. To keep them, set resolution = "{default_resolution(self._stream)}". '
            "The server may then ask for its exact samples too."
        )

    def _private_bands(self) -> Resolution:
        """Return the finest resolution of a private device's sound, which is 16 bands for each whole second."""
        stream = self._stream
        seconds = stream.window_seconds + 1e-9
        # The difference between two windows that overlap would tell what a shorter stretch held.
        if seconds < 1 or (self._config.hop_seconds or seconds) < stream.window_seconds:
            raise MixresError(
                f"On a private device, the windows of '{stream.name}' last a second or more and do not overlap. "
                "Change its window_seconds or hop_seconds."
            )
        return parse_resolution(str(Bands(_PRIVATE_BANDS, min(math.floor(seconds), 1024))))

    def _is_within(self, resolution: Resolution, limit: Resolution) -> bool:
        return is_within(resolution.method, limit.method, self._stream)
