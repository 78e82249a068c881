"""What the agent keeps for one source: its problems, its label, its saved state, and the streams that it has given."""

import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mixres_device.capture.file_memory import FileMemory
from mixres_device.capture.labels import CurrentLabel
from mixres_device.config import DeviceConfig, StreamConfig
from mixres_device.sources.source import SourceContext, Stalled
from mixres_device.spool.spool import Spool
from mixres_device.state import write_state
from mixres_shared.errors import MixresError
from mixres_shared.recordings.identity import Sighted
from mixres_shared.stream import Stream
from mixres_shared.windowing.channels import ChannelMap
from mixres_shared.windowing.windower import SAME_RATE, Capture
from mixres_shared.wire.message import Message

_log = logging.getLogger(__name__)

_MAX_PROBLEMS = 1000
_REPEAT_SECONDS = 600
_DEFINING_KEYS = {"source", "rate_hz", "window_seconds", "channels"}
"""When one of these config keys changes, what was remembered of the source no longer applies."""
_MAX_FORMS = 16
_MAX_SIGHTINGS = 64
"""How many versions are remembered of the files that have one name and subject."""


class _Memory(Message):
    """A source's saved state, with the config keys under which it was saved."""

    config: str
    values: dict[str, Any]


class AgentContext(SourceContext):
    """The SourceContext of a running agent. It logs problems and goes on, and its state lasts across restarts."""

    def __init__(self, config: DeviceConfig, stream_name: str, spool: Spool, stop: threading.Event) -> None:
        super().__init__(config.name, stream_name, config.streams[stream_name], stop)
        self.problems: dict[str, None] = {}
        """The messages of the problems that have not passed, as an ordered set with the latest last."""
        self.files = FileMemory(config.state / "streams" / f"{stream_name}.sqlite")
        self._config = config
        self._source = config.streams[stream_name].source
        self._spool = spool
        self._label = CurrentLabel(config.state, stream_name)
        self._logged_at: dict[str, float] = {}
        self._has_worked = False
        self._gap_seconds = 0.0
        self._memory_path = config.state / "streams" / f"{stream_name}.json"
        self._memory_key = config.streams[stream_name].model_dump_json(include=_DEFINING_KEYS)
        with suppress(OSError, MixresError):  # if the file cannot be read, the stream is inferred afresh
            saved = _Memory.decode(self._memory_path.read_bytes())
            self._memory = dict(saved.values) if saved.config == self._memory_key else {}

    def report(self, error: MixresError) -> None:
        # Standard input cannot be reopened, so input that has never made sense ends the run.
        if self._source.reads_stdin and not self._has_worked and not isinstance(error, Stalled):
            raise error
        self.reports += 1
        message = self._config.in_own_words(str(error))
        if not self._source.is_backlog and self._is_news(message):
            _log.warning("%s", message)
        self.problems[message] = self.problems.pop(message, None)
        for remembered in (self.problems, self._logged_at):
            if len(remembered) > _MAX_PROBLEMS:
                del remembered[next(iter(remembered))]

    def recovered(self) -> None:
        self._has_worked = True
        self.problems = {}

    def count(self, counts: Mapping[str, int]) -> None:
        self._spool.counters.add(counts)

    def gap(self, seconds: float) -> None:
        whole, self._gap_seconds = divmod(self._gap_seconds + seconds, 1)
        self.count({"gap_seconds": int(whole)})
        if self._is_news("gap"):
            _log.info("the stream '%s' goes on after a gap of %.1f s", self.stream_name, seconds)

    def label(self) -> tuple[str, float] | None:
        label = self._label.get()
        return (label.label, label.since) if label else None

    def remember(self, what: str, value: Any) -> None:
        if self.recall(what) != value:
            super().remember(what, value)
            with suppress(OSError):
                write_state(self._memory_path, _Memory(config=self._memory_key, values=self._memory))

    def sightings(self, key: str) -> Sequence[Sighted]:
        return [Sighted.model_validate(each) for each in self.files.recall(f"sighted/{key}") or ()]

    def add_sighting(self, sighted: Sighted) -> None:
        if sighted not in (known := self.sightings(sighted.key)):
            latest = [*known, sighted][-_MAX_SIGHTINGS:]
            self.files.remember(f"sighted/{sighted.key}", [each.model_dump() for each in latest])

    def is_done(self, key: int) -> bool:
        return self._spool.is_done(self.stream_name, key)

    def mark_done(self, key: int) -> None:
        self._spool.mark_done(self.stream_name, key)

    def _is_news(self, message: str) -> bool:
        """Return whether a message is due to be logged, which it is once in ten minutes at most."""
        now = time.monotonic()
        if is_due := now >= self._logged_at.get(message, -_REPEAT_SECONDS) + _REPEAT_SECONDS:
            self._logged_at[message] = now
        return is_due


class StreamResolver:
    """Decides which form of its stream (channels, rate and window length) each capture belongs to.

    A capture that fits a form that the stream has had takes that form, so that a measured rate does not change at each
    start. One that fits none gets a new form rather than being lost, and the store keeps the forms apart.
    """

    def __init__(self, config: StreamConfig, context: SourceContext) -> None:
        self._config = config
        self._context = context
        self._known: list[Stream] = []
        first = config.source.stream(context)
        self.first = first and config.with_hop(first)
        """The stream's form, if it is known before any capture."""
        if not config.source.is_backlog:
            with suppress(ValueError):
                self._known = [config.with_hop(Stream.model_validate(each)) for each in context.recall("forms") or ()]
            if self.first and not config.source.can_wait:
                self._known = [self.first]
            self.first = self._known[0] if self._known else self.first

    def resolve(self, capture: Capture) -> Stream:
        """Return the form of the stream in which to cut this capture's windows."""
        if self.first and self._config.source.is_backlog:
            return self.first
        if known := next((each for each in (*self._known, self.first) if each and self._fits(capture, each)), None):
            return known
        stream = self._config.stream_like(capture.recording, self._context.stream_name)
        if self._known:
            _log.warning("%s has %s, and is kept apart from %s", capture.recording.path, stream, self._known[0])
        return stream

    def confirm(self, stream: Stream) -> None:
        """Remember a form that has given a window, and so is more than a misread of a sensor's greeting."""
        if stream not in self._known and not self._config.source.is_backlog:
            self._known = [*self._known, stream][-_MAX_FORMS:]
            self._context.remember("forms", [each.model_dump(mode="json", exclude={"hop"}) for each in self._known])

    def _fits(self, capture: Capture, stream: Stream) -> bool:
        recording = capture.recording
        try:
            layout = ChannelMap.match(recording.channels, recording.units, stream, self._config.channels)
        except MixresError:
            return False
        if not capture.is_live:
            return (recording.kind == "image") == (stream.kind == "image")
        is_whole = bool(self._config.channels) or len(layout.rows) == len(recording.channels)
        rates = (self._config.rate_hz or recording.rate_hz or 0, stream.rate_hz or 0)
        return is_whole and math.isclose(*rates, rel_tol=SAME_RATE)
