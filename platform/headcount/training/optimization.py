"""Optimizers and their parameter groups."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from headcount.training.recipe_tables import OptimizerConfig
from headcount.training.soap import Soap

_MAX_OUTPUT_LAYER_CHANNELS = 4


def build_optimizers(module: nn.Module, config: OptimizerConfig) -> list[torch.optim.Optimizer]:
    """Return optimizers that together cover the trainable parameters of `module`."""
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    multipliers = _compute_lr_multipliers(list(parameters), config)

    def build_groups(names: list[str], learning_rate: float, **options: float) -> list[dict[str, Any]]:
        by_multiplier = defaultdict(list)
        for name in names:
            by_multiplier[multipliers[name]].append(parameters[name])
        return [{"params": group, "lr": learning_rate * factor, **options} for factor, group in by_multiplier.items()]

    if config.name == "sgd":
        groups = build_groups(list(parameters), config.learning_rate)
        return [torch.optim.SGD(groups, momentum=0.9, weight_decay=config.weight_decay)]
    hidden_weights = [name for name, parameter in parameters.items() if is_hidden_weight(parameter)]
    others = [name for name, parameter in parameters.items() if not is_hidden_weight(parameter)]
    if config.name == "adamw":
        groups = build_groups(hidden_weights, config.learning_rate, weight_decay=config.weight_decay)
        groups += build_groups(others, config.learning_rate, weight_decay=0)
        return [torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)]
    optimizers: list[torch.optim.Optimizer] = []
    if hidden_weights:
        optimizers.append(Soap(build_groups(hidden_weights, config.learning_rate), config.learning_rate))
    if others:
        optimizers.append(
            torch.optim.Adam(build_groups(others, config.bias_learning_rate), betas=(0.9, 0.99), foreach=True)
        )
    return optimizers


def is_hidden_weight(parameter: nn.Parameter) -> bool:
    """Return True for the weight of a convolution or linear layer, other than an output layer."""
    return parameter.ndim in (2, 4) and len(parameter) > _MAX_OUTPUT_LAYER_CHANNELS


def _compute_lr_multipliers(names: list[str], config: OptimizerConfig) -> dict[str, float]:
    """Scale the backbone's rate, and decay it by `layer_decay` for each block before the last."""
    depths = {}
    for name in names:
        if match := re.search(r"(?:^|\.)backbone\.(?:blocks\.(\d+)\.)?", name):
            depths[name] = int(match[1] or -1)
    max_depth = max(depths.values(), default=0)
    return dict.fromkeys(names, 1.0) | {
        name: config.backbone_lr_multiplier * config.layer_decay ** (max_depth - depth)
        for name, depth in depths.items()
    }
