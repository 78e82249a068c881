"""All that a fit needs to go on from a step."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_trainer.training.weights import pack, restore, unpack


@dataclass(frozen=True)
class Checkpoint:
    """Nothing random is in it: each group of steps seeds itself."""

    path: Path
    tensors: dict[str, Tensor]
    facts: dict[str, Any]

    @classmethod
    def of(cls, path: Path, model: nn.Module, optimiser: torch.optim.Optimizer, facts: dict[str, Any]) -> Self:
        tensors = {f"model/{name}": each for name, each in model.state_dict().items()}
        for number, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{number}/{name}": each for name, each in state.items()}
        return cls(path, tensors, facts)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        tensors = unpack(path)
        if "facts" not in tensors:
            raise MixresError(f"{path} is no checkpoint. Remove its run and fit again.")
        return cls(path, tensors, json.loads(tensors.pop("facts").numpy().tobytes()))

    def write(self) -> None:
        facts = torch.frombuffer(bytearray(json.dumps(self.facts).encode()), dtype=torch.uint8)
        write_atomically(self.path, pack(self.tensors | {"facts": facts}))

    def restore(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        weights: dict[str, Tensor] = {}
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            part, _, name = key.partition("/")
            if part == "model":
                weights[name] = tensor
            else:
                number, _, name = name.partition("/")
                state.setdefault(int(number), {})[name] = tensor
        restore(model, weights, self.path)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
