"""The module that a stage trains: a network's forward pass and its losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcount.errors import SettingsError
from headcount.training.dataloader import Batch
from headcount.training.losses import (
    compute_count_loss,
    compute_count_weights,
    compute_distillation_loss,
    render_target,
    resolve_loss,
)
from headcount.training.recipe import Recipe

_COUNT_LOSS_WEIGHT = 0.1
_Outputs = tuple[Tensor, Any]  # Density maps, and feature maps or None.


class TrainingObjective(nn.Module):
    """Maps a batch to one summed loss for each output channel of `network`. DDP wraps this module."""

    def __init__(
        self, network: nn.Module, teacher: nn.Module | None, recipe: Recipe, stride: int, *, bfloat16: bool
    ) -> None:
        super().__init__()
        self.network = network
        self.projection: nn.Conv2d | None = None  # From the student's features to the teacher's.
        self._recipe, self._stride, self._bfloat16 = recipe, stride, bfloat16
        self._compute_loss = resolve_loss(recipe.loss)
        if recipe.loss_switches and not hasattr(network, "predict_count"):
            raise SettingsError(f"loss_switches needs the method predict_count on {recipe.architecture}")
        self._teachers = [teacher] if teacher else []  # A list is not a submodule, so it stays out of checkpoints.
        self._teacher_cache: dict[int, _Outputs] = {}
        device = next(network.parameters()).device
        if teacher and recipe.distillation and recipe.distillation.feature_weight:
            self.projection = _build_projection(network, teacher, recipe.crops.size).to(device)
        self._run_network, self._run_teacher = self._predict, self._predict_teacher
        if recipe.compile and device.type == "cuda":
            self._run_network = torch.compile(self._predict, dynamic=False)
            self._run_teacher = torch.compile(self._predict_teacher, dynamic=False)

    def forward(self, batch: Batch, step: int, is_count_phase: bool = False) -> Tensor:
        if is_count_phase:
            return self._compute_count_head_loss(batch)
        with torch.autocast(batch.pixels.device.type, torch.bfloat16, enabled=self._bfloat16):
            densities, features = self._run_network(batch.pixels)
            teacher_count = len(batch.teacher_pixels)
            teacher_outputs = self._get_teacher_outputs(batch.teacher_pixels, step) if teacher_count else None
        is_posterior = self._recipe.target == "posterior"
        losses, target = [], None
        for density in densities.float().split(1, dim=1):
            if target is None or is_posterior:
                target = render_target(batch.heads, density.shape[2:], self._stride, density if is_posterior else None)
            masked = density * batch.mask, target * batch.mask
            loss = self._compute_loss(*masked) * compute_count_weights(*masked, self._recipe.count_exponent)
            if teacher_outputs and (distillation := self._recipe.distillation):
                pair = density[:teacher_count], teacher_outputs[0].float()
                distilled = compute_distillation_loss(*pair) * compute_count_weights(*pair, self._recipe.count_exponent)
                if features is not None:
                    feature_loss = _compute_feature_loss(features[:teacher_count], teacher_outputs[1])
                    distilled = distilled + distillation.feature_weight * feature_loss
                loss = torch.cat([distillation.label_weight * loss[:teacher_count] + distilled, loss[teacher_count:]])
            losses.append((loss * batch.weight).sum())
        return torch.stack(losses)

    @torch.no_grad()
    def _get_teacher_outputs(self, pixels: Tensor, step: int) -> _Outputs:
        if not (self._recipe.distillation and self._recipe.distillation.repeat_steps):
            return self._run_teacher(pixels)
        teacher_step = self._recipe.get_teacher_step(step)
        if teacher_step not in self._teacher_cache:
            density, features = self._run_teacher(pixels)
            self._teacher_cache[teacher_step] = density, None if features is None else features.bfloat16()
        return self._teacher_cache[teacher_step]

    def _compute_count_head_loss(self, batch: Batch) -> Tensor:
        with torch.autocast(batch.pixels.device.type, torch.bfloat16, enabled=self._bfloat16):
            counts = self.network.predict_count(self._to_rgb(batch.pixels))  # type: ignore[operator]
        targets = render_target(batch.heads, batch.mask.shape[2:], self._stride).sum((2, 3), keepdim=True)
        is_fully_labelled = batch.mask.amin((1, 2, 3)) > 0.99
        losses = _COUNT_LOSS_WEIGHT * compute_count_loss(counts, targets) * batch.weight * is_fully_labelled
        return losses.sum()[None]

    def _predict(self, pixels: Tensor) -> _Outputs:
        if self.projection is None:
            return self.network(self._to_rgb(pixels)), None
        density, features = self.network.forward_intermediates(self._to_rgb(pixels))  # type: ignore[operator]
        return density, self.projection(_standardize_features(features))

    def _predict_teacher(self, pixels: Tensor) -> _Outputs:
        teacher: Any = self._teachers[0]
        rgb = self._to_rgb(pixels)
        return teacher.forward_intermediates(rgb) if self.projection else (teacher(rgb), None)

    def _to_rgb(self, pixels: Tensor) -> Tensor:
        rgb = pixels.permute(0, 3, 1, 2) / 255
        return rgb.contiguous() if ":" in self._recipe.architecture else rgb  # Tensor.view rejects channels-last.


def _compute_feature_loss(features: Tensor, teacher_features: Tensor) -> Tensor:
    return F.mse_loss(features.float(), _standardize_features(teacher_features), reduction="none").mean((1, 2, 3))


def _standardize_features(features: Tensor) -> Tensor:
    """Standardize the channels at each position, so that the loss does not depend on either network's scale."""
    return F.layer_norm(features.float().movedim(1, -1), features.shape[1:2]).movedim(-1, 1)


@torch.no_grad()
def _build_projection(network: nn.Module, teacher: nn.Module, crop_size: int) -> nn.Conv2d:
    shapes = []
    for module in (network, teacher):
        if not hasattr(module, "forward_intermediates"):
            raise SettingsError(f"distillation.feature_weight needs {type(module).__name__}.forward_intermediates")
        rgb = torch.zeros(1, 3, crop_size, crop_size, device=next(module.parameters()).device)
        shapes.append(module.eval().forward_intermediates(rgb)[1].shape)  # type: ignore[operator]
    if shapes[0][2:] != shapes[1][2:]:
        raise SettingsError(
            f"distillation.feature_weight needs feature maps of one size, not {shapes[0]} and {shapes[1]}"
        )
    return nn.Conv2d(shapes[0][1], shapes[1][1], 1)
