"""Saying in the log what a device has begun to lose, and when its clock jumps."""

import logging
import time

from mixres_device.spool.counters import Tally

_log = logging.getLogger(__name__)

_REPEAT_SECONDS = 3600
_JUMP_SECONDS = 2.0
_MEANINGS = {
    "lowered": "the spool is nearly full or the budget is short, so windows go at a lower resolution",
    "evicted": "the spool is full, so its oldest windows are evicted",
    "unconfirmed": "the spool is full, so windows are evicted that were sent but have no receipt",
    "dropped_disk_full": "the disk is full, so new windows are dropped",
    "hook_missed": "the hook fails or does not keep up, so it misses some predictions",
    "unclassified": "the model does not keep up or fails, so some windows get no prediction",
}


class Alarms:
    def __init__(self, device: str, tally: Tally) -> None:
        self._device = device
        self._tally = tally
        self._said = tally.counts()
        self._quiet_until: dict[str, float] = {}
        self._clock_offset = time.time() - time.monotonic()

    def check(self) -> None:
        now, counts = time.monotonic(), self._tally.counts()
        for name, meaning in _MEANINGS.items():
            if counts.get(name, 0) > self._said.get(name, 0) and now >= self._quiet_until.get(name, now):
                _log.warning("%s: %s (%s so far)", self._device, meaning, f"{counts[name]:,}")
                self._said[name], self._quiet_until[name] = counts[name], now + _REPEAT_SECONDS

        offset = time.time() - time.monotonic()
        jump, self._clock_offset = offset - self._clock_offset, offset
        if abs(jump) > _JUMP_SECONDS:
            self._tally.add({"clock_jumps": 1})
            _log.warning("%s: the clock jumped by %+.0f s; windows' times follow it from here on", self._device, jump)
