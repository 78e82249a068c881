"""Tensors on disk, as NumPy archives, which hold no code."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mixres_shared.errors import MixresError


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **{name: each.detach().cpu().numpy() for name, each in tensors.items()})
    return file.getvalue()


def unpack(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: torch.from_numpy(archive[name]) for name in archive.files}
    except FileNotFoundError:
        raise MixresError(f"{path} is missing. Restore it, or fit again.") from None
    except (EOFError, ValueError, TypeError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        raise MixresError(f"{path} is damaged. Restore it, or remove its run and fit again.") from None


def restore(model: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Unlike torch's own, it changes nothing unless all fits, and names the first thing that does not."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        found, wanted = (list(each[name].shape) if name in each else "nothing" for each in (weights, own))
        if found != wanted:
            raise MixresError(f"{origin} does not match the model: for {name} it has {found}, not {wanted}.")
    model.load_state_dict(weights)
