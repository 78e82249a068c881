"""What the start of a recording looks like at each resolution, and what it costs to send."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions, open_recording
from mixres_shared.signal.resolution import Resolution, Summary, default_resolution, parse_resolution
from mixres_shared.stream import Stream, Window
from mixres_shared.windowing.capture import Capture, Windowing
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.wire.batch import BatchHeader, encode_batch
from mixres_shared.wire.rows import summary_rows

_BATCH_SECONDS = 300
_MOST_VALUES = 5_000_000
_MOST_WINDOWS = 5000


@dataclass(frozen=True)
class Preview:
    resolution: Resolution
    summaries: list[Summary]
    batch_bytes: int
    """Of one Parquet batch that holds those summaries."""


@dataclass(frozen=True)
class Previews:
    stream: Stream
    windows: list[Window]
    """The first ones, as many as a device would put in a batch by default."""
    each: list[Preview]

    @property
    def raw_bytes(self) -> int:
        return 2 * len(self.stream.channels) * sum(window.origin.length for window in self.windows)


def preview(path: Path, options: ReadOptions, settings: StreamSettings, texts: list[str]) -> Previews:
    """At the resolutions named, or else at one of each method that suits the recording."""
    recording = open_recording(path, options)
    stream = settings.stream_like(recording)
    values = len(stream.channels) * stream.shape[0]
    count = min(_BATCH_SECONDS / (stream.window_seconds or 1), _MOST_VALUES / values, _MOST_WINDOWS)
    groups = Windowing(stream, settings).windows(Capture(recording, 0))
    if not (windows := list(islice(chain.from_iterable(groups), max(1, round(count))))):
        raise MixresError(f"{path} has no window without a gap in it. Try a shorter --window.")
    header = BatchHeader(table="summaries", epoch="0" * 16, number=0, stream=stream)
    previews = []
    for resolution in list(map(parse_resolution, texts)) or _one_of_each(stream):
        resolution.shape(stream)
        summaries = resolution.summarise(windows, stream)
        previews.append(Preview(resolution, summaries, len(encode_batch(header, pa.table(summary_rows(summaries))))))
    return Previews(stream, windows, previews)


def _one_of_each(stream: Stream) -> list[Resolution]:
    quarter = f"lowpass:{max(0.001, (stream.rate_hz or max(stream.shape)) / 4):.3f}"
    others = ("pool:rms/64", "bands:16x16") if stream.kind == "audio" else ("pool:mean/8", "bands:8x4")
    suited = []
    named = map(parse_resolution, ("full", "wavelet:db2/2", quarter, *others))
    for resolution in dict.fromkeys([*named, default_resolution(stream)]):
        with suppress(MixresError):
            resolution.shape(stream)
            suited.append(resolution)
    return suited
