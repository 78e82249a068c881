"""Gives a live capture its times, gaps and labels, from when its samples arrived.

Samples can come late, but never early. So, as in a file, a pause is a gap only if no later samples make up for it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixres_device.sources.source import SourceContext, random_identity
from mixres_shared.recordings import Block, Recording
from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.table.rate import agree, gap_samples
from mixres_shared.windowing.windower import Capture

_JITTER_SECONDS = 0.25
_SETTLE_SECONDS = 1.0
"""Late samples are held back until they have caught up, or have not gained ground for this long."""
_LOST_SECONDS = 1.0
"""Samples without times that stay this much later than their number implies follow a gap."""
_DRIFT_SECONDS = 0.5
"""Times are corrected when they are this far from the device's clock."""
_LEAP_SECONDS = 60.0
_RATE_CHECK_SECONDS = 30.0
_MOST_HELD = 10_000
_MOST_ANCHORS = 1000


@dataclass(frozen=True, slots=True)
class Arrival:
    """When a piece was read, by the monotonic clock and in seconds since 1970, and the label in force then."""

    monotonic: float
    utc: float
    label: tuple[str, float] | None


class _Anchor(NamedTuple):
    """From `seconds` into the signal, which was at `utc`, each of its seconds lasts `slope` on the device's clock."""

    seconds: float
    utc: float
    slope: float


class _Arrived(NamedTuple):
    """A block, its arrival, and where in the signal it begins and ends, apart from the seconds that were lost."""

    block: Block
    arrival: Arrival
    begin: float
    end: float

    @property
    def lag(self) -> float:
        return self.arrival.monotonic - self.end


class ArrivalClock:
    """Times one live capture. `arrival` returns the arrival of the piece that was read last."""

    def __init__(
        self, arrival: Callable[[], Arrival], context: SourceContext, opened: float, *, is_piped: bool
    ) -> None:
        self.last_heard: float | None = None
        """When the last block came, by the monotonic clock."""
        self._arrival = arrival
        self._context = context
        self._opened = self._began = opened
        # Input that runs this many times faster than real time is a file, so its arrival says nothing of its time.
        self._file_pace = 1.5 if is_piped else 10.0
        self._anchors: deque[_Anchor] = deque(maxlen=_MOST_ANCHORS)
        self._samples = 0
        self._lost = 0.0
        self._offset = 0.0
        """The device's time of day less its monotonic clock, which changes only if the clock is set."""
        self._has_warned = False

    def capture(self, recording: Recording, heard_before: float | None) -> Capture:
        """Return a recording as a live capture. `heard_before` is the `last_heard` of the capture before it, if any."""
        timed = replace(recording, blocks=lambda: self._timed(recording, self._arrivals(recording, heard_before)))
        return Capture(timed, random_identity(), clock=self._utc_at)

    def _utc_at(self, seconds: float) -> float:
        anchor = next((each for each in reversed(self._anchors) if each.seconds <= seconds + 1e-6), self._anchors[0])
        return anchor.utc + (seconds - anchor.seconds) * anchor.slope

    def _arrivals(self, recording: Recording, heard_before: float | None) -> Iterator[_Arrived]:
        """Label each block and find its place in the signal. Where the sensor's clock restarts, its times go on."""
        rate_hz = recording.rate_hz
        assert rate_hz is not None
        end, added, gap = 0.0, 0.0, (gap_samples(rate_hz) + 2) / rate_hz
        for block in recording.blocks():
            arrival, count = self._arrival(), block.samples.shape[1]
            if self.last_heard is None:
                self._began = arrival.monotonic - count / rate_hz
                self._context.recovered()
                if heard_before is not None:
                    self._context.count({"gaps": 1})
                    self._context.gap(max(0.0, self._began - heard_before))
            block = self._labelled(block, arrival, rate_hz)
            waited = math.inf if self.last_heard is None else arrival.monotonic - self.last_heard
            self.last_heard, self._samples = arrival.monotonic, self._samples + count
            if block.times is None:
                yield _Arrived(block, arrival, end, end := end + count / rate_hz)
                continue
            times = block.times + added
            if recording.start_time is None:
                steps = np.diff(times, prepend=end)
                leap = math.inf if self._pace(arrival, rate_hz) > self._file_pace else waited + _LEAP_SECONDS
                for row in np.flatnonzero((steps < -gap) | (steps > leap)):
                    pause = max(gap, waited - count / rate_hz if waited < math.inf else 0.0)
                    times[row:] += pause - steps[row]
                    added, waited = added + pause - steps[row], 0.0
                    warn(recording.warnings, "its clock restarted or was set; went on by the device's clock")
            yield _Arrived(replace(block, times=times), arrival, float(times[0]), end := float(times[-1]))

    def _pace(self, arrival: Arrival, rate_hz: float) -> float:
        """Return how many times faster than their rate the samples have come so far."""
        return self._samples / rate_hz / max(arrival.monotonic - self._began - self._lost, 1e-9)

    def _timed(self, recording: Recording, arrivals: Iterable[_Arrived]) -> Iterator[Block]:
        """Yield the blocks, each once it is clear whether samples were lost before it."""
        rate_hz = recording.rate_hz
        assert rate_hz is not None
        held: list[_Arrived] = []
        usual, least, gained_at = math.inf, math.inf, 0.0
        checked: deque[tuple[float, int]] = deque(maxlen=4)
        for each in arrivals:
            now = each.arrival.monotonic
            if held and (now - gained_at > _SETTLE_SECONDS or len(held) >= _MOST_HELD):
                yield from self._release(held, usual, rate_hz)
                held, usual = [], held[-1].lag
            if not held or each.lag < least - 0.1:
                least, gained_at = each.lag, now
            held.append(each)
            if each.lag <= usual + _JITTER_SECONDS or self._pace(each.arrival, rate_hz) > self._file_pace:
                yield from self._release(held, math.inf, rate_hz)
                held, usual = [], each.lag
                if not checked or now - checked[-1][0] > _RATE_CHECK_SECONDS / 3:
                    checked.append((now, self._samples))
                    self._check_rate(checked, recording, rate_hz)
        if held:
            yield from self._release(held, usual, rate_hz)

    def _release(self, held: list[_Arrived], usual_lag: float, rate_hz: float) -> Iterator[Block]:
        """Yield blocks that came together, after any gap before them, and bring their times in line with the clock."""
        first, promptest = held[0], min(held, key=lambda each: each.lag)
        lost = promptest.lag - usual_lag
        skipped = round(lost * rate_hz) if lost > _LOST_SECONDS and first.block.times is None else 0
        if skipped:
            self._context.gap(lost)
            self._lost += skipped / rate_hz
        begin, end, utc = first.begin + self._lost, promptest.end + self._lost, promptest.arrival.utc
        offset = utc - promptest.arrival.monotonic
        if not self._anchors or abs(offset - self._offset) > _DRIFT_SECONDS:  # the device's own clock was set
            self._anchors.append(_Anchor(begin, utc - (end - begin), 1.0))
        self._offset, late, slope = offset, utc - self._utc_at(end), self._anchors[-1].slope
        if late > _DRIFT_SECONDS or (late >= 0 and slope < 1):
            self._anchors.append(_Anchor(begin, self._utc_at(begin) + late, 1.0))
        elif late < -_DRIFT_SECONDS:  # times never run backwards, so they slow down until the clock has caught up
            pace = self._pace(promptest.arrival, rate_hz)
            wanted = 1.0 if pace > self._file_pace else 0.9 / max(pace, 1.0)
            if abs(wanted - slope) > 0.05:
                self._anchors.append(_Anchor(begin, self._utc_at(begin), wanted))
        yield replace(first.block, skipped=skipped) if skipped else first.block
        yield from (each.block for each in held[1:])

    def _check_rate(self, checked: Iterable[tuple[float, int]], recording: Recording, rate_hz: float) -> None:
        """Warn if the samples came at one other rate in each of the last three spells, which no delay would explain."""
        rates = [(count - before) / (time - then) for (then, before), (time, count) in pairwise(checked)]
        is_steady = len(rates) == 3 and agree(min(rates), max(rates), 0.05)
        if is_steady and not any(agree(each, rate_hz) for each in rates) and not self._has_warned:
            self._has_warned, mean = True, sum(rates) / 3
            if mean > self._file_pace * rate_hz:
                recording.warnings.append("its samples come faster than real time, so their times run ahead")
            else:
                recording.warnings.append(f"its samples come at {mean:.3g} Hz, not {rate_hz:g}; correct --rate")

    def _labelled(self, block: Block, arrival: Arrival, rate_hz: float) -> Block:
        """Return the block with the label that was in force when it arrived."""
        if arrival.label is None:
            return block
        (label, since), count = arrival.label, block.samples.shape[1]
        labels = np.full(count, label, object)
        waited = arrival.monotonic - (self.last_heard or self._opened)
        # A block that filled in real time, as in a writer's buffer, may have begun before the label did.
        if 0 <= arrival.utc - since < count / rate_hz < 1.2 * waited + 0.1:
            labels[: count - int((arrival.utc - since) * rate_hz)] = None
        return replace(block, labels=labels)
