"""A loss along the line from a window's low resolution to its high one."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixres_shared.errors import MixresError


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """In double precision, as a sure model's loss would round to zero."""
    return nn.functional.cross_entropy(logits.double(), targets, reduction="none")


@torch.inference_mode(False)
@torch.enable_grad()
def expand(losses_of: Callable[[Tensor], Tensor], high: Tensor, low: Tensor) -> NDArray[np.float64]:
    """[4, *losses' shape]: the loss at `high`, and at `low` with its first and second derivative towards `high`.

    The inputs' first axes are those of the losses, and each loss depends on its own input alone.
    """
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        at_high = losses_of(high.clone()).detach()  # a tensor from inference mode would be refused
        if not at_high.dim() or at_high.shape != high.shape[: at_high.dim()]:
            raise MixresError(f"The loss must give one value for each window, not the shape {list(at_high.shape)}.")
        way = high.new_zeros(at_high.shape, requires_grad=True)
        at_low = losses_of(low + way.view(*way.shape, *[1] * (high.dim() - way.dim())) * (high - low))
        if not at_low.requires_grad:
            raise MixresError("The loss has no derivative by the window. Does the model or the loss detach it?")
        slope = _derivative(at_low, way)
        terms = (at_high, at_low, slope, _derivative(slope, way))
    return np.stack([each.detach().double().cpu().numpy() for each in terms])


def expand_model(
    model: nn.Module,
    high: Tensor,
    low: Tensor,
    targets: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
) -> NDArray[np.float64]:
    """In evaluation mode, where windows do not affect each other."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        return expand(lambda batch: loss(model(batch), targets.clone()), high, low)
    finally:
        for module, mode in modes.items():
            module.training = mode


def _derivative(values: Tensor, way: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(way)
    return torch.autograd.grad(values.sum(), way, create_graph=True, materialize_grads=True)[0]
