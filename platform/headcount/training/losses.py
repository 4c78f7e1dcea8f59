"""Targets and losses. A loss maps `predicted` and `target`, each (crops, 1, rows, columns), to shape (crops,)."""

from collections.abc import Callable
from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor

from headcount.errors import SettingsError

Loss = Callable[[Tensor, Tensor], Tensor]
_MAP_DIMS = (1, 2, 3)
_EPSILON = 1e-8
_COUNT_OFFSET = 5


def compute_poisson_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Half the Poisson deviance of each cell, plus half the absolute error of blocks of 8×8 and of 32×32 cells."""
    log_predicted = torch.log(predicted.clamp(min=0) + _EPSILON)
    loss = (predicted.abs() - target + torch.xlogy(target, target) - target * log_predicted).sum(_MAP_DIMS)
    for block_size in (8, 32):
        block_errors = F.avg_pool2d(predicted - target, block_size, ceil_mode=True, divisor_override=1)
        loss = loss + 0.5 * block_errors.abs().sum(_MAP_DIMS)
    return loss


def compute_squared_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """The MCNN paper's loss: half the squared distance between the maps."""
    return 0.5 * (predicted - target).square().sum(_MAP_DIMS)


def compute_count_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """MCNN-CCR's loss: half the squared error of the total count."""
    return 0.5 * (predicted - target).sum(_MAP_DIMS).square()


def compute_distillation_loss(predicted: Tensor, teacher_density: Tensor) -> Tensor:
    """The Poisson loss, mostly on blurred maps, so that a peak one cell from the teacher's costs little."""
    blurred, blurred_teacher = (F.avg_pool2d(density, 3, 1, 1) for density in (predicted, teacher_density))
    return 0.7 * compute_poisson_loss(blurred, blurred_teacher) + 0.3 * compute_poisson_loss(predicted, teacher_density)


def resolve_loss(name: str) -> Loss:
    """Return a bundled loss, or import "package.module:name", which is a function or a class with no arguments."""
    bundled = {"poisson": compute_poisson_loss, "squared": compute_squared_loss, "count": compute_count_loss}
    if name in bundled:
        return bundled[name]
    try:
        imported = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import the loss {name!r}: {error}") from error
    loss: Loss = imported() if isinstance(imported, type) else imported
    return loss


@torch.no_grad()
def render_target(heads: Tensor, size_hw: torch.Size, stride: int, predicted: Tensor | None = None) -> Tensor:
    """Render a batch's heads as density maps of `size_hw` cells, each head a Gaussian inside its region.

    With `predicted`, the Gaussian is a prior on the head's position, and the posterior is rendered instead. The Poisson
    loss on that target has the gradient of the likelihood with each position marginalized out.
    """
    prior_y, prior_x = (_integrate_over_cells(heads, axis, size_hw[1 - axis], stride) for axis in (1, 0))
    weights = heads[..., 3:4]
    if predicted is None:
        return ((prior_y * weights).mT @ prior_x)[:, None]
    intensity = predicted[:, 0].clamp(min=0) + _EPSILON
    evidence = ((prior_y @ intensity) * prior_x).sum(-1, keepdim=True)
    return (intensity * ((prior_y * (weights / (evidence + 1e-20))).mT @ prior_x))[:, None]


def compute_count_weights(predicted: Tensor, target: Tensor, exponent: float) -> Tensor:
    """Return (count + 5) ** -exponent for each crop, so that dense crops do not dominate the gradient."""
    counts = (predicted.detach().abs() + target).sum(_MAP_DIMS) / 2
    return torch.pow(counts + _COUNT_OFFSET, -exponent)


def _integrate_over_cells(heads: Tensor, axis: int, cell_count: int, stride: int) -> Tensor:
    """Return each head's normalized mass along x (axis 0) or y (axis 1), of shape (crops, heads, cells)."""
    mean, sigma, low, high = (heads[..., index, None] for index in (axis, 2, 4 + axis, 6 + axis))
    edges = torch.arange(cell_count + 1, device=heads.device) * float(stride)
    cumulative = torch.erf((edges.clamp(low, high) - mean) / (sigma * 2**0.5))
    return cumulative.diff().clamp(min=0) / (cumulative[..., -1:] - cumulative[..., :1] + 1e-20)
