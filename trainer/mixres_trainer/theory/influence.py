"""A window's influence at two resolutions, and the bounds of Frehr et al. on their ratio and difference.

Influence is KL(p(θ | X) ‖ p(θ | X and the window)), in nats: how far the window moves the distribution of a model's
parameters θ. It follows from the window's loss under draws of θ. The window at high resolution is the one at low
resolution plus a residual, x_r, and g and H are the loss's gradient and Hessian by the window, at low resolution.

The bounds need g only along the residual, as ‖x_r‖² in the norm of Cov[g] is Var[gᵀx_r]. So no covariance matrix is
formed, and memory does not grow with the square of the window's size.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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
Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps a model's outputs and the targets to each window's negative log-likelihood, [windows]."""

_ROUNDING = 1e-9


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each window's cross-entropy in double precision, as a confident model's would round to zero in single."""
    return nn.functional.cross_entropy(logits.double(), targets, reduction="none")


@torch.inference_mode(False)
@torch.enable_grad()
def expand(losses_of: Callable[[Tensor], Tensor], high: Tensor, low: Tensor) -> Values:
    """Return the terms of the loss's Taylor expansion about `low`, as an array [4, *the losses' shape].

    They are the loss at `high`, the loss at `low`, and the derivatives gᵀx_r and x_rᵀHx_r, where x_r = high − low. The
    inputs' first axes must be those of the losses, and each loss must depend on its own input alone.
    """
    with sdpa_kernel(SDPBackend.MATH):  # the other attention kernels have no second derivative
        at_high = losses_of(high.clone()).detach()  # a tensor from inference mode would be refused
        if not at_high.dim() or at_high.shape != high.shape[: at_high.dim()]:
            raise MixresError(f"The loss must give one value for each window, not the shape {list(at_high.shape)}.")
        step = high.new_zeros(at_high.shape, requires_grad=True)
        at_low = losses_of(low + step.view(*step.shape, *[1] * (high.dim() - step.dim())) * (high - low))
        if not at_low.requires_grad:
            raise MixresError("The loss has no derivative by the window. Does the model or the loss detach it?")
        slope = _derivative(at_low, step)
        terms = (at_high, at_low, slope, _derivative(slope, step))
    return np.stack([each.detach().double().cpu().numpy() for each in terms])


def expand_model(model: nn.Module, high: Tensor, low: Tensor, targets: Tensor, loss: Loss = cross_entropy) -> Values:
    """Return `expand`'s terms for one model, [4, windows], in evaluation mode, where windows are independent."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        return expand(lambda batch: loss(model(batch), targets.clone()), high, low)
    finally:
        for module, mode in modes.items():
            module.training = mode


def _derivative(values: Tensor, step: Tensor) -> Tensor:
    """Return each value's derivative by its own entry of `step`, in a form that can be differentiated again."""
    if not values.requires_grad:
        return torch.zeros_like(step)
    return torch.autograd.grad(values.sum(), step, create_graph=True, materialize_grads=True)[0]


@dataclass(frozen=True)
class Influence:
    """How far each window would move a model's parameters, at high and at low resolution, in nats.

    The figures and bounds are those of Frehr et al., "On What We Can Learn from Low-Resolution Data", section 4. Make
    one with `from_models` or `from_losses`. Each field is an array with one entry for each window. A ratio above 1
    means that the window teaches more at high resolution. A ratio of 0 to 0 is 1, and of anything else to 0 is
    infinite.

    >>> import torch
    >>> from mixres_trainer import CNN
    >>> models = [CNN(channels=1, size=(32,), classes=2) for _ in range(3)]  # in real use, trained ones
    >>> high = torch.randn(4, 1, 32)
    >>> low = torch.nn.functional.avg_pool1d(high, 4).repeat_interleave(4, dim=2)
    >>> targets = torch.tensor([0, 1, 0, 1])
    >>> Influence.from_models(models, high, low, targets).ratio.shape
    (4,)
    >>> Influence.from_models(models, high, high, targets).ratio
    array([1., 1., 1., 1.])
    """

    high: Values
    """The exact influence at high resolution, by Proposition 3."""
    low: Values
    """The exact influence at low resolution."""
    high_variance: Values
    """The loss's variance over the draws at high resolution. Half of it approximates the influence."""
    low_variance: Values
    """The loss's variance over the draws at low resolution."""
    residual_norm: Values
    """‖x_r‖, the residual's length in the norm of the gradient's covariance."""
    ratio_lower: Values
    """Proposition 5's lower bound on the ratio, (1 − ‖x_r‖ / √low_variance)². The upper one has a plus."""
    ratio_upper: Values
    difference_lower: Values
    """Proposition 6's lower bound on the difference, ‖x_r‖² / 2 − ζ‖x_r‖. The upper one has a plus.

    As in its proof, ζ is √Var / E of exp(loss), and all moments are under the posterior that has the low window too.
    """
    difference_upper: Values
    tight_ratio_lower: Values
    """Corollary 7's lower bound on the ratio, 1 + ‖x_r‖² / low_variance, claimed where `ratio_condition` is true."""
    tight_difference_lower: Values
    """Corollary 7's lower bound on the difference, which it claims where `difference_condition` is true."""
    ratio_condition: Flags
    """Whether Cov[gᵀx_r, loss] ≥ 0."""
    difference_condition: Flags
    """Whether Cov[gᵀx_r, exp(loss)] ≥ 0, under the posterior that has the low window too."""
    second_order_lower: Values
    """Appendix B's lower bound on the ratio, which allows for the loss's curvature. It may be negative."""
    second_order_upper: Values

    @property
    def ratio(self) -> Values:
        """The exact influence at high resolution over that at low resolution."""
        return quotient(self.high, self.low)

    @property
    def difference(self) -> Values:
        """The exact influence at high resolution less that at low resolution, in nats."""
        return self.high - self.low

    @property
    def variance_ratio(self) -> Values:
        """Proposition 4's approximation of `ratio`."""
        return quotient(self.high_variance, self.low_variance)

    @classmethod
    def from_models(
        cls, models: Iterable[nn.Module], high: Tensor, low: Tensor, targets: Tensor, *, loss: Loss = cross_entropy
    ) -> Self:
        """Measure influence with two or more models, trained from different seeds and without these windows.

        `high` and `low` are both [windows, channels, *size], so enlarge `low` first. `loss` takes a model's outputs and
        `targets`, and gives each window's negative log-likelihood.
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
        """Compute influence from four arrays of shape [draws, windows].

        `high` and `low` are the losses at the two resolutions. `slope` and `curvature` are the loss's first and second
        derivatives at the low window along its residual, gᵀx_r and x_rᵀHx_r.
        """
        high, low, slope, curvature = _centred(high, low, slope, curvature)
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
        """Return the share of the windows for which each bound holds, since the bounds are approximate.

        Corollary 7's are counted only where their condition holds, and are None if it holds nowhere.
        """
        is_above_tight_difference = _at_most(self.tight_difference_lower, self.difference)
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
            "difference_above_tight_bound": is_above_tight_difference[self.difference_condition],
        }
        return {name: float(each.mean()) if len(each) else None for name, each in flags.items()}


def concatenate(parts: Sequence[Influence]) -> Influence:
    """Return one `Influence` with the windows of all parts, in order."""
    return Influence(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def divergence(losses: Values) -> Values:
    """Return the influence, log E[exp(−loss)] + E[loss] (equation 21), from losses of shape [draws, windows]."""
    centred = losses - losses.mean(0)
    # Near zero the two terms would cancel, so there the sum is taken of exp(−d) − 1 + d, which is never negative.
    near = centred.clip(-1, 1)
    excess = np.where(np.abs(near) < 1e-4, near**2 / 2 * (1 - near / 3), np.expm1(-near) + near)
    far = logsumexp(-centred, axis=0) - np.log(len(losses))
    return np.asarray(np.where((near == centred).all(0), np.log1p(excess.mean(0)), far))


def quotient(above: ArrayLike, below: ArrayLike) -> Values:
    """Divide elementwise, taking 0 / 0 as 1 and anything else over 0 as infinite."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(np.equal(above, below), 1.0, np.divide(above, below))


def _centred(*given: ArrayLike) -> list[Values]:
    """Check arrays of [draws, windows], and remove each window's mean. Draws that all agree become exactly zero."""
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
