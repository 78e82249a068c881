"""A run's report: one HTML file that needs nothing else, and runs no script."""

import base64
import json
from importlib import resources

import jinja2
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mixres_trainer.evaluation import tables
from mixres_trainer.evaluation.plots import logarithmic, panels, styled, to_svg
from mixres_trainer.runs.run import Run

_MOST_CONFUSION_LABELS = 40


def report(run: Run) -> bytes:
    """Labels and subjects go only into the page's text, where they are escaped, and never into a plot."""
    with styled():
        plots = {"loss": _curve(run, "loss"), "accuracy": _curve(run, "test_accuracy"), "bytes": _against_bytes(run)}
    labels = list(dict.fromkeys([*run.labels, *run.confusion]))
    mistakes = [
        (count, true, guess) for true, row in run.confusion.items() for guess, count in row.items() if guess != true
    ]
    text = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page: str = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        run=run,
        tables=tables,
        plots=plots,
        labels=labels if len(labels) <= _MOST_CONFUSION_LABELS else None,
        mistakes=sorted(mistakes, reverse=True)[:_MOST_CONFUSION_LABELS],
        config=json.dumps(run.config, indent=2, ensure_ascii=False),
    )
    return page.encode(errors="replace")


def _curve(run: Run, figure: str) -> str:
    (axes,) = panels()
    for number, resolution in enumerate(dict.fromkeys([*run.train_windows, *run.accuracy_by_resolution])):
        if points := [
            (each.step, own[resolution]) for each in run.curve if resolution in (own := getattr(each, figure))
        ]:
            axes.plot(*zip(*points, strict=True), f"C{number}", marker=".", markersize=3, label=resolution)
    if figure == "test_accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="step", ylabel="training loss" if figure == "loss" else "held-out accuracy", xlim=(0, None))
    if axes.lines:
        axes.legend()
    return _address(axes)


def _against_bytes(run: Run) -> str:
    (axes,), scores = panels(width=9.2), sorted(run.resolutions, key=lambda each: each.window_bytes)
    axes.plot([each.window_bytes for each in scores], [each.accuracy for each in scores], color="#bbbbbb")
    for trained, name in ((True, "trained at"), (False, "not trained at")):
        if points := [(each.window_bytes, each.accuracy) for each in scores if each.trained == trained]:
            axes.plot(*zip(*points, strict=True), "oC0", markerfacecolor="C0" if trained else "white", label=name)
    if points := [(each.window_bytes, each.without_skipping.accuracy) for each in scores if each.without_skipping]:
        axes.plot(*zip(*points, strict=True), "xC1", label="without skipping")
    for number, each in enumerate(scores):
        place, offset = (each.window_bytes, each.accuracy), (0, -14 if number % 2 else 8)
        axes.annotate(each.resolution, place, offset, textcoords="offset points", ha="center", fontsize=8)
    axes.set(xlabel="bytes a window", ylabel="held-out accuracy")
    logarithmic(axes, "x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.1, 0.15)
    axes.set_yticks(
        [tick for tick in axes.get_yticks() if max(0, axes.get_ylim()[0]) <= tick <= min(1, axes.get_ylim()[1])]
    )
    axes.legend(loc="lower right")
    return _address(axes)


def _address(axes: Axes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(to_svg(axes)).decode()}"
