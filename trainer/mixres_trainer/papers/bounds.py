"""The reports on the simulations of Frehr et al.: influence and its bounds, and how tight those bounds are."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from mixres_trainer.evaluation.confidence import Estimate, estimate
from mixres_trainer.evaluation.plots import logarithmic, panels, styled, to_svg
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.papers.results import Cells, Findings
from mixres_trainer.papers.simulation import LEVELS, Images, Simulation, simulate
from mixres_trainer.theory.findings import shares_table

PAPER = {
    "ratio": (1.0, 1.01, 1.04, 1.13),
    "ratio_lower": (1.0, 0.95, 0.96, 0.81),
    "ratio_upper": (1.0, 1.02, 1.05, 1.21),
    "tight_ratio_lower": (1.0, 1.0, 1.0, 1.01),
    "difference": (0.0, 1.8e-4, 6.0e-4, 1.84e-3),
    "difference_lower": (0.0, -2.7e-4, -7.6e-4, -3.09e-3),
    "difference_upper": (0.0, 2.7e-4, 7.8e-4, 3.4e-3),
    "tight_difference_lower": (0.0, 0.0, 1e-5, 1.6e-4),
}
"""The paper's Table 1, on CIFAR-10, for 0 to 3 wavelet levels removed."""
_NAMES = {
    "ratio": "exact ratio",
    "median_ratio": "  its median",
    "ratio_of_sums": "  as a ratio of sums",
    "variance_ratio": "variance ratio",
    "ratio_lower": "lower bound",
    "ratio_upper": "upper bound",
    "best_ratio_lower": "lower, by Corollary 7 where it applies",
    "tight_ratio_lower": "Corollary 7's term at all points",
    "second_order_lower": "second order, lower",
    "second_order_upper": "second order, upper",
    "difference": "exact difference",
    "difference_lower": "lower bound",
    "difference_upper": "upper bound",
    "best_difference_lower": "lower, by Corollary 7 where it applies",
    "tight_difference_lower": "Corollary 7's term at all points",
}
Level = dict[str, Estimate]
"""The figures for one number of levels removed, each as its mean over the seeds."""
HIDDEN_LAYERS = (2, 3, 4)
DIMENSIONS = (2, 5, 10, 20, 50, 100)
_BY_LEVEL = (2, 10)
"""The hidden layers and inputs of the network whose gaps are also shown for each number of levels removed."""
_COLUMNS = {
    "relative_error": "error of the variance ratio",
    "ratio_lower_gap": "ratio: to lower bound",
    "ratio_upper_gap": "ratio: to upper bound",
    "best_ratio_lower_gap": "ratio: with Corollary 7",
    "low_variance": "variance of the loss",
    "difference_lower_gap": "difference: to lower bound",
    "difference_upper_gap": "difference: to upper bound",
    "best_difference_lower_gap": "difference: with Corollary 7",
    "residual_norm": "norm of the residual",
}


def bounds(images: Images, folder: Path, simulation: Simulation, seeds: int) -> Findings:
    """Report influence and its bounds as wavelet levels are removed, beside the paper's (Figures 2 and 6, Table 1).

    The simulation is repeated with `seeds` seeds, and finished ones are kept in `folder`.
    """
    (runs,) = _simulate_all(images, folder, [simulation], seeds).values()
    levels = _over_seeds(runs)
    shares = [_mean_shares([run[level]["shares"] for run in runs]) for level in range(LEVELS + 1)]
    means = [{name: each.mean if each else None for name, each in own.items()} for own in shares[1:]]
    tables = [
        _table("Influence at high over that at low resolution: means over the points", levels, difference=False),
        _table("Influence at high less that at low resolution, in thousandths of a nat", levels, difference=True),
        shares_table([f"{level} removed" for level in range(1, LEVELS + 1)], means),
    ]
    figures = {
        "labels": images.labels,
        **asdict(simulation),
        "seeds": seeds,
        "levels": [level | {"shares": own} for level, own in zip(levels, shares, strict=True)],
        "paper": PAPER,
    }
    return Findings(figures, tables, _plot_bounds(levels))


def _simulate_all(
    images: Images, folder: Path, simulations: Sequence[Simulation], seeds: int
) -> dict[Simulation, list[Any]]:
    """Run or read back each simulation with each seed. A simulation's results are indexed by seed, then by level."""
    cells = Cells(folder, {"images": images.digest}).fill(
        [seeded for each in simulations for seeded in each.seeded(seeds)],
        lambda each: partial(simulate, images.projected(each.dimensions), each),
        "Simulating",
    )
    return {each: [cells[seeded] for seeded in each.seeded(seeds)] for each in simulations}


def _over_seeds(runs: Sequence[Sequence[Mapping[str, Any]]]) -> list[Level]:
    """Average results that are indexed by seed and then by level, to give one entry for each level."""
    return [
        {name: estimate([run[name] for run in level]) for name in level[0] if name != "shares"}
        for level in zip(*runs, strict=True)
    ]


def _mean_shares(by_seed: Sequence[Mapping[str, float | None]]) -> dict[str, Estimate | None]:
    """Average how often each bound held, over the seeds in which it applied to any point."""
    known = {name: [share for own in by_seed if (share := own[name]) is not None] for name in by_seed[0]}
    return {name: estimate(shares) if shares else None for name, shares in known.items()}


def _table(title: str, levels: Sequence[Level], *, difference: bool) -> Table:
    """Tabulate the figures of the ratio, or of the difference, beside the paper's."""
    headings = ["levels removed", *(word for level in range(1, LEVELS + 1) for word in (str(level), "paper"))]
    scale, rows = 1000 if difference else 1, list[list[str | int]]()
    for name, text in _NAMES.items():
        if ("difference" in name) == difference:
            rows.append([text])
            for level in range(1, LEVELS + 1):
                theirs = f"{scale * PAPER[name][level]:.2f}" if name in PAPER else ""
                rows[-1] += [levels[level][name].spell(".3f", scale), theirs]
    return Table(title, headings, rows)


def _plot_bounds(levels: Sequence[Level]) -> bytes:
    with styled():
        ratio, difference, order = panels(3, width=4, height=3.4)
        for axes, name, neutral in ((ratio, "ratio", 1), (difference, "difference", 0), (order, "ratio", 1)):
            _band(axes, levels, name, "C0", "bounds")
            _line(axes, levels, name, "o-C0", "exact")
            axes.axhline(neutral, color="black", linestyle="--", linewidth=0.8)
            axes.set(xlabel="levels removed", xticks=range(LEVELS + 1))
            if axes is not order:
                _line(axes, levels, f"best_{name}_lower", ":C2", "with Corollary 7 where it applies")
                axes.plot(PAPER[name], "xk", label="the paper's exact value")
        _line(ratio, levels, "variance_ratio", "--C1", "variance ratio")
        _band(order, levels, "second_order", "C3", "second-order bounds")
        titles = ("Ratio of influences", "Difference, in nats", "Ratio, to second order")
        for axes, title in zip((ratio, difference, order), titles, strict=True):
            axes.set_title(title)
            axes.legend(loc="upper left")
        return to_svg(ratio)


def _line(axes: Axes, levels: Sequence[Level], name: str, style: str, label: str) -> None:
    means, margins = [each[name].mean for each in levels], [each[name].margin or 0 for each in levels]
    axes.errorbar(range(len(levels)), means, margins, fmt=style, markersize=4, label=label)


def _band(axes: Axes, levels: Sequence[Level], name: str, colour: str, label: str) -> None:
    lower, upper = ([each[f"{name}_{side}"].mean for each in levels] for side in ("lower", "upper"))
    axes.fill_between(range(len(levels)), lower, upper, color=colour, alpha=0.15, linewidth=0, label=label)


def tightness(images: Images, folder: Path, simulation: Simulation, seeds: int) -> Findings:
    """Report the gaps between the exact values and their bounds, by the network's depth and inputs (appendix E).

    Each variant of `simulation` is repeated with `seeds` seeds, and finished ones are kept in `folder`.
    """
    asked = [replace(simulation, hidden_layers=n, dimensions=size) for n, size in product(HIDDEN_LAYERS, DIMENSIONS)]
    found = {
        (each.hidden_layers, each.dimensions): _over_seeds([[_gaps(level) for level in run] for run in runs])
        for each, runs in _simulate_all(images, folder, asked, seeds).items()
    }

    def cells(case: tuple[int, int], level: int) -> list[str | int]:
        own = found[case][level]
        return [f"{own[name].mean:{'.2%' if name == 'relative_error' else '.2g'}}" for name in _COLUMNS]

    tables = [
        Table(
            f"Mean gaps between the exact values and the bounds, with {LEVELS} levels removed",
            ["hidden layers", "inputs", *_COLUMNS.values()],
            [[*case, *cells(case, LEVELS)] for case in found],
        ),
        Table(
            "The same for {} hidden layers and {} inputs".format(*_BY_LEVEL),
            ["levels removed", *_COLUMNS.values()],
            [[level, *cells(_BY_LEVEL, level)] for level in range(LEVELS + 1)],
        ),
    ]
    cases = [
        {"hidden_layers": layers, "dimensions": size, "levels": levels} for (layers, size), levels in found.items()
    ]
    figures = {"labels": images.labels, "models": simulation.models, "steps": simulation.steps, "seed": simulation.seed}
    return Findings(figures | {"seeds": seeds, "cases": cases}, tables, _plot_tightness(found))


def _plot_tightness(found: Mapping[tuple[int, int], Sequence[Level]]) -> bytes:
    """Plot each gap against the input size, and for one network against the levels removed."""
    with styled():
        drawn = panels(4, 3, width=3.1, height=2.5)
        for axes, (name, title) in zip(drawn, _COLUMNS.items(), strict=False):
            for layers in HIDDEN_LAYERS:
                own = [found[layers, size][LEVELS][name] for size in DIMENSIONS]
                means, margins = [each.mean for each in own], [each.margin or 0 for each in own]
                axes.errorbar(DIMENSIONS, means, margins, fmt=".-", label=f"{layers} hidden layers")
            axes.set(title=title, xlabel="inputs")
            logarithmic(axes, "x")
        drawn[0].legend()
        for axes, word in zip(drawn[len(_COLUMNS) :], ("ratio", "difference", "norm"), strict=True):
            for number, (name, title) in enumerate(each for each in _COLUMNS.items() if each[1].startswith(word)):
                axes.plot([level[name].mean for level in found[_BY_LEVEL]], f".-C{number + 3}", label=title)
            axes.set_title("{} hidden layers, {} inputs".format(*_BY_LEVEL))
            axes.set(xlabel="levels removed", xticks=range(LEVELS + 1))
            axes.legend()
        return to_svg(drawn[0])


def _gaps(means: Mapping[str, Any]) -> dict[str, float]:
    """Return how far each bound lies from the exact value. A negative gap means that the bound fails on average."""
    gaps = {name: means[name] for name in _COLUMNS if name in means}
    for exact in ("ratio", "difference"):
        gaps[f"{exact}_upper_gap"] = means[f"{exact}_upper"] - means[exact]
        gaps |= {f"{name}_gap": means[exact] - means[name] for name in (f"{exact}_lower", f"best_{exact}_lower")}
    return gaps
