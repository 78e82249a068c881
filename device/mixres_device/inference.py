"""Classifying windows on a thread of its own, so that a slow model never holds up capture."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixres_device.releases import Release
from mixres_device.spool.spool import Lane, Spool
from mixres_shared.stream import Window
from mixres_shared.wire.rows import Prediction

_log = logging.getLogger(__name__)

_MAX_WAITING = 16
_GROUP_VALUES = 65_536


@dataclass(frozen=True)
class _Job:
    release: Release
    lane: Lane
    windows: Sequence[Window]
    has_turn: bool


class Inference:
    def __init__(self, spool: Spool, stop: threading.Event) -> None:
        self.predictions = 0
        self._spool = spool
        self._stop = stop
        self._jobs: queue.Queue[_Job] = queue.Queue()
        self._turns = threading.Semaphore(2)
        """Sources that can wait leave the rest of the queue to those that cannot."""
        self._failed: set[int] = set()

    @property
    def is_idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def submit(self, release: Release, lane: Lane, windows: Sequence[Window], *, can_wait: bool) -> None:
        """Windows of a source that cannot wait go unclassified, and are counted, when the model is behind."""
        size = max(1, _GROUP_VALUES // windows[0].samples.size)
        for start in range(0, len(windows), size):
            job = _Job(release, lane, windows[start : start + size], can_wait)
            while can_wait and not self._turns.acquire(timeout=0.2):
                if self._stop.is_set():
                    return
            if can_wait or self._jobs.qsize() < _MAX_WAITING:
                self._jobs.put(job)
            else:
                self._spool.tally.add({"unclassified": len(job.windows)})

    def run(self, is_over: Callable[[], bool]) -> None:
        while not (is_over() and self.is_idle):
            try:
                job = self._jobs.get(timeout=0.2)
            except queue.Empty:
                continue
            try:
                self._classify(job)
            finally:
                if job.has_turn:
                    self._turns.release()
                self._jobs.task_done()

    def _classify(self, job: _Job) -> None:
        model, number = job.release.model, job.release.number
        try:
            answers = model.classify(job.windows)
        except Exception as error:  # whatever a model does, summaries must go on
            if number not in self._failed:
                self._failed.add(number)
                _log.warning("release %d failed on a window: %s", number, error)
            taken = 0
        else:
            pairs = zip(job.windows, answers, strict=True)
            taken = self._spool.append(
                job.lane, [Prediction(each.origin, model.resolution, number, *answer) for each, answer in pairs]
            )
        self.predictions += taken
        self._spool.tally.add({"unclassified": len(job.windows) - taken})
