"""What is sent of one stream: the config's choices, and over them a policy's, as far as the ceiling allows."""

import hashlib
import math
import time

from mixres_device.config import DeviceConfig
from mixres_device.spool.spool import Spool
from mixres_shared.errors import MixresError
from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.method import Full
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution, parse_resolution
from mixres_shared.stream import Origin, Stream
from mixres_shared.wire.documents import Policy

PRIVATE_BANDS = 16
_CARRIES_SPEECH_HZ = 1000
"""A stream this fast counts as sound, whatever its source calls it."""
_LOWERS_ABOVE_FULLNESS = (0.75, 0.9)
_LOWERS_ABOVE_BUDGETS = (1, 2)
_NO_SHARE_ABOVE = 0.5
"""Of the spool, or of a budget."""


class Ceiling:
    """Decides which resolutions a policy may ask of one stream, and which its model may read.

    Sound from the device's surroundings has a ceiling even if the config names none: the config's own resolution,
    and the default one.
    """

    def __init__(self, device: DeviceConfig, stream: Stream) -> None:
        self._stream = stream
        self._config = config = device.streams[stream.name]
        is_sound = stream.kind == "audio" or (stream.rate_hz or 0) >= _CARRIES_SPEECH_HZ
        self._private = self._private_bands() if device.private and is_sound else None
        self._finest = [parse_resolution(text) for text in config.ceiling or ["full"]]
        self._allows_ring = self.allows(FULL)
        if is_sound and config.source.is_sensor and not (config.ceiling or self._private):
            self._finest = [default_resolution(stream), *map(parse_resolution, filter(None, [config.resolution]))]

    @property
    def withholds_speech(self) -> bool:
        """Whether windows that hold speech must stay on the device."""
        return self._private is not None

    def allows(self, resolution: Resolution) -> bool:
        return self.allows_model(resolution) and any(self._is_within(resolution, each) for each in self._finest)

    def allows_model(self, resolution: Resolution) -> bool:
        """A model's answers leave the device too, so on a private one it hears no more than ingest does."""
        return self._private is None or self._is_within(resolution, self._private)

    def choose(self) -> Resolution:
        """The config's resolution, or else the usual one or the finest that is allowed."""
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

    def _private_bands(self) -> Resolution:
        stream = self._stream
        seconds = stream.window_seconds + 1e-9
        # The difference between two windows that overlap would tell what a shorter stretch held.
        if seconds < 1 or (self._config.hop_seconds or seconds) < stream.window_seconds:
            raise MixresError(
                f"On a private device, the windows of '{stream.name}' last a second or more and do not overlap. "
                "Change its window_seconds or hop_seconds."
            )
        return parse_resolution(str(Bands(PRIVATE_BANDS, min(math.floor(seconds), 1024))))

    def _is_within(self, resolution: Resolution, limit: Resolution) -> bool:
        if isinstance(limit.method, Full):
            return True
        if resolution.method.family != limit.method.family:
            return False
        sizes = zip(resolution.shape(self._stream), limit.shape(self._stream), strict=True)
        return all(size <= most for size, most in sizes)


class SendPlan:
    def __init__(self, device: DeviceConfig, stream: Stream, policy: Policy) -> None:
        self.policy, self.stream = policy, stream
        self.problem: str | None = None
        """Why a key of the policy is not followed."""
        own, config, ceiling = policy.of_stream(stream.name), device.streams[stream.name], Ceiling(device, stream)
        self.ceiling = ceiling
        self._duty_cycle = own.duty_cycle
        self._may_send, self._is_told_not_to = config.send_summaries, own.summaries is False
        self.resolution, self._full_share = ceiling.choose(), 0.0
        if own.resolution and self._allows(ceiling, wanted := parse_resolution(own.resolution)):
            self.resolution = wanted
        if (
            own.full_share
            and self.sends_summaries(has_model=True)
            and self.resolution != FULL
            and self._allows(ceiling, FULL)
        ):
            self._full_share = own.full_share
        if own.summaries and not config.send_summaries:
            self.problem = f"the device's config sends no summaries of '{stream.name}'"
        self._lowered = [self.resolution]
        for _ in _LOWERS_ABOVE_FULLNESS:
            coarser = self._lowered[-1].coarser(stream)
            self._lowered.append(coarser if ceiling.allows(coarser) else self._lowered[-1])

    def sends_summaries(self, *, has_model: bool) -> bool:
        """A policy of predictions alone waits for a model, as nothing at all would be kept without one."""
        return self._may_send and not (self._is_told_not_to and has_model)

    def under_pressure(self, spool: Spool) -> Resolution:
        """For a source that cannot wait: coarser while the spool is nearly full, or whole budgets behind."""
        steps = sum(spool.fullness > each for each in _LOWERS_ABOVE_FULLNESS)
        if budget := self.policy.budget:
            steps = max(steps, sum(spool.backlog_bytes > each * budget.bytes for each in _LOWERS_ABOVE_BUDGETS))
        return self._lowered[steps]

    def has_room_for_share(self, spool: Spool) -> bool:
        budget = self.policy.budget
        is_behind = budget and spool.backlog_bytes + spool.detail_bytes > _NO_SHARE_ABOVE * budget.bytes
        return spool.fullness <= _NO_SHARE_ABOVE and not is_behind

    def is_in_share(self, origin: Origin) -> bool:
        """As if by chance, but the same each time that a window is seen."""
        if not self._full_share:
            return False
        draw = hashlib.sha256(f"{origin.recording}/{origin.start}".encode()).digest()[:6]
        return int.from_bytes(draw) < self._full_share * 2**48

    def is_on_duty(self, origin: Origin) -> bool:
        """Periods count from 1970, so that all devices listen together; without a time, from a recording's start."""
        if (cycle := self._duty_cycle) is None:
            return True
        if origin.time_us is not None:
            seconds = origin.time_us / 1e6
        else:
            seconds = origin.start / self.stream.rate_hz if self.stream.rate_hz else time.time()
        return (seconds + 1e-6) % cycle.period_seconds < cycle.on_seconds

    def _allows(self, ceiling: Ceiling, resolution: Resolution) -> bool:
        try:
            resolution.shape(self.stream)
        except MixresError as error:
            self.problem = str(error).rstrip(".")
            return False
        if not ceiling.allows(resolution):
            self.problem = f"{resolution.method} is above the ceiling of '{self.stream.name}' in the device's config"
        return ceiling.allows(resolution)
