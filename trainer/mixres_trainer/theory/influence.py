"""A window's influence at two resolutions, and the paper's bounds on their ratio and difference.

Influence is the divergence KL(p(θ | X) ‖ p(θ | X and the window)), in nats. It follows from the window's loss under
draws of θ. The bounds need the gradient g only along the residual, as ‖x_r‖² in the norm of Cov[g] is Var[gᵀx_r].
So no covariance matrix is formed, and the cost does not grow with the window's size.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax, logsumexp
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixres_shared.errors import MixresError

Values = NDArray[np.float64]
Flags = NDArray[np.bool_]

_ROUNDING = 1e-9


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


@dataclass(frozen=True)
class Influence:
    """Each field has one entry a window. A ratio of 0 to 0 is 1, and of anything else to 0, infinite."""

    high: Values
    """Exact, by Proposition 3."""
    low: Values
    high_variance: Values
    """Of the loss. Half of it approximates the influence."""
    low_variance: Values
    residual_norm: Values
    """‖x_r‖ in the norm of the gradient's covariance."""
    ratio_lower: Values
    """Proposition 5."""
    ratio_upper: Values
    difference_lower: Values
    """Proposition 6."""
    difference_upper: Values
    tight_ratio_lower: Values
    """Corollary 7, which claims it only where `ratio_condition` is true."""
    tight_difference_lower: Values
    ratio_condition: Flags
    difference_condition: Flags
    second_order_lower: Values
    """Appendix B's bounds on the ratio. The lower one may be negative."""
    second_order_upper: Values

    @property
    def ratio(self) -> Values:
        return quotient(self.high, self.low)

    @property
    def difference(self) -> Values:
        return self.high - self.low

    @property
    def variance_ratio(self) -> Values:
        """Proposition 4's approximation of `ratio`."""
        return quotient(self.high_variance, self.low_variance)

    @classmethod
    def from_models(
        cls,
        models: Iterable[nn.Module],
        high: Tensor,
        low: Tensor,
        targets: Tensor,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    ) -> Self:
        """`models` are draws that have not trained on these windows. `low` is already enlarged to `high`'s shape.

        `loss` takes outputs and targets, and gives each window's negative log-likelihood.
        """
        if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
            raise MixresError("Influence needs a list of models, trained from different seeds, and not one.")
        if not all(isinstance(each, Tensor) for each in (high, low, targets)):
            raise MixresError("high, low and targets must be torch tensors.")
        if high.shape != low.shape or len(targets) != len(high):
            raise MixresError(
                f"high and low need one shape, and a target a window, not {list(high.shape)}, {list(low.shape)} "
                f"and {len(targets)} targets. Enlarge low first."
            )
        terms = [expand_model(model, high, low, targets, loss) for model in models]
        return cls.from_losses(*np.stack(terms, axis=1) if terms else np.empty((4, 0, 0)))

    @classmethod
    def from_losses(cls, high: ArrayLike, low: ArrayLike, slope: ArrayLike, curvature: ArrayLike) -> Self:
        """Each is [draws, windows]: the loss at both resolutions, then gᵀx_r and x_rᵀHx_r at the low one."""
        high, low, slope, curvature = _checked(high, low, slope, curvature)
        spread, norm, bend = low.std(0), slope.std(0), curvature.std(0) / 2
        # Weights in proportion to exp(−loss) turn the draws into those of a model that has the low window too.
        log_weights = log_softmax(-low, axis=0)
        tilted_mean = (np.exp(log_weights) * slope).sum(0)
        with np.errstate(divide="ignore", over="ignore"):
            log_norm = logsumexp(log_weights + 2 * np.log(np.abs(slope - tilted_mean)), axis=0) / 2
            moments = divergence(low) + divergence(-low)  # log(1 + ζ²) = log E[exp(loss)] + log E[exp(−loss)]
            log_zeta = (moments + np.log(-np.expm1(-moments))) / 2
            centre, reach = np.exp(2 * log_norm) / 2, np.exp(log_zeta + log_norm)
        variance = spread**2
        return cls(
            high=divergence(high),
            low=divergence(low),
            high_variance=high.std(0) ** 2,
            low_variance=variance,
            residual_norm=norm,
            ratio_lower=quotient((spread - norm) ** 2, variance),
            ratio_upper=quotient((spread + norm) ** 2, variance),
            difference_lower=centre - reach,
            difference_upper=centre + reach,
            tight_ratio_lower=quotient(variance + norm**2, variance),
            tight_difference_lower=centre,
            ratio_condition=(slope * low).mean(0) >= 0,
            # With those weights, Cov[gᵀx_r, exp(loss)] / E[exp(loss)] is the plain mean less the weighted one.
            difference_condition=(tilted_mean <= 0) | (spread == 0),
            second_order_lower=quotient((spread - norm) ** 2 + bend**2 - 2 * bend * (spread + norm), variance),
            second_order_upper=quotient((spread + norm + bend) ** 2, variance),
        )

    def shares(self) -> dict[str, float | None]:
        """How often the bounds hold, as they are approximate. Corollary 7's count only where their condition does."""
        flags = {
            "variance_ratio_in_bounds": _between(self.ratio_lower, self.variance_ratio, self.ratio_upper),
            "variance_ratio_in_second_order_bounds": _between(
                self.second_order_lower, self.variance_ratio, self.second_order_upper
            ),
            "ratio_in_bounds": _between(self.ratio_lower, self.ratio, self.ratio_upper),
            "difference_in_bounds": _between(self.difference_lower, self.difference, self.difference_upper),
            "ratio_condition": self.ratio_condition,
            "ratio_above_tight_bound": _at_most(self.tight_ratio_lower, self.ratio)[self.ratio_condition],
            "difference_condition": self.difference_condition,
            "difference_above_tight_bound": _at_most(self.tight_difference_lower, self.difference)[
                self.difference_condition
            ],
        }
        return {name: float(each.mean()) if len(each) else None for name, each in flags.items()}


def joined(parts: Sequence[Influence]) -> Influence:
    """The windows of all, one part after another."""
    return Influence(
        **{each.name: np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Influence)}
    )


def divergence(losses: Values) -> Values:
    """log E[exp(−loss)] + E[loss], over the first axis."""
    centred = losses - losses.mean(0)
    # Near zero the two terms would cancel, so there the sum is taken of exp(−d) − 1 + d, which is never negative.
    near = centred.clip(-1, 1)
    excess = np.where(np.abs(near) < 1e-4, near**2 / 2 * (1 - near / 3), np.expm1(-near) + near)
    far = logsumexp(-centred, axis=0) - np.log(len(losses))
    return np.asarray(np.where((near == centred).all(0), np.log1p(excess.mean(0)), far))


def quotient(above: ArrayLike, below: ArrayLike) -> Values:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(np.equal(above, below), 1.0, np.divide(above, below))


def _checked(*given: ArrayLike) -> list[Values]:
    """Centred, as only their spread counts; exactly so where all draws agree."""
    arrays = [np.asarray(each, np.float64) for each in given]
    if len(shapes := {each.shape for each in arrays}) > 1 or arrays[0].ndim != 2:
        raise MixresError(f"Losses and their derivatives are all [draws, windows], not {sorted(map(list, shapes))}.")
    if len(arrays[0]) < 2:
        raise MixresError(f"Influence needs two draws of the model or more, not {len(arrays[0])}.")
    if not all(np.isfinite(each).all() for each in arrays):
        raise MixresError("A loss or a derivative is not finite. Has a model diverged?")
    return [(shifted := each - each[0]) - shifted.mean(0) for each in arrays]


def _at_most(smaller: Values, larger: Values) -> Flags:
    return np.asarray((smaller <= larger) | np.isclose(smaller, larger, rtol=_ROUNDING, atol=0))


def _between(lower: Values, values: Values, upper: Values) -> Flags:
    return _at_most(lower, values) & _at_most(values, upper)
