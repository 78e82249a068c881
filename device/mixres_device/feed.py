"""One stream on one device: from its source, through windows and summaries, to the spool and the model."""

import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mixres_device.config import DeviceConfig
from mixres_device.inference import Inference
from mixres_device.releases import Releases
from mixres_device.sources.source import Surroundings
from mixres_device.spool.spool import Lane, Spool
from mixres_shared.errors import MixresError
from mixres_shared.replay import WarningLog
from mixres_shared.signal.resolution import default_resolution, parse_resolution
from mixres_shared.stream import Stream, Window
from mixres_shared.windows import Capture, Windowing

_log = logging.getLogger(__name__)

_WAITS_ABOVE_FULLNESS = 0.5
_MAX_PROBLEMS = 1000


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
        self.problems: list[str] = []
        self.is_held_up = False
        """Whether it is waiting for room in the spool."""
        self._device = device
        self._config = device.streams[name]
        self.source = self._config.source
        self._spool = spool
        self._releases = releases
        self._inference = inference
        self._stop = stop
        self._surroundings = Surroundings(device.name, name, self._config, stop, self._report)
        self._warnings = WarningLog()
        self._play_at = 0.0
        self._stream: Stream | None = None
        if stream := self.source.stream(self._surroundings):
            self._begin(stream)

    def run(self) -> None:
        self._play_at = time.monotonic()
        for capture in self.source.captures(self._surroundings):
            if self._stop.is_set():
                return
            try:
                self._take(capture)
            except MixresError as error:
                self._report(error)
            self._warnings.log(capture.recording)

    def _begin(self, stream: Stream) -> Stream:
        chosen = self._config.resolution
        self._resolution = parse_resolution(chosen) if chosen else default_resolution(stream)
        self._resolution.shape(stream)
        cutting = f"{stream.model_dump_json()} {self._config.hop_seconds}"
        self._key = hashlib.sha256(cutting.encode()).hexdigest()[:12]
        self._releases.add_stream(stream)
        self._stream = stream
        return stream

    def _take(self, capture: Capture) -> None:
        stream = self._stream or self._begin(
            self._config.stream_like(capture.recording, self._surroundings.stream_name)
        )
        if self._device.subject:
            capture = replace(capture, fields={"subject": self._device.subject, **capture.fields})
        counts: Counter[str] = Counter()
        for group in Windowing(stream, self._config).windows(capture, counts):
            self._spool.tally.add(counts)
            counts.clear()
            for windows in self._in_time(group, stream):
                if self._config.send_summaries:
                    self._summarise(windows, stream)
                if release := self._releases.running.get(stream.name):
                    lane = Lane("predictions", stream, f"{self._key}/{release.number}")
                    if new := self._not_yet_in(lane, windows):
                        self._inference.submit(release, lane, new, can_wait=self.source.can_wait)
            if self._stop.is_set() and not capture.is_live:  # a live source ends itself, after what it holds
                return

    def _in_time(self, windows: list[Window], stream: Stream) -> Iterator[Sequence[Window]]:
        """The windows in runs, each when it is due: at the source's pace, or once the spool has room."""
        pace, size = self.source.pace, 1 if self.source.pace else 16
        for start in range(0, len(windows), size):
            if pace:
                self._play_at += (self._config.hop_seconds or stream.window_seconds or 1.0) / pace
                if self._stop.wait(max(0.0, self._play_at - time.monotonic())):
                    return
            while self.source.can_wait and self._spool.fullness > _WAITS_ABOVE_FULLNESS:
                if not self._wait_for_room():
                    return
            self.is_held_up = False
            yield windows[start : start + size]

    def _summarise(self, windows: Sequence[Window], stream: Stream) -> None:
        lane = Lane("summaries", stream, self._key)
        summaries = [self._resolution.summarise(window, stream) for window in self._not_yet_in(lane, windows)]
        while summaries:
            taken = self._spool.append(lane, summaries)
            origins = [summary.origin for summary in summaries[:taken]]
            self.windows_spooled += taken
            self.raw_bytes += 2 * len(stream.channels) * sum(origin.length for origin in origins)
            self._spool.tally.add(
                {
                    "missing_values": sum(each.missing for each in origins),
                    "clipped_values": sum(each.clipped for each in origins),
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

    def _report(self, error: MixresError) -> None:
        if not self.source.can_wait:  # otherwise it is said once, when the run ends
            _log.warning("%s", error)
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(str(error))
