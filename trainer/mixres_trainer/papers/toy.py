"""The toy example of Frehr et al., section 4.2: why a low-resolution point moves a linear classifier less."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.interpolation import resample
from mixres_trainer.evaluation.confidence import estimate
from mixres_trainer.evaluation.plots import panels, styled, to_svg
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.papers.results import Findings
from mixres_trainer.papers.simulation import PER_CLASS, Images, principal_axes

_POINTS = 50
"""The number of points of each class at each resolution."""
_CENTRES = np.array([[-1.0, -1.0], [1.0, 1.0]])
_LOW_VARIANCE = 1 / 8
_SIZES = 8
_Floats = NDArray[np.float64]


class _Toy(NamedTuple):
    """One seed's points, [points, 2], and for each how far leaving it out changes the discriminant's parameters."""

    points: _Floats
    labels: NDArray[np.int64]
    is_low: NDArray[np.bool_]
    changes: _Floats


def toy(images: Images, seed: int, seeds: int) -> Findings:
    """Report how images spread less at lower resolution, and how much less such points move a linear discriminant."""
    spreads, toys = _spreads(images), [_toy(seed + number) for number in range(seeds)]
    high, low = ([each.changes[each.is_low == is_low].mean() for each in toys] for is_low in (False, True))
    changes = {"high": estimate(high), "low": estimate(low), "ratio": estimate(np.divide(high, low))}
    tables = [
        Table(
            f"Variance of the first two principal components of {PER_CLASS} images of '{images.labels[0]}'",
            ["pixels a side", "variance", "share of all"],
            [[each["side"], f"{each['variance']:.1f}", f"{each['share']:.0%}"] for each in spreads],  # type: ignore[list-item]
        ),
        Table(
            "How far one point moves a linear discriminant's parameters",
            ["at high resolution", "at low resolution", "ratio"],
            [[each.spell(".3f") for each in changes.values()]],
        ),
    ]
    figures = {"label": images.labels[0], "seed": seed, "seeds": seeds, "spreads": spreads, "changes": changes}
    return Findings(figures, tables, _plot(spreads, toys[0]))


def discriminant(points: _Floats, labels: NDArray[np.int64]) -> _Floats:
    """Return Fisher's linear discriminant for two equally likely classes: a weight for each axis, then the offset."""
    means = np.stack([points[labels == label].mean(0) for label in (0, 1)])
    within = points - means[labels]
    weights = np.linalg.solve(within.T @ within / (len(points) - 2), means[1] - means[0])
    return np.append(weights, -weights @ means.mean(0))


def _toy(seed: int) -> _Toy:
    """Draw two Gaussian classes at both resolutions, and measure each point's effect by leaving it out."""
    labels, is_low = np.tile([0, 1], 2 * _POINTS), np.arange(4 * _POINTS) >= 2 * _POINTS
    noise = np.random.default_rng(seed).standard_normal((len(labels), 2))
    points = _CENTRES[labels] + noise * np.where(is_low, _LOW_VARIANCE**0.5, 1)[:, None]
    without = [discriminant(np.delete(points, each, 0), np.delete(labels, each)) for each in range(len(labels))]
    return _Toy(points, labels, is_low, np.linalg.norm(without - discriminant(points, labels), axis=1))


def _spreads(images: Images) -> list[dict[str, float]]:
    """Return the variance of the first label's images on two principal components, at each of several sizes.

    Standardising makes the total variance the number of values, so the components' share of that is given too.
    """
    found = []
    for part in range(1, _SIZES + 1):
        shape = tuple(max(1, size * part // _SIZES) for size in images.stream.shape)
        flat = np.stack([resample(each, shape).ravel() for each in images.pixels[:PER_CLASS]])
        flat = (flat - flat.mean(0)) / flat.std(0).clip(1e-9)
        variance = float((flat @ principal_axes(flat, 2)).var(0).sum())
        found.append({"side": max(shape), "variance": variance, "share": variance / flat.shape[1]})
    return found


def _plot(spreads: list[dict[str, float]], example: _Toy) -> bytes:
    """Plot the images' spread against their size, beside one seed's points and the line that separates them."""
    points, labels, is_low, changes = example
    with styled():
        left, right = panels(2, height=3.8)
        left.plot([each["side"] for each in spreads], [each["variance"] for each in spreads], "o-")
        left.set(title="Spread of images", xlabel="pixels a side", ylabel="variance of two principal components")
        areas = 4 + 200 * changes / changes.max()
        for colour, name, chosen in (("C0", "high", ~is_low), ("C1", "low", is_low)):
            for label, marker in enumerate("o^"):
                own, legend = chosen & (labels == label), "" if label else f"{name} resolution"
                x, y = points[own].T
                right.scatter(x, y, areas[own], colour, marker=marker, alpha=0.5, linewidths=0, label=legend)
        *normal, offset = discriminant(points, labels)
        on_line = -offset * np.array(normal) / np.square(normal).sum()
        right.axline(tuple(on_line), (on_line[0] - normal[1] / 10, on_line[1] + normal[0] / 10), color="black")
        right.set(title="Points, sized by how far each moves the line", aspect="equal")
        right.legend(loc="upper left")
        return to_svg(left)
