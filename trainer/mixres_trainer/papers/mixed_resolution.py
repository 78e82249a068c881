"""Sections 5 and 6 and appendix F of Frehr et al.: training on a mix of two resolutions."""

import math
from collections.abc import Collection, Mapping, Sequence

from matplotlib.axes import Axes

from mixres_shared.signal.resolution import Resolution
from mixres_trainer.evaluation.confidence import Estimate, estimate
from mixres_trainer.evaluation.plots import panels, styled, to_svg
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.papers.fits import Fit, Fits, Points
from mixres_trainer.papers.results import Findings
from mixres_trainer.training.recipe import Recipe

_IMAGE_SIZES = (4 / 32, 8 / 32, 12 / 32, 16 / 32, 20 / 32)
_SIGNAL_SIZES = (240 / 4000, 560 / 4000, 1000 / 4000, 1560 / 4000)
_SCALE_CONSISTENCY = 0.5
PAPER = {
    "cnn": {0.1: (77.5, 75.1, 77.7), 0.3: (87.9, 87.1, 87.9), 0.5: (91.4, 90.9, 91.3), 0.7: (93.0, 92.8, 92.9)},
    "vit": {0.1: (73.4, 69.2, 71.0), 0.3: (81.5, 78.9, 79.6), 0.5: (85.2, 84.4, 84.1), 0.7: (87.3, 87.3, 87.3)},
}
"""Its Tables 2 and 3, on CIFAR-10: with the schedule, with equal weights, and with scale consistency."""
Row = dict[str, Estimate]


def ratio(fits: Fits, recipe: Recipe, given: Sequence[str], shares: Sequence[float]) -> Findings:
    low = _low(fits, recipe, given)
    mixed = {share: Fit(recipe, share, low) for share in shares}
    arms = {
        "subset": {share: Fit(recipe, share) for share in shares},
        "subset_equal_steps": {
            share: Fit(recipe.model_copy(update={"epochs": None, "steps": fits.steps(fit)}), share)
            for share, fit in mixed.items()
        },
        "ratio": mixed,
    }
    found = fits.run(fit for arm in arms.values() for fit in arm.values())
    rows = []
    for share in shares:
        own = {name: found[arm[share]].points for name, arm in arms.items()}
        gains = {"gain": own["ratio"] - own["subset"], "gain_equal_steps": own["ratio"] - own["subset_equal_steps"]}
        rows.append(_row(own | gains))
    names = {"subset": "Subset", "subset_equal_steps": "Subset, equal steps", "ratio": "Ratio"}
    gained = {"gain": "Ratio's gain", "gain_equal_steps": "at equal steps"}
    table = _table(
        f"Accuracy, with the other windows left out or at {low.method}", _shares(shares), rows, names | gained
    )
    with styled():
        (axes,) = panels(width=5.4, height=3.6)
        draw(axes, [100 * each for each in shares], rows, names, "windows at full resolution, %")
        plot = to_svg(axes)
    listed = [
        {"share": share, "steps": fits.steps(mixed[share]), **row} for share, row in zip(shares, rows, strict=True)
    ]
    return Findings(fits.describe(recipe) | {"resolution": str(low), "shares": listed}, [table], plot)


def size(fits: Fits, recipe: Recipe, given: Sequence[str], share: float) -> Findings:
    stream = fits.stream
    lows = fits.resolutions(given, _IMAGE_SIZES if stream.kind == "image" else _SIGNAL_SIZES, recipe)
    subset, pairs = Fit(recipe, share), [(Fit(recipe, 0.0, low, (low,)), Fit(recipe, share, low)) for low in lows]
    found, rows = fits.run([subset, *(fit for pair in pairs for fit in pair)]), []
    for low, (small, mixed) in zip(lows, pairs, strict=True):
        own = {"downsampled": found[small].read[low], "downsampled_on_full": found[small].points}
        own |= {"size": found[mixed].points, "subset": found[subset].points}
        rows.append(_row(own | {"relative_gain": 100 * (own["size"] / own["downsampled"].clip(1e-9) - 1)}))
    stored = [math.prod(low.shape(stream)) / math.prod(stream.shape) for low in lows]
    mixed_stored = [share + (1 - share) * each for each in stored]
    names = {"downsampled": "Downsampled", "size": "Size", "subset": "Subset"}
    methods = ["low resolution", *(str(low.method) for low in lows)]
    storage: list[list[str | int]] = [
        [method, f"{small:.1%}", f"{mixed:.1%}", row["relative_gain"].spell("+.1f")]
        for method, small, mixed, row in zip(methods[1:], stored, mixed_stored, rows, strict=True)
    ]
    tables = [
        _table(
            f"Accuracy, with none or {share:.0%} of the windows at full resolution",
            methods,
            rows,
            {"downsampled_on_full": "Downsampled, tested whole"} | names,
        ),
        Table(
            "Values stored, of all at full resolution", [methods[0], "Downsampled", "Size", "relative gain, %"], storage
        ),
    ]
    with styled():
        by_size, by_storage = panels(2)
        draw(by_size, [100 * each for each in stored], rows, names, "values of a low-resolution window, %")
        for name, own_stored in (("downsampled", stored), ("size", mixed_stored)):
            draw(by_storage, [100 * each for each in own_stored], rows, {name: names[name]}, "values stored, %")
        plot = to_svg(by_size)
    listed = [
        {"resolution": str(low), "downsampled_storage": small, "size_storage": mixed, **row}
        for low, small, mixed, row in zip(lows, stored, mixed_stored, rows, strict=True)
    ]
    return Findings(fits.describe(recipe) | {"share": share, "sizes": listed}, tables, plot)


def ablations(fits: Fits, recipe: Recipe, given: Sequence[str], shares: Sequence[float]) -> Findings:
    low = _low(fits, recipe, given)
    if recipe.weighting == "equal":
        recipe = recipe.model_copy(update={"weighting": "1-phase"})
    recipes = {
        "schedule": recipe,
        "equal_weights": recipe.model_copy(update={"weighting": "equal", "rescale": None}),
        "scale_consistency": recipe.model_copy(update={"scale_consistency": _SCALE_CONSISTENCY}),
    }
    found, rows = fits.run(Fit(each, share, low) for share in shares for each in recipes.values()), []
    for share in shares:
        own = {name: found[Fit(each, share, low)].points for name, each in recipes.items()}
        gains = {
            "schedule_gain": own["schedule"] - own["equal_weights"],
            "scale_consistency_gain": own["scale_consistency"] - own["schedule"],
        }
        rows.append(_row(own | gains))
    names = {"schedule": recipe.weighting, "equal_weights": "equal weights", "scale_consistency": "scale consistency"}
    gained = {"schedule_gain": "the schedule's gain", "scale_consistency_gain": "consistency's gain"}
    tables = [_table(f"Accuracy, with the other windows at {low.method}", _shares(shares), rows, names | gained)]
    if recipe.model and (paper := PAPER.get(recipe.model.family)):
        theirs: list[list[str | int]] = [[f"{share:.0%}", *map(str, own)] for share, own in paper.items()]
        tables.append(
            Table("The paper's, on CIFAR-10", ["at full resolution", "schedule", *[*names.values()][1:]], theirs)
        )
    with styled():
        (axes,) = panels(width=5.4, height=3.6)
        draw(axes, [100 * each for each in shares], rows, names, "windows at full resolution, %")
        plot = to_svg(axes)
    listed = [{"share": share, **row} for share, row in zip(shares, rows, strict=True)]
    return Findings(fits.describe(recipe) | {"resolution": str(low), "shares": listed}, tables, plot)


def draw(
    axes: Axes,
    places: Sequence[float],
    rows: Sequence[Row],
    names: Mapping[str, str],
    label: str,
    dotted: Collection[str] = (),
) -> None:
    """`dotted` are those that may lie exactly on another."""
    for key, name in names.items():
        means, margins = [row[key].mean for row in rows], [row[key].margin or 0 for row in rows]
        axes.errorbar(places, means, margins, fmt="x:" if key in dotted else "o-", ms=4, lw=1.2, label=name)
    axes.set(xlabel=label, ylabel="accuracy, %")
    axes.legend()


def _low(fits: Fits, recipe: Recipe, given: Sequence[str]) -> Resolution:
    (low,) = fits.resolutions(given, _IMAGE_SIZES[1:2] if fits.stream.kind == "image" else _SIGNAL_SIZES[:1], recipe)
    return low


def _row(points: Mapping[str, Points]) -> Row:
    return {name: estimate(own) for name, own in points.items()}


def _shares(shares: Sequence[float]) -> list[str]:
    return ["at full resolution", *(f"{100 * each:g}%" for each in shares)]


def _table(title: str, first_column: Sequence[str], rows: Sequence[Row], names: Mapping[str, str]) -> Table:
    cells: list[list[str | int]] = [
        [text, *(row[key].spell("+.1f" if "gain" in key else ".1f") for key in names)]
        for text, row in zip(first_column[1:], rows, strict=True)
    ]
    return Table(title, [first_column[0], *names.values()], cells)
