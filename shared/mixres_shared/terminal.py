"""Progress on standard error: a bar on a terminal, and elsewhere one line when a long job ends."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mixres_shared.command_line import console

_Item = TypeVar("_Item")


@contextmanager
def progress_bar(title: str, total: int, *, hidden: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Gives a function that takes how much is done, and a note to show beside the bar."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    progress = Progress(*columns, console=console(stderr=True), refresh_per_second=4, redirect_stdout=False)
    task = progress.add_task(title, total=total, note="")
    began, on_terminal = time.monotonic(), progress.console.is_terminal and not hidden
    if on_terminal:
        progress.start()
    try:
        yield lambda done, note: progress.update(task, completed=done, note=note)
    finally:
        if on_terminal:
            progress.stop()
    if not on_terminal and not hidden and time.monotonic() - began > 1:
        progress.console.print(progress)


def track(items: Sequence[_Item], title: str) -> Iterator[_Item]:
    if items:
        with progress_bar(title, len(items)) as update:
            for done, item in enumerate(items, start=1):
                yield item
                update(done, "")
