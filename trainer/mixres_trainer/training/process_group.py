"""The processes of one fit: one, or those that torchrun has started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from mixres_shared.errors import MixresError

_Result = TypeVar("_Result")
_PATIENCE = timedelta(hours=6)
"""The others wait while the leader loads, exports and tests."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    device: str = "cpu"

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder."""
        return self.rank == 0

    def follow(self, work: Callable[[], _Result]) -> _Result:
        """The leader does the work. All get its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except MixresError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, 0, device=torch.device("cpu"))
        if isinstance(outcome[0], MixresError):
            raise outcome[0]
        result: _Result = outcome[0]
        return result

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all processes, on the CPU."""
        values = values.cpu()
        if self.size > 1:
            distributed.all_reduce(values)
        return values


@contextmanager
def joined() -> Iterator[ProcessGroup]:
    """Uses the program's own process group, if it has made one."""
    device = "cpu"
    if torch.cuda.is_available():
        number = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if number >= torch.cuda.device_count():
            raise MixresError(f"This machine has {torch.cuda.device_count()} GPUs. Start one process for each.")
        torch.cuda.set_device(device := f"cuda:{number}")
    is_ours = not distributed.is_initialized() and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_ours:
        distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=_PATIENCE)
    try:
        if distributed.is_initialized():
            yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
        else:
            yield ProcessGroup(device=device)
    finally:
        if is_ours:
            distributed.destroy_process_group()
