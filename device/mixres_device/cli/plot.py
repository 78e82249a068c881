"""The picture that `device inspect --plot` draws. Only that command imports this module, and so matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Resolution
from mixres_shared.stream import Samples, Stream, Window

_SHOWN_WINDOWS = 3
_SHOWN_CHANNELS = 6


def plot_resolutions(
    path: Path, title: str, stream: Stream, windows: list[Window], raw_bytes: int, batch_bytes: dict[Resolution, int]
) -> None:
    """Save a picture with a row for each resolution: the first windows, beside what their summaries keep.

    `raw_bytes` and `batch_bytes` are the sizes of all the windows, as 16-bit samples and as a batch at each resolution.
    """
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise MixresError(f"Cannot tell a picture's format from {path}. End it in .png, .svg or .pdf.")
    shown, count = windows[:_SHOWN_WINDOWS], len(windows)
    with rc_context({"text.parse_math": False, "axes.titlesize": 10, "axes.titlelocation": "left"}):
        figure = Figure(figsize=(12, 0.8 + 1.9 * len(batch_bytes)), layout="constrained")
        figure.suptitle(f"{title}: bytes for {count:,} window{'s' * (count > 1)}, as one batch")
        rows = figure.subplots(len(batch_bytes), 2, sharex=stream.kind != "image", squeeze=False)
        for (left, right), (resolution, size) in zip(rows, batch_bytes.items(), strict=True):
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
        figure.savefig(path, dpi=110)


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
