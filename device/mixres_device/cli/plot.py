"""The picture that `device inspect --plot` draws. Only that command imports this module, and so matplotlib."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from mixres_shared.amounts import counted, exact_seconds
from mixres_shared.errors import MixresError
from mixres_shared.recordings.named_time import spell_utc
from mixres_shared.signal.resolution import Resolution
from mixres_shared.stream import Samples, Stream, Window
from mixres_shared.terminal import printable
from mixres_shared.windowing.coverage import Coverage

_SHOWN_WINDOWS = 3
_SHOWN_CHANNELS = 6
_SHOWN_LABELS = 12
_BINS = 2048
_LARGEST_VALUE = 1e30
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))
_LEFT_OUT_COLOUR = "#f6c9c4"


@dataclass(frozen=True)
class Batch:
    """A file's first windows, with their size as 16-bit samples and as a batch at each resolution."""

    windows: list[Window]
    raw_bytes: int
    bytes_at: dict[Resolution, int]


class Envelope:
    """The lowest and highest value of the first channels in a fixed number of bins, which widen as time goes on."""

    def __init__(self, stream: Stream) -> None:
        self.bin_seconds = 1 / (stream.rate_hz or 1)
        self.lows, self.highs = np.full((2, min(len(stream.channels), _SHOWN_CHANNELS), _BINS), np.nan)

    def add(self, times: NDArray[np.float64], samples: Samples) -> None:
        """Take in samples [channels, samples] at their times, in seconds since the first."""
        while times.max() / self.bin_seconds + 0.5 >= _BINS:
            self.bin_seconds *= 2
            for values, extreme in ((self.lows, np.fmin), (self.highs, np.fmax)):
                values[:, : _BINS // 2], values[:, _BINS // 2 :] = extreme(values[:, ::2], values[:, 1::2]), np.nan
        bins = (times.clip(0) / self.bin_seconds + 0.5).astype(np.intp)
        for low, high, row in zip(self.lows, self.highs, samples, strict=False):
            is_measured = np.abs(row) < _LARGEST_VALUE
            np.fmin.at(low, bins[is_measured], row[is_measured])
            np.fmax.at(high, bins[is_measured], row[is_measured])


def check_suffix(path: Path) -> None:
    """Raise MixresError unless a picture can be saved under this name."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise MixresError(f"Cannot tell a picture's format from {path}. End it in .png, .svg or .pdf.")


def draw(path: Path, title: str, stream: Stream, batch: Batch, whole: tuple[Envelope, Coverage] | None) -> None:
    """Save a picture of the whole signal, unless it is an image, above its first windows at each resolution."""
    labels = _label_rows(whole[1]) if whole else {}
    heights = [1.5 + 0.9 * len(whole[0].lows) + 0.25 * len(labels)] if whole else []
    heights += [0.8 + 1.9 * len(batch.bytes_at)] if batch.bytes_at else []
    with rc_context({"text.parse_math": False, "axes.titlesize": 10, "axes.titlelocation": "left"}):
        figure = Figure(figsize=(12, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
        if whole:
            _draw_whole(parts[0], title, stream, *whole, labels)
        if batch.bytes_at:
            _draw_resolutions(parts[-1], title, stream, batch)
        figure.savefig(path, dpi=110)


_LabelRows = dict[str, list[tuple[float, float, bool]]]
"""By the name of a row of the picture, the start and end of each of its labels, and whether that reaches a window."""


def _label_rows(coverage: Coverage) -> _LabelRows:
    rows: _LabelRows = defaultdict(list)
    for each, miss in coverage.labels():
        name = "; ".join(each.value) if isinstance(each.value, tuple) else each.value
        name = printable(name)[:24] if isinstance(name, str) else "(a number)"
        rows[name if name in rows or len(rows) < _SHOWN_LABELS else "(others)"].append((each.start, each.end, not miss))
    return rows


def _draw_whole(
    part: SubFigure, title: str, stream: Stream, envelope: Envelope, coverage: Coverage, labels: _LabelRows
) -> None:
    """Draw a row for each channel, shaded where no window holds it, and below them a row for each label."""
    recording, spans, count = coverage.observer.recording, coverage.spans, len(envelope.lows)
    seconds = max([coverage.observer.seconds, envelope.bin_seconds, *(end for _, end in spans[-1:])])
    unit, size = next((each for each in _UNITS if seconds >= 5 * each[1]), ("seconds", 1))
    ratios = [0.9] * count + [0.25 * len(labels) + 0.2] * bool(labels)
    rows = part.subplots(len(ratios), 1, sharex=True, height_ratios=ratios, squeeze=False)[:, 0]
    of_all = f", {count} of {len(stream.channels)} channels" * (count < len(stream.channels))
    held = f"{exact_seconds(coverage.seconds)} in {counted(coverage.count, 'window')}"
    edges = np.array([0, *(edge for span in spans for edge in span), seconds]).reshape(-1, 2)
    holes = [(start / size, (end - start) / size) for start, end in edges if (end - start) * stream.rate_hz > 1.5]
    shaded = ". No window holds what is shaded." if holes else ""
    part.suptitle(f"{title}: {exact_seconds(seconds)}{of_all}, with {held}{shaded}")
    times = np.arange(_BINS) * envelope.bin_seconds / size
    for channel, (axes, low, high) in enumerate(zip(rows, envelope.lows, envelope.highs, strict=False)):
        axes.broken_barh(holes, (0, 1), transform=axes.get_xaxis_transform(), color=_LEFT_OUT_COLOUR, linewidth=0.5)
        # The line crosses the few empty bins that jitter leaves, and breaks where there are more.
        is_filled = ~np.isnan(low)
        drawn = is_filled | (np.convolve(is_filled, np.ones(5), "same") == 0)
        values = np.column_stack([low, high])[drawn].ravel()
        axes.plot(times[drawn].repeat(2), values, ".-", color=f"C{channel}", linewidth=0.7, markersize=0.7)
        axes.set_ylabel(printable(stream.channels[channel])[:16], fontsize=8)
    for row, own in enumerate(labels.values()):
        for is_reached, colour in ((True, "tab:green"), (False, "tab:red")):
            bars = [(start / size, (end - start) / size) for start, end, each in own if each == is_reached]
            rows[-1].broken_barh(bars, (row - 0.35, 0.7), color=colour, linewidth=1)
    if labels:
        rows[-1].set_yticks(range(len(labels)), list(labels), fontsize=8)
        rows[-1].set(ylim=(len(labels) - 0.5, -0.5), title="Labels. A red one reaches no window.")
    since = "the first sample" if recording.start_time is None else spell_utc(recording.start_time)
    rows[-1].set(xlim=(0, seconds / size), xlabel=f"{unit} since {since}")


def _draw_resolutions(part: SubFigure, title: str, stream: Stream, batch: Batch) -> None:
    """Draw a row for each resolution: the first windows, beside what their summaries keep."""
    shown, raw_bytes = batch.windows[:_SHOWN_WINDOWS], batch.raw_bytes
    part.suptitle(f"{title}: bytes for {counted(len(batch.windows), 'window')}, as one batch")
    rows = part.subplots(len(batch.bytes_at), 2, sharex=stream.kind != "image", squeeze=False)
    for (left, right), (resolution, size) in zip(rows, batch.bytes_at.items(), strict=True):
        left.set_title(f"16-bit samples: {raw_bytes:,} bytes")
        right.set_title(f"{resolution}: {size:,} bytes (raw is {raw_bytes / size:.1f} times that)")
        _draw_waveforms(left, [window.samples for window in shown], stream)
        summaries = resolution.summarise(shown, stream)
        values = [each.resolution.method.spread(each.values(stream), stream) for each in summaries]
        if "waveform" in resolution.method.views(stream):
            _draw_waveforms(right, values, stream)
            if stream.kind != "image":
                right.sharey(left)
        else:
            _draw_bands(right, values, stream)
    if stream.kind != "image":
        for axes in rows[-1]:
            axes.set_xlabel("seconds")
        lines = rows[0][0].lines[: min(len(stream.channels), _SHOWN_CHANNELS)]
        rows[0][0].legend(lines, stream.channels[: len(lines)], loc="upper right", ncols=3, fontsize=7)


def _draw_waveforms(axes: Axes, windows: list[Samples], stream: Stream) -> None:
    if stream.kind == "image":
        axes.imshow(np.moveaxis(windows[0], 0, -1).clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
        return
    for number, values in enumerate(windows):
        times = (number + (np.arange(values.shape[1]) + 0.5) / values.shape[1]) * stream.window_seconds
        for channel, line in enumerate(values[:_SHOWN_CHANNELS]):
            axes.plot(times, line, color=f"C{channel}", linewidth=0.8)


def _draw_bands(axes: Axes, windows: list[Samples], stream: Stream) -> None:
    grid = np.hstack([values[0] for values in windows])
    extent = (0.0, len(windows) * stream.window_seconds, 0.0, float(len(grid)))
    axes.imshow(grid, origin="lower", aspect="auto", extent=extent, cmap="magma", interpolation="nearest")
    axes.set_ylabel(f"band of {stream.channels[0]}")
