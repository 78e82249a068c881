"""One stream on one device: from its source, through windows and summaries, to the spool and the model."""

import hashlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mixres_device.ceiling import Ceiling
from mixres_device.check import no_windows, windowless_seconds
from mixres_device.config import DeviceConfig
from mixres_device.forms import Forms
from mixres_device.inference import Inference
from mixres_device.releases import Releases
from mixres_device.spool.spool import Lane, Spool
from mixres_device.status import StreamStatus
from mixres_device.surroundings import AgentSurroundings
from mixres_shared.errors import MixresError
from mixres_shared.replay import WarningLog
from mixres_shared.signal.resolution import Resolution
from mixres_shared.stream import Stream, Window
from mixres_shared.windows import Capture, Windowing

_WAITS_ABOVE_FULLNESS = 0.5
_LOWERS_ABOVE_FULLNESS = (0.75, 0.9)
_GROUP_WINDOWS = 32


class Feed:
    def __init__(
        self,
        name: str,
        device: DeviceConfig,
        spool: Spool,
        releases: Releases,
        inference: Inference,
        stop: threading.Event,
    ) -> None:
        self.windows_spooled = 0
        self.raw_bytes = 0
        """The real samples of the windows that were spooled, at 16 bits."""
        self.is_held_up = False
        """Whether it is waiting for room in the spool."""
        self.name = name
        self._device = device
        self._config = device.streams[name]
        self.source = self._config.source
        self._spool = spool
        self._releases = releases
        self._inference = inference
        self._stop = stop
        self._surroundings = AgentSurroundings(device, name, spool, stop)
        self._warnings = WarningLog(device.in_own_words)
        self._play_at = 0.0
        self._labels_played: deque[str | None] = deque()
        self._last_window: float | None = None
        self._stream: Stream | None = None
        self._resolutions: list[Resolution] = []
        """The one to send, then those for a spool that is filling up."""
        self._forms = Forms(self._config, self._surroundings)
        if self._forms.first:
            self._begin(self._forms.first)

    @property
    def problems(self) -> list[str]:
        return list(self._surroundings.problems)

    def status(self) -> StreamStatus:
        release, last = self._releases.running.get(self.name), self._last_window
        return StreamStatus(
            source=self.source.type,
            description=str(self._stream) if self._stream else None,
            resolution=str(self._resolution()) if self._stream and self._config.send_summaries else None,
            release=release.number if release else None,
            windows=self.windows_spooled,
            last_window=None if last is None else time.time() - (time.monotonic() - last),
            problem=next(reversed(self.problems), None),
        )

    def run(self) -> None:
        self._play_at = time.monotonic()
        for capture in self.source.captures(self._surroundings):
            if self._stop.is_set() and not capture.is_live:
                return
            try:
                if (stream := self._forms.of(capture)) != self._stream:
                    self._begin(stream)
                self._take(capture, stream)
            except MixresError as error:
                self._surroundings.report(error)
            self._warnings.log(capture.recording)

    def _begin(self, stream: Stream) -> None:
        ceiling = Ceiling(self._device, stream)
        resolutions = [ceiling.choose()]
        for _ in _LOWERS_ABOVE_FULLNESS:
            coarser = resolutions[-1].coarser(stream)
            resolutions.append(coarser if ceiling.allows(coarser) else resolutions[-1])
        self._resolutions = resolutions
        cutting = f"{stream.model_dump_json()} {self._config.hop_seconds}"
        self._key = hashlib.sha256(cutting.encode()).hexdigest()[:12]
        self._releases.add_stream(stream)
        self._stream = stream

    def _resolution(self) -> Resolution:
        fullness = 0.0 if self.source.can_wait else self._spool.fullness
        return self._resolutions[sum(fullness > each for each in _LOWERS_ABOVE_FULLNESS)]

    def _take(self, capture: Capture, stream: Stream) -> None:
        if self._device.subject:
            capture = replace(capture, fields={"subject": self._device.subject, **capture.fields})
        if capture.intervals is not None:
            self._spool.take_edition(Lane("summaries", stream, self._key), capture.identity, capture.intervals.edition)
        counts: Counter[str] = Counter()
        patience = windowless_seconds(stream, self._config)
        overdue: float | None = time.monotonic() + patience
        for group in Windowing(stream, self._config).windows(capture, counts):
            self._spool.tally.add(counts)
            counts.clear()
            if group:
                self._forms.note(stream)
                if overdue is None:
                    self._surroundings.recovered()
                overdue = time.monotonic() + patience
            if capture.is_live:
                self._warnings.log(capture.recording)  # what was assumed of it should not wait a month to be said
                if overdue is not None and time.monotonic() > overdue:
                    self._surroundings.report(no_windows(capture))
                    overdue = None
            for windows in self._when_due(group, stream):
                self._last_window = time.monotonic()
                if self._config.send_summaries:
                    self._summarise(windows, stream)
                if release := self._releases.running.get(stream.name):
                    lane = Lane("predictions", stream, f"{self._key}/{release.number}")
                    if new := self._not_yet_in(lane, windows):
                        self._inference.submit(release, lane, new, can_wait=self.source.can_wait)
            if self._stop.is_set() and not capture.is_live:  # a live source ends itself, after what it holds
                return

    def _when_due(self, windows: list[Window], stream: Stream) -> Iterator[Sequence[Window]]:
        """The windows in runs, each when it is due: at the source's pace, or once the spool has room."""
        if pace := self.source.pace:
            yield from ([window] for window in self._played(windows, stream, pace))
            return
        for start in range(0, len(windows), _GROUP_WINDOWS):
            while self.source.can_wait and self._spool.fullness > _WAITS_ABOVE_FULLNESS:
                if not self._wait_for_room():
                    return
            self.is_held_up = False
            yield windows[start : start + _GROUP_WINDOWS]

    def _played(self, windows: list[Window], stream: Stream, pace: float) -> Iterator[Window]:
        """A replay at a pace stands in for a live source, so `device label` applies to it too."""
        hop, labels = self._config.hop_seconds or stream.window_seconds or 1.0, self._labels_played
        for window in windows:
            labels.append(self._label())
            self._play_at += hop / pace
            if self._stop.wait(max(0.0, self._play_at - time.monotonic())):
                return
            while len(labels) > max(1, math.ceil(stream.window_seconds / hop)):
                labels.popleft()
            if (seen := {*labels, self._label()}) != {None}:
                window = replace(window, origin=replace(window.origin, label=seen.pop() if len(seen) == 1 else None))
            yield window

    def _label(self) -> str | None:
        current = self._surroundings.label()
        return current and current[0]

    def _summarise(self, windows: Sequence[Window], stream: Stream) -> None:
        lane, resolution = Lane("summaries", stream, self._key), self._resolution()
        summaries = resolution.summarise(self._not_yet_in(lane, windows), stream)
        while summaries:
            taken = self._spool.append(lane, summaries)
            origins = [summary.origin for summary in summaries[:taken]]
            self.windows_spooled += taken
            self.raw_bytes += 2 * len(stream.channels) * sum(origin.length for origin in origins)
            self._spool.tally.add(
                {
                    "missing_values": sum(each.missing for each in origins),
                    "clipped_values": sum(each.clipped for each in origins),
                    "lowered": 0 if resolution == self._resolutions[0] else taken,
                }
            )
            summaries = summaries[taken:]
            if summaries and not self.source.can_wait:
                self._spool.tally.add({"dropped_disk_full": len(summaries)})
                return
            if summaries and not self._wait_for_room():
                raise MixresError(f"The disk that holds {self._spool.folder} is full. Make room, and run this again.")

    def _not_yet_in(self, lane: Lane, windows: Sequence[Window]) -> list[Window]:
        done = self._spool.last_start(lane, windows[0].origin.recording)
        return [window for window in windows if window.origin.start > done]

    def _wait_for_room(self) -> bool:
        """False once the agent is stopping."""
        self.is_held_up = True
        return not self._stop.wait(0.1)
