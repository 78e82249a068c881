"""Weights on disk, and the checkpoint from which a stopped fit resumes. Both are NumPy archives, which hold no code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_trainer.data import archives


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    """Return named tensors as the bytes of a NumPy archive."""
    return archives.pack({name: each.detach().cpu().numpy() for name, each in tensors.items()})


def unpack(path: Path) -> dict[str, Tensor]:
    """Read the named tensors of an archive that `pack` made, on the CPU."""
    return {name: torch.from_numpy(each) for name, each in archives.unpack(path).items()}


def restore(model: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Load weights into a model. `origin` is the file that they came from, for the error message.

    Unlike `load_state_dict`, this changes nothing unless every tensor fits, and names the first that does not.
    """
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        found, wanted = (list(each[name].shape) if name in each else "nothing" for each in (weights, own))
        if found != wanted:
            raise MixresError(f"{origin} does not match the model: for {name} it has {found}, not {wanted}.")
    model.load_state_dict(weights)


@dataclass(frozen=True)
class Checkpoint:
    """The state of a model and its optimiser part way through training, and the file that holds it.

    It needs no random state, as each group of steps seeds itself.
    """

    path: Path
    tensors: dict[str, Tensor]
    """The tensors, under the keys "model/NAME" and "optimiser/PARAMETER NUMBER/NAME"."""
    facts: dict[str, Any]
    """Whatever else the training loop needs to resume, such as the step. It is stored as JSON."""

    @classmethod
    def of(cls, path: Path, model: nn.Module, optimiser: torch.optim.Optimizer, facts: dict[str, Any]) -> Self:
        """Gather the present state, without copying the tensors or writing the file."""
        tensors = {f"model/{name}": each for name, each in model.state_dict().items()}
        for number, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{number}/{name}": each for name, each in state.items()}
        return cls(path, tensors, facts)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the checkpoint at `path`, or None if there is no such file."""
        if not path.exists():
            return None
        tensors = unpack(path)
        if "facts" not in tensors:
            raise MixresError(f"{path} is no checkpoint. Remove its run and fit again.")
        return cls(path, tensors, json.loads(tensors.pop("facts").numpy().tobytes()))

    def write(self) -> None:
        """Replace the file atomically, so that a kill leaves either the old checkpoint or the new one."""
        facts = torch.frombuffer(bytearray(json.dumps(self.facts).encode()), dtype=torch.uint8)
        write_atomically(self.path, pack(self.tensors | {"facts": facts}))

    def restore(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Put the stored state into a model and its optimiser."""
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
