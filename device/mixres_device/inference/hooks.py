"""Handing predictions to the user's own code as they happen, with or without a network."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mixres_device.config import DeviceConfig
from mixres_device.spool.counters import Counters
from mixres_shared.stream import Stream
from mixres_shared.wire.batch import Prediction

_log = logging.getLogger(__name__)

Hook = Callable[[dict[str, Any]], object]
_MAX_WAITING = 1000
_HOOK_SECONDS = 10


class Hooks:
    """On a thread of its own. What they are too slow for, or fail on, is counted, and still goes to the store."""

    def __init__(self, config: DeviceConfig, hook: Hook | None, counters: Counters, stop: threading.Event) -> None:
        self._device, self._counters, self._stop = config.name, counters, stop
        self._hooks = [each for each in (hook, config.hook and _command(config.hook, config.folder)) if each]
        self._waiting: queue.Queue[dict[str, Any]] = queue.Queue(_MAX_WAITING)
        self._has_failed = False

    @property
    def is_idle(self) -> bool:
        return self._waiting.unfinished_tasks == 0

    def give(self, stream: Stream, predictions: Sequence[Prediction], *, can_wait: bool) -> None:
        for each in predictions if self._hooks else ():
            while can_wait and self._waiting.qsize() > _MAX_WAITING // 2 and not self._stop.wait(0.05):
                pass
            try:
                self._waiting.put_nowait(self._record(stream, each))
            except queue.Full:
                self._counters.add({"hook_missed": 1})

    def run(self, is_over: Callable[[], bool]) -> None:
        while self._hooks and not (is_over() and self.is_idle):
            try:
                record = self._waiting.get(timeout=0.2)
            except queue.Empty:
                continue
            for hook in self._hooks:
                try:
                    hook(dict(record))
                except Exception as error:  # the user's code, which must not stop capture
                    if not self._has_failed:
                        _log.warning("handing a prediction on failed, and is counted from here on: %s", error)
                    self._has_failed = True
                    self._counters.add({"hook_missed": 1})
            self._waiting.task_done()

    def _record(self, stream: Stream, prediction: Prediction) -> dict[str, Any]:
        origin = prediction.origin
        time = None if origin.time_us is None else datetime.fromtimestamp(origin.time_us / 1e6, UTC).isoformat()
        return {
            "device": self._device,
            "stream": stream.name,
            "time": time,
            "start_seconds": round(origin.start / (stream.rate_hz or 1), 6),
            "label": prediction.label,
            "confidence": round(prediction.confidence, 4),
            "release": prediction.release,
            "resolution": str(prediction.resolution),
        }


def print_line(record: dict[str, Any]) -> None:
    """Past Python's buffer, whose lock a reader that has stopped would keep the agent's exit waiting for."""
    os.write(sys.stdout.fileno(), f"{json.dumps(record)}\n".encode())


def _command(words: Sequence[str], folder: Path) -> Hook:
    """No shell is involved, and a label reaches it only as JSON."""
    return lambda record: subprocess.run(
        words, input=f"{json.dumps(record)}\n".encode(), stdout=2, cwd=folder, timeout=_HOOK_SECONDS, check=True
    )
