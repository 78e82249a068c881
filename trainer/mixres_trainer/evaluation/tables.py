"""The tables that the terminal and the report both show."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from mixres_trainer.evaluation.metrics import Evaluation, Fold, Score, Timed


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str | int]]


def headline(found: Evaluation) -> str:
    return (
        f"Accuracy {found.accuracy:.1%} and macro F1 {found.macro_f1:.3f} "
        f"on {found.test_windows:,} held-out windows ({found.test_split})"
    )


def by_resolution(found: Evaluation) -> Table:
    headings = ["resolution", "trained", "bytes", "windows", "accuracy", "macro F1", "latency"]
    rows: list[list[str | int]] = []
    for each in found.resolutions:
        rows.append([each.resolution, "yes" if each.trained else "no", round(each.window_bytes), *_timed(each)])
        if each.without_skipping:
            rows.append(["  without skipping", "", "", "", *_timed(each.without_skipping)[1:]])
    return Table("By resolution", headings, rows)


def by_class(found: Evaluation) -> Table:
    rows: list[list[str | int]] = [
        [
            label,
            own.test_windows,
            f"{own.precision:.1%}",
            f"{own.recall:.1%}",
            f"{own.f1:.3f}",
            *(f"{each.per_class[label].f1:.3f}" if label in each.per_class else "" for each in found.resolutions),
        ]
        for label, own in found.per_class.items()
    ]
    return Table("By class", ["label", "windows", "precision", "recall", "F1", *_at("F1", found)], rows)


def by_subject(found: Evaluation) -> Table:
    rows: list[list[str | int]] = [
        [name, *_scored(own)]
        + [f"{each.per_subject[name].accuracy:.1%}" if name in each.per_subject else "" for each in found.resolutions]
        for name, own in found.per_subject.items()
    ]
    return Table("By subject", ["subject", "windows", "accuracy", "macro F1", *_at("accuracy", found)], rows)


def by_fold(folds: Sequence[Fold]) -> Table:
    accuracies = [fold.accuracy for fold in folds]
    title = (
        f"Cross-validation: accuracy {statistics.mean(accuracies):.1%}, "
        f"with a standard deviation of {100 * statistics.stdev(accuracies):.1f} points"
    )
    rows: list[list[str | int]] = [[fold.test_split, *_scored(fold)] for fold in folds]
    return Table(title, ["held out", "windows", "accuracy", "macro F1"], rows)


def _at(figure: str, found: Evaluation) -> list[str]:
    methods = [each.resolution.partition("@")[0] for each in found.resolutions]
    names = methods if len(set(methods)) == len(methods) else [each.resolution for each in found.resolutions]
    return [f"{figure} at {name}" for name in names]


def _scored(score: Score) -> list[str | int]:
    return [score.test_windows, f"{score.accuracy:.1%}", f"{score.macro_f1:.3f}"]


def _timed(score: Timed) -> list[str | int]:
    return [*_scored(score), f"{score.latency_ms:.2f} ms"]
