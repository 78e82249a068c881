"""Work spread over the cores. On small models, a process for each core is far quicker than threads."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

import joblib
import torch

from mixres_shared.command_line import follow_parent
from mixres_shared.terminal import progress_bar

_Result = TypeVar("_Result")
_MOST_WORKERS = 8
"""Each holds its own torch, which takes half a gigabyte."""


def side_by_side(works: Iterable[Callable[[], _Result]], count: int, title: str) -> Iterator[_Result]:
    """Their results, in order. Each has one thread, so results do not depend on the number of cores.

    OMP_NUM_THREADS limits the processes. With a GPU, the works take turns on it.
    """
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    most = 1 if torch.cuda.is_available() else max(1, int(allowed)) if allowed.isdecimal() else _MOST_WORKERS
    warnings.filterwarnings("ignore", "A worker stopped while")  # joblib replaces one that has grown, and loses nothing
    pool = joblib.Parallel(min(most, joblib.cpu_count()), return_as="generator", batch_size=1)
    with progress_bar(title, count) as update:
        for done, result in enumerate(pool(joblib.delayed(_do)(work, os.getpid()) for work in works), start=1):
            update(done, "")
            yield result


def _do(work: Callable[[], _Result], owner: int) -> _Result:
    if os.getpid() != owner:
        _follow(owner)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[0] if torch.cuda.is_available() else []):
            return work()
    finally:
        torch.set_num_threads(threads)


@cache
def _follow(owner: int) -> None:
    follow_parent(owner)
