"""Classifying windows on a thread of its own, so that a slow model never holds up capture."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixres_device.control.releases import Release, Releases
from mixres_device.inference.hooks import Hooks
from mixres_device.spool.spool import Lane, Spool
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream, Window
from mixres_shared.wire.batch import Prediction

_log = logging.getLogger(__name__)

HUNG_SECONDS = 30.0
_HUNG_BUDGETS = 5
_MAX_WAITING = 16
_BEHIND_WAITING = 6
_GROUP_VALUES = 65_536
_FAILURES_ALONE = 3


@dataclass(frozen=True)
class _Job:
    stream: Stream
    key: str
    windows: Sequence[Window]
    can_wait: bool


def prediction_lane(stream: Stream, key: str, release: int) -> Lane:
    return Lane("predictions", stream, f"{key}/{release}")


class ModelRunner:
    def __init__(self, spool: Spool, releases: Releases, hooks: Hooks, stop: threading.Event) -> None:
        self.predictions = 0
        self._spool, self._releases, self._hooks, self._stop = spool, releases, hooks, stop
        self._jobs: queue.Queue[_Job] = queue.Queue()
        self._turns = threading.Semaphore(2)
        """Sources that can wait leave the rest of the queue to those that cannot."""
        self._at_work: tuple[Release, float] | None = None
        self._failures: dict[str, tuple[int, int, Release | None]] = {}
        """For a stream whose last windows failed: the release, how many times in a row, and the release before."""

    @property
    def is_idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def submit(self, stream: Stream, key: str, windows: Sequence[Window], *, can_wait: bool) -> None:
        """Windows of a source that cannot wait go unclassified, and are counted, when the model is behind."""
        size = max(1, _GROUP_VALUES // windows[0].samples.size)
        for start in range(0, len(windows), size):
            job = _Job(stream, key, windows[start : start + size], can_wait)
            while can_wait and not self._turns.acquire(timeout=0.2):
                if self._stop.is_set():
                    return
            if can_wait or self._jobs.qsize() < _MAX_WAITING:
                self._jobs.put(job)
            else:
                self._spool.counters.add({"unclassified": len(job.windows)})

    def run(self, is_over: Callable[[], bool]) -> None:
        while not (is_over() and self.is_idle):
            try:
                job = self._jobs.get(timeout=0.2)
            except queue.Empty:
                continue
            try:
                self._take(job)
            finally:
                if job.can_wait:
                    self._turns.release()
                self._jobs.task_done()

    def watch(self) -> None:
        """From another thread: a model that hangs is made to fail."""
        if (at_work := self._at_work) and time.monotonic() > at_work[1]:
            at_work[0].model.interrupt()

    def _take(self, job: _Job) -> None:
        """By the release that runs now, so that a switch between two windows loses neither."""
        name, taken = job.stream.name, 0
        release, predictions = self._releases.running.get(name), []
        if release and release.model.stream.matches(job.stream):
            try:
                predictions = self._classify(release, job)
                self._failures.pop(name, None)
            except MixresError as error:
                predictions = self._fall_back(release, job, error)
        if predictions:
            self._hooks.give(job.stream, predictions, can_wait=job.can_wait)
            taken = self._spool.append(prediction_lane(job.stream, job.key, predictions[0].release), predictions)
        self.predictions += taken
        self._spool.counters.add({"unclassified": len(job.windows) - taken})

    def _classify(self, release: Release, job: _Job) -> list[Prediction]:
        pace, count = release.pace, len(job.windows)
        with self._releases.crashes.blaming(job.stream.name, release.number):
            resolution, began = pace.resolution, time.monotonic()
            patience = max(HUNG_SECONDS, _HUNG_BUDGETS * count * pace.latency_ms / 1000)
            self._at_work = (release, began + patience)
            try:
                answers = release.model.classify(job.windows, resolution)
            except Exception as error:  # whatever a model does, summaries must go on
                has_hung = time.monotonic() - began > patience
                raise MixresError(f"it hung for {patience:.0f} s" if has_hung else str(error)) from None
            finally:
                self._at_work = None
        is_behind = self._jobs.qsize() >= _BEHIND_WAITING
        pace.note(1000 * (time.monotonic() - began) / count, is_behind=is_behind, may_step=not job.can_wait)
        pairs = zip(job.windows, answers, strict=True)
        return [Prediction(each.origin, resolution, release.number, *answer) for each, answer in pairs]

    def _fall_back(self, release: Release, job: _Job, error: MixresError) -> list[Prediction]:
        """If the previous model fails on these windows too, it is they that are at fault."""
        name = job.stream.name
        number, count, previous = self._failures.get(name, (0, 0, None))
        if number != release.number:
            _log.warning("release %d failed on a window: %s", release.number, error)
            count, previous = 0, self._releases.previous(name, release.number)
        self._failures[name] = (release.number, count + 1, previous)
        try:
            predictions = self._classify(previous, job) if previous else []
        except MixresError:
            return []
        if previous or count + 1 >= _FAILURES_ALONE:
            del self._failures[name]
            self._releases.give_up(name, release.number, f"it failed in use: {error}", previous)
        return predictions
