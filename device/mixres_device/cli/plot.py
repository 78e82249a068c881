"""`device inspect`: what each resolution keeps of a recording's first windows, and what it costs to send."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions, open_recording
from mixres_shared.signal.resolution import Resolution, Summary, default_resolution, parse_resolution
from mixres_shared.stream import Samples, Stream, Window
from mixres_shared.windowing.capture import Capture, Windower
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.wire.batch import BatchHeader, encode_batch, summary_rows

_BATCH_SECONDS = 300
_MOST_VALUES = 5_000_000
_MOST_WINDOWS = 5000
_SHOWN_WINDOWS = 3
_SHOWN_CHANNELS = 6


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
    groups = Windower(stream, settings).windows(Capture(recording, 0))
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


def plot(previews: Previews, title: str, path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise MixresError(f"Cannot tell a picture's format from {path}. End it in .png, .svg or .pdf.")
    stream, count = previews.stream, len(previews.windows)
    with rc_context({"text.parse_math": False, "axes.titlesize": 10, "axes.titlelocation": "left"}):
        figure = Figure(figsize=(12, 0.8 + 1.9 * len(previews.each)), layout="constrained")
        figure.suptitle(f"{title}: bytes for {count:,} window{'s' * (count > 1)}, as one batch")
        rows = figure.subplots(len(previews.each), 2, sharex=stream.kind != "image", squeeze=False)
        for (left, right), each in zip(rows, previews.each, strict=True):
            left.set_title(f"16-bit samples: {previews.raw_bytes:,} bytes")
            ratio = previews.raw_bytes / each.batch_bytes
            right.set_title(f"{each.resolution}: {each.batch_bytes:,} bytes (raw is {ratio:.1f} times that)")
            _draw_waveforms(left, [window.samples for window in previews.windows[:_SHOWN_WINDOWS]], previews)
            shown = each.summaries[:_SHOWN_WINDOWS]
            values = [summary.resolution.method.spread(summary.values(stream), stream) for summary in shown]
            if "waveform" in each.resolution.method.views(stream):
                _draw_waveforms(right, values, previews)
                if stream.kind != "image":
                    right.sharey(left)
            else:
                _draw_bands(right, values, previews)
        if stream.kind != "image":
            for axes in rows[-1]:
                axes.set_xlabel("seconds")
            lines = rows[0][0].lines[: min(len(stream.channels), _SHOWN_CHANNELS)]
            rows[0][0].legend(lines, stream.channels[: len(lines)], loc="upper right", ncols=3, fontsize=7)
        figure.savefig(path, dpi=110)


def _draw_waveforms(axes: Axes, windows: list[Samples], previews: Previews) -> None:
    if previews.stream.kind == "image":
        axes.imshow(np.moveaxis(windows[0], 0, -1).clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
        return
    for number, values in enumerate(windows):
        times = (number + (np.arange(values.shape[1]) + 0.5) / values.shape[1]) * previews.stream.window_seconds
        for channel, line in enumerate(values[:_SHOWN_CHANNELS]):
            axes.plot(times, line, color=f"C{channel}", linewidth=0.8)


def _draw_bands(axes: Axes, windows: list[Samples], previews: Previews) -> None:
    grid = np.hstack([values[0] for values in windows])
    extent = (0.0, len(windows) * previews.stream.window_seconds, 0.0, float(len(grid)))
    axes.imshow(grid, origin="lower", aspect="auto", extent=extent, cmap="magma", interpolation="nearest")
    axes.set_ylabel(f"band of {previews.stream.channels[0]}")
