"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradient's covariance."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETA_1, _BETA_2 = 0.9, 0.99
_BASIS_UPDATE_INTERVAL = 20
_MAX_PRECONDITIONED_DIM = 128  # The eigendecomposition of a longer axis would cost more than the rest of a step.


class Soap(torch.optim.Optimizer):
    """For convolution and linear weights, with one basis each for outputs, kernel positions and inputs.

    Each update has a norm of `lr` times the weight's norm. The weight is then rescaled to its previous norm.
    """

    def __init__(self, param_groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(param_groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    gradient = weight.grad.movedim(1, -1)
                    direction = _compute_direction(
                        gradient.reshape(len(weight), -1, weight.shape[1]), self.state[weight]
                    )
                    direction = direction.view(gradient.shape).movedim(-1, 1)
                    norm = weight.norm()
                    weight.addcmul_(direction, norm / (direction.norm() + 1e-20), value=-group["lr"])
                    weight.mul_(norm / (weight.norm() + 1e-20))


def _compute_direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step_count=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        sizes = [size if size <= _MAX_PRECONDITIONED_DIM else 0 for size in gradient.shape]
        state["covariances"] = [gradient.new_zeros(size, size) for size in sizes]
    for axis, covariance in enumerate(state["covariances"]):
        if len(covariance):
            unfolded = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(unfolded, unfolded.T, beta=_BETA_2, alpha=1 - _BETA_2)
    if state["step_count"] % _BASIS_UPDATE_INTERVAL == 0 or state["step_count"] in (2, 5, 10):
        # eigh sorts by eigenvalue, so each element of exp_avg_sq keeps its rank in the spectrum.
        # It raises on NaN, and the trainer reports a non-finite loss with a clearer message.
        matrices = (covariance.double().nan_to_num(0, 0, 0) for covariance in state["covariances"])
        state["bases"] = [torch.linalg.eigh(matrix).eigenvectors.float() for matrix in matrices]
    state["step_count"] += 1
    state["exp_avg"].lerp_(gradient, 1 - _BETA_1)
    rotated_gradient, rotated_average = _change_basis(torch.stack([gradient, state["exp_avg"]]), state["bases"])
    state["exp_avg_sq"].lerp_(rotated_gradient.square(), 1 - _BETA_2)
    # The epsilon keeps rounding noise, in directions with no gradient, from being amplified to a full step.
    scale = (state["exp_avg_sq"] + 1e-8 * state["exp_avg_sq"].mean() + 1e-30).rsqrt()
    return _change_basis((rotated_average * scale)[None], [basis.T for basis in state["bases"]])[0]


def _change_basis(tensors: Tensor, bases: list[Tensor]) -> Tensor:
    """Change the basis of `tensors`, of shape (N, outputs, positions, inputs). An empty basis is the identity."""
    output_basis, position_basis, input_basis = bases
    rotated = tensors @ input_basis if len(input_basis) > 1 else tensors
    rotated = position_basis.T @ rotated if len(position_basis) > 1 else rotated
    return (output_basis.T @ rotated.flatten(2)).view(tensors.shape) if len(output_basis) else rotated
