"""Appendix E of Frehr et al.: how close the approximation and the bounds come, by depth and input size."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixres_trainer.evaluation.plots import logarithmic, panels, styled, to_svg
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.papers.bounds import over_seeds, simulated
from mixres_trainer.papers.images import LEVELS, Images
from mixres_trainer.papers.results import Findings
from mixres_trainer.papers.simulation import Simulation

HIDDEN_LAYERS = (2, 3, 4)
DIMENSIONS = (2, 5, 10, 20, 50, 100)
_BY_LEVEL = (2, 10)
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


def tightness(images: Images, folder: Path, simulation: Simulation, seeds: int) -> Findings:
    asked = [
        replace(simulation, hidden_layers=layers, dimensions=size) for layers in HIDDEN_LAYERS for size in DIMENSIONS
    ]
    found = {
        (each.hidden_layers, each.dimensions): over_seeds([[_gaps(level) for level in run] for run in runs])
        for each, runs in simulated(images, folder, asked, seeds).items()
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
            axes.set(
                title="{} hidden layers, {} inputs".format(*_BY_LEVEL),
                xlabel="levels removed",
                xticks=range(LEVELS + 1),
            )
            axes.legend()
        plot = to_svg(drawn[0])
    cases = [
        {"hidden_layers": layers, "dimensions": size, "levels": levels} for (layers, size), levels in found.items()
    ]
    figures = {"labels": images.labels, "models": simulation.models, "steps": simulation.steps, "seed": simulation.seed}
    return Findings(figures | {"seeds": seeds, "cases": cases}, tables, plot)


def _gaps(means: Mapping[str, Any]) -> dict[str, float]:
    """A negative gap is a bound that fails on average."""
    gaps = {name: means[name] for name in _COLUMNS if name in means}
    for exact in ("ratio", "difference"):
        gaps[f"{exact}_upper_gap"] = means[f"{exact}_upper"] - means[exact]
        gaps |= {f"{name}_gap": means[exact] - means[name] for name in (f"{exact}_lower", f"best_{exact}_lower")}
    return gaps
