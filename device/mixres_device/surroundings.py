"""What a running agent lends to a source: its log, its counts, its labels and its memory."""

import logging
import threading
import time
from collections.abc import Mapping

from mixres_device.config import DeviceConfig
from mixres_device.labels import CurrentLabel
from mixres_device.sources.source import Stalled, Surroundings
from mixres_device.spool.spool import Spool
from mixres_shared.errors import MixresError

_log = logging.getLogger(__name__)

_MAX_PROBLEMS = 1000
_REPEAT_SECONDS = 600


class AgentSurroundings(Surroundings):
    def __init__(self, config: DeviceConfig, stream_name: str, spool: Spool, stop: threading.Event) -> None:
        super().__init__(config.name, stream_name, config.streams[stream_name], stop)
        self.problems: dict[str, None] = {}
        """Those that have not passed, the latest last."""
        self._config = config
        self._source = config.streams[stream_name].source
        self._spool = spool
        self._label = CurrentLabel(config.state, stream_name)
        self._logged_at: dict[str, float] = {}
        self._has_worked = False

    def report(self, error: MixresError) -> None:
        # Standard input cannot be reopened, so input that has never made sense ends the run.
        if self._source.reads_stdin and not self._has_worked and not isinstance(error, Stalled):
            raise error
        self.reports += 1
        message, now = self._config.in_own_words(str(error)), time.monotonic()
        if not self._source.is_backlog and now >= self._logged_at.get(message, -_REPEAT_SECONDS) + _REPEAT_SECONDS:
            _log.warning("%s", message)
            self._logged_at[message] = now
        self.problems[message] = self.problems.pop(message, None)
        for remembered in (self.problems, self._logged_at):
            if len(remembered) > _MAX_PROBLEMS:
                del remembered[next(iter(remembered))]

    def recovered(self) -> None:
        self._has_worked = True
        self.problems = {}

    def count(self, counts: Mapping[str, int]) -> None:
        self._spool.tally.add(counts)

    def label(self) -> str | None:
        return self._label.get()

    def is_done(self, key: int) -> bool:
        return self._spool.is_done(self.stream_name, key)

    def mark_done(self, key: int) -> None:
        self._spool.mark_done(self.stream_name, key)
