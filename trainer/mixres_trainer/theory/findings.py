"""What `trainer influence` finds, as JSON, as tables and as a plot."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from pydantic import ConfigDict, Field, SkipValidation

from mixres_shared.terminal import printable
from mixres_trainer.evaluation.metrics import Figures
from mixres_trainer.evaluation.plots import logarithmic, panels, styled, to_svg
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.theory.influence import Influence

READING = (
    "Influence is how far one more window would move the model, in nats. A ratio above 1 means that the summary "
    "teaches less than the whole window. Below 1, the models disagree more about the summary, as it is harder to "
    "read: see its loss. Influence is not accuracy, which `trainer plan` measures."
)
_SHARES = {
    "variance_ratio_in_bounds": "variance ratio within Proposition 5",
    "variance_ratio_in_second_order_bounds": "variance ratio within the second-order bounds",
    "ratio_in_bounds": "exact ratio within Proposition 5",
    "difference_in_bounds": "exact difference within Proposition 6",
    "ratio_condition": "Corollary 7's condition for the ratio",
    "ratio_above_tight_bound": "  and then its bound",
    "difference_condition": "Corollary 7's condition for the difference",
    "difference_above_tight_bound": "  and then its bound",
}
_MOST_PLOTTED = 20
_LONGEST_NAME = 20


class Group(Figures):
    """Means over some windows, in nats. Ratios are of means, and None where infinite."""

    windows: int
    high: float
    low: float
    ratio: float | None
    variance_ratio: float | None
    ratio_lower: float | None
    ratio_upper: float | None
    difference: float
    high_loss: float
    low_loss: float


class Comparison(Group):
    """Of full resolution with another."""

    resolution: str
    window_bytes: float
    shares: dict[str, float | None]
    """Of the windows for which each bound holds."""
    per_class: dict[str, Group]
    per_subject: dict[str, Group]


class Study(Figures):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    stream: str
    store_version: str | None
    test_split: str
    draws: int
    full_window_bytes: float
    resolutions: list[Comparison]
    caveats: list[str]
    table: pa.Table = Field(exclude=True, repr=False)
    """The windows, in the order of `per_window`'s entries."""
    per_window: SkipValidation[dict[str, Influence]] = Field(exclude=True, repr=False)
    """By resolution."""


def tables(study: Study) -> list[Table]:
    first, names = study.resolutions[0], [each.resolution for each in study.resolutions]
    rows: list[list[str | int]] = [
        ["full", round(study.full_window_bytes), f"{first.high_loss:.3f}", f"{first.high:.3g}", "", "", "", ""]
    ]
    rows += [
        [
            each.resolution,
            round(each.window_bytes),
            f"{each.low_loss:.3f}",
            f"{each.low:.3g}",
            f"{each.difference:+.2g}",
            _ratio(each.ratio),
            _ratio(each.variance_ratio),
            f"{_ratio(each.ratio_lower)} to {_ratio(each.ratio_upper)}",
        ]
        for each in study.resolutions
        if each.resolution != "full"
    ]
    headings = ["resolution", "bytes", "loss", "influence", "difference", "ratio", "of variances", "bounds"]
    return [
        Table(f"By resolution, over {first.windows:,} windows and {study.draws} draws", headings, rows),
        shares_table(names, [each.shares for each in study.resolutions]),
        _by("label", "By class", names, [each.per_class for each in study.resolutions]),
        _by("subject", "By subject", names, [each.per_subject for each in study.resolutions]),
    ]


def shares_table(names: Sequence[str], shares: Sequence[Mapping[str, float | None]]) -> Table:
    rows: list[list[str | int]] = [
        [text, *("" if (share := own[key]) is None else f"{share:.1%}" for own in shares)]
        for key, text in _SHARES.items()
    ]
    return Table("The bounds are approximate. They hold for these shares of the windows:", ["", *names], rows)


def plot(study: Study) -> bytes:
    with styled():
        overall, classes, subjects = panels(3, width=4, height=4)
        sizes = [each.window_bytes for each in study.resolutions]
        for number, each in enumerate(study.resolutions):
            if each.ratio and each.ratio_lower and each.ratio_upper:
                overall.vlines(sizes[number], each.ratio_lower, each.ratio_upper, f"C{number}", linewidth=6, alpha=0.25)
                overall.plot(sizes[number], each.ratio, f"oC{number}", label=each.resolution)
        overall.plot(study.full_window_bytes, 1, "ok", label="full")
        overall.axhline(1, color="grey", linewidth=0.8)
        overall.set(
            title="By resolution, with Proposition 5's bounds",
            xlabel="bytes a window",
            ylabel="influence at full over that at low resolution",
        )
        logarithmic(overall, "x")
        logarithmic(overall, "y")
        overall.legend()
        _dots(classes, "By class", [each.per_class for each in study.resolutions])
        _dots(subjects, "By subject", [each.per_subject for each in study.resolutions])
        return to_svg(overall)


def _dots(axes: Axes, title: str, groups: Sequence[Mapping[str, Group]]) -> None:
    names = list(groups[0])
    if len(names) > _MOST_PLOTTED:
        names = sorted(names, key=lambda name: -max(abs(own[name].difference) for own in groups))[:_MOST_PLOTTED]
        title += f": the {_MOST_PLOTTED} that change most"
    for number, own in enumerate(groups):
        axes.plot([own[name].difference for name in names], range(len(names)), f"oC{number}", markersize=5)
    axes.axvline(0, color="grey", linewidth=0.8)
    shown = [name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…" for name in map(printable, names)]
    axes.set_yticks(range(len(names)), shown)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(
        title=title, xlabel="influence at full less that at low resolution, in nats", ylim=(len(names) - 0.5, -0.5)
    )


def _by(heading: str, title: str, names: Sequence[str], groups: Sequence[Mapping[str, Group]]) -> Table:
    rows: list[list[str | int]] = [
        [name, first.windows, f"{first.high:.3g}", *(_ratio(own[name].ratio) for own in groups)]
        for name, first in groups[0].items()
    ]
    return Table(title, [heading, "windows", "influence at full", *(f"ratio to {name}" for name in names)], rows)


def _ratio(ratio: float | None) -> str:
    return "infinite" if ratio is None else f"{ratio:.2f}"
