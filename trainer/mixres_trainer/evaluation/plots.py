"""The style and the tools that all plots share. Plots are SVG, in which text stays text in any script."""

import io
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "mixres",
    "text.parse_math": False,
}


def styled() -> AbstractContextManager[None]:
    """Return a context that applies the common style. Both draw and save a plot inside it."""
    return matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


def panels(columns: int = 1, rows: int = 1, *, width: float = 4.6, height: float = 3.1) -> list[Axes]:
    """Make a figure with a grid of axes, and return them row by row. The sizes are for one panel, in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return list(figure.subplots(rows, columns, squeeze=False).flat)


def logarithmic(axes: Axes, which: Literal["x", "y"], spell: Callable[[float], str] = "{:,.10g}".format) -> None:
    """Make an axis logarithmic, with ticks that `spell` writes. Call this after drawing, as it reads the range."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    least, most = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 2000 * least else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_formatter(NullFormatter())


def to_svg(axes: Axes) -> bytes:
    """Return the whole figure that holds these axes as an SVG file, which is the same for the same drawing."""
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    with warnings.catch_warnings():
        # The viewer's fonts draw the text, so it does not matter which scripts matplotlib's own fonts lack.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
