"""`device inspect --plot`: a recording's first windows, beside what each resolution keeps of them."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mixres_device.cli.preview import Previews
from mixres_shared.errors import MixresError
from mixres_shared.stream import Samples

_SHOWN_WINDOWS = 3
_SHOWN_CHANNELS = 6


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
