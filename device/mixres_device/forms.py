"""Which stream a capture belongs to, where the config leaves the channels or the rate to the source."""

import logging
import math
from contextlib import suppress

from mixres_device.config import StreamConfig
from mixres_device.sources.source import Surroundings
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import SAME_RATE, Capture
from mixres_shared.windowing.channels import Layout

_log = logging.getLogger(__name__)

_MAX_FORMS = 16


class Forms:
    """What fits a form that the stream has had takes it, so that a measured rate does not change at each start.

    What fits none gets a form of its own rather than being lost. The store keeps forms apart.
    """

    def __init__(self, config: StreamConfig, surroundings: Surroundings) -> None:
        self._config = config
        self._surroundings = surroundings
        self._known: list[Stream] = []
        self.first = config.source.stream(surroundings)
        """The stream, if that is known before any capture."""
        if not config.source.is_backlog:
            with suppress(ValueError):
                self._known = [Stream.model_validate(each) for each in surroundings.recall("forms") or ()]
            if self.first and not config.source.can_wait:
                self._known = [self.first]
            self.first = self._known[0] if self._known else self.first

    def of(self, capture: Capture) -> Stream:
        if self.first and self._config.source.is_backlog:
            return self.first
        if known := next((each for each in (*self._known, self.first) if each and self._fits(capture, each)), None):
            return known
        stream = self._config.stream_like(capture.recording, self._surroundings.stream_name)
        if self._known:
            _log.warning("%s has %s, and is kept apart from %s", capture.recording.path, stream, self._known[0])
        return stream

    def note(self, stream: Stream) -> None:
        """It has given a window, so it is more than a sensor's greeting."""
        if stream not in self._known and not self._config.source.is_backlog:
            self._known = [*self._known, stream][-_MAX_FORMS:]
            self._surroundings.remember("forms", [each.model_dump(mode="json") for each in self._known])

    def _fits(self, capture: Capture, stream: Stream) -> bool:
        recording = capture.recording
        try:
            layout = Layout.match(recording.channels, recording.units, stream, self._config.channels)
        except MixresError:
            return False
        if not capture.is_live:
            return (recording.kind == "image") == (stream.kind == "image")
        is_whole = bool(self._config.channels) or len(layout.rows) == len(recording.channels)
        rates = (self._config.rate_hz or recording.rate_hz or 0, stream.rate_hz or 0)
        return is_whole and math.isclose(*rates, rel_tol=SAME_RATE)
