"""A model's scores as tables, which the terminal and the report both show."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mixres_shared.terminal import print_table, printable
from mixres_trainer.evaluation.metrics import Evaluation, Fold, Score, TimedBreakdown


class Table(NamedTuple):
    """A table for people to read. Integer cells are aligned as numbers, and all others are formatted already."""

    title: str
    headings: list[str]
    rows: list[list[str | int]]


def show(tables: Iterable[Table], lines: Iterable[str]) -> None:
    """Print tables on standard output, and then lines of text."""
    for table in tables:
        print_table(table.headings, table.rows, title=table.title)
    for line in lines:
        print(printable(line))


def headline(scores: Evaluation) -> str:
    """Return one line with the accuracy, the macro F1 and what they were measured on."""
    return (
        f"Accuracy {scores.accuracy:.1%} and macro F1 {scores.macro_f1:.3f} "
        f"on {scores.test_windows:,} held-out windows ({scores.test_split})"
    )


def by_resolution(scores: Evaluation) -> Table:
    """Return a table of the bytes, the scores and the latency at each resolution."""
    headings = ["resolution", "trained", "bytes", "windows", "accuracy", "macro F1", "latency"]
    rows: list[list[str | int]] = []
    for each in scores.resolutions:
        rows.append([each.resolution, "yes" if each.trained else "no", round(each.window_bytes), *_timed_cells(each)])
        if each.without_skipping:
            rows.append(["  without skipping", "", "", "", *_timed_cells(each.without_skipping)[1:]])
    return Table("By resolution", headings, rows)


def by_class(scores: Evaluation) -> Table:
    """Return a table of each label's precision, recall and F1, and of its F1 at each resolution."""
    rows: list[list[str | int]] = [
        [
            label,
            score.test_windows,
            f"{score.precision:.1%}",
            f"{score.recall:.1%}",
            f"{score.f1:.3f}",
            *(f"{each.per_class[label].f1:.3f}" if label in each.per_class else "" for each in scores.resolutions),
        ]
        for label, score in scores.per_class.items()
    ]
    return Table(
        "By class", ["label", "windows", "precision", "recall", "F1", *_headings_by_resolution("F1", scores)], rows
    )


def by_subject(scores: Evaluation) -> Table:
    """Return a table of each subject's scores, and of their accuracy at each resolution."""
    rows: list[list[str | int]] = [
        [name, *_score_cells(score)]
        + [f"{each.per_subject[name].accuracy:.1%}" if name in each.per_subject else "" for each in scores.resolutions]
        for name, score in scores.per_subject.items()
    ]
    return Table(
        "By subject", ["subject", "windows", "accuracy", "macro F1", *_headings_by_resolution("accuracy", scores)], rows
    )


def by_fold(folds: Sequence[Fold]) -> Table:
    """Return a table of each fold's scores, with the mean accuracy and its spread in the title."""
    accuracies = [fold.accuracy for fold in folds]
    title = (
        f"Cross-validation: accuracy {statistics.mean(accuracies):.1%}, "
        f"with a standard deviation of {100 * statistics.stdev(accuracies):.1f} points"
    )
    rows: list[list[str | int]] = [[fold.test_split, *_score_cells(fold)] for fold in folds]
    return Table(title, ["held out", "windows", "accuracy", "macro F1"], rows)


def _headings_by_resolution(figure: str, scores: Evaluation) -> list[str]:
    """Return a heading for each resolution, leaving out the quantisers if the methods tell them apart."""
    methods = [each.resolution.partition("@")[0] for each in scores.resolutions]
    names = methods if len(set(methods)) == len(methods) else [each.resolution for each in scores.resolutions]
    return [f"{figure} at {name}" for name in names]


def _score_cells(score: Score) -> list[str | int]:
    return [score.test_windows, f"{score.accuracy:.1%}", f"{score.macro_f1:.3f}"]


def _timed_cells(score: TimedBreakdown) -> list[str | int]:
    return [*_score_cells(score), f"{score.latency_ms:.2f} ms"]
