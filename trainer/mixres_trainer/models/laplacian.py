"""The Laplacian residual: one level of an ARRN."""

import copy

import torch
from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_trainer.models.base import Size, convolution
from mixres_trainer.models.resize import along_axes, cosine_matrix


class LaplacianResidual(nn.Module):
    """From [batch, width, *size] to [batch, next_width, *next_size]. `block` sees only what the smaller size loses.

    So on an input that has no such detail, the level is only its projection, and can be skipped. That takes a
    block that keeps its input's shape, and answers zeros with a constant: pad by replication, never with zeros.
    """

    def __init__(
        self, block: nn.Module, width: int, size: Size, next_width: int, next_size: Size, *, pieces: int = 1
    ) -> None:
        super().__init__()
        _check_block(block, width, size)
        self.block, self.pieces = block, pieces
        self.project = convolution(size)(width, next_width, 1, bias=False)
        nn.init.kaiming_normal_(self.project.weight, nonlinearity="linear")
        self.down, self.up = _Matrices(size, next_size, pieces), _Matrices(next_size, size, pieces)

    def forward(self, batch: Tensor, gate: Tensor | None = None) -> Tensor:
        """`gate` is false for each sample whose detail is dropped."""
        low = self.down(batch)
        detail = batch - self.up(low)
        if gate is not None:
            detail = detail * gate.view(-1, *[1] * (batch.dim() - 1))
        found = self.down(self.block(detail))  # resampling keeps the mean, which is cheaper to take off after it
        projected: Tensor = self.project(low + found - found.mean(list(range(2, batch.dim())), keepdim=True))
        return projected


class _Matrices(nn.Module):
    """`resample` between two fixed sizes."""

    def __init__(self, size: Size, new_size: Size, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces
        for axis, (old, new) in enumerate(zip(size, new_size, strict=True)):
            self.register_buffer(f"axis{axis}", cosine_matrix(old // pieces, new // pieces).clone(), persistent=False)

    def forward(self, batch: Tensor) -> Tensor:
        return along_axes(batch, list(self.buffers()), self.pieces)


@torch.no_grad()
def _check_block(block: nn.Module, width: int, size: Size) -> None:
    if torch.get_default_device().type == "meta":
        return
    trial, zeros = copy.deepcopy(block).to("cpu", torch.float32).eval(), torch.zeros(1, width, *size)
    for parameter in trial.parameters():
        if parameter.dim() == 1:  # biases often start at zero, which would hide the padding until they have learned
            parameter.add_(0.1)
    answer = trial(zeros)
    if answer.shape != zeros.shape:
        raise MixresError(f"A block must keep its input's shape, {list(zeros.shape)}, not give {list(answer.shape)}.")
    answer = answer.flatten(2)
    if (answer - answer[..., :1]).abs().max() > 1e-3 * answer.abs().max():
        raise MixresError(
            "A block must answer zeros with a constant, or skipping it would change the result. "
            "Give its convolutions padding_mode='replicate'."
        )
