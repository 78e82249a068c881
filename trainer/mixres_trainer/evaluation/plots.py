"""What all plots share. They are SVG, whose text stays text in any script."""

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
    """Draw and save within this."""
    return matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


def panels(columns: int = 1, rows: int = 1, *, width: float = 4.6, height: float = 3.1) -> list[Axes]:
    """Row by row. The sizes are those of one, in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return list(figure.subplots(rows, columns, squeeze=False).flat)


def logarithmic(axes: Axes, which: Literal["x", "y"], spell: Callable[[float], str] = "{:,.10g}".format) -> None:
    """Call it once the data is drawn."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    least, most = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 2000 * least else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_formatter(NullFormatter())


def to_svg(axes: Axes) -> bytes:
    """Of the whole figure that holds them."""
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not support"
        )  # the viewer's fonts draw it
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
