"""The network that a run starts from."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from headcount.errors import SettingsError
from headcount.export.onnx_export import export_network
from headcount.models.registry import build_network, describe_network, load_network, load_pretrained_backbone
from headcount.schemas.manifest import ModelConfig, Provenance
from headcount.training.losses import resolve_loss
from headcount.training.recipe import Recipe

if TYPE_CHECKING:
    from headcount.training.run import TrainingRun


def prepare_network(recipe: Recipe) -> tuple[ModelConfig, dict[str, NDArray[np.float32]]]:
    """Check the recipe's network and loss on the driver. Return its config, and any pretrained backbone's weights."""
    resolve_loss(recipe.loss)
    with torch.random.fork_rng([]):
        network, config = _build_and_describe(recipe)
    if ":" in recipe.architecture:  # An export error must not wait for the end of training.
        export_network(network, config, Provenance(training_data=""))
    if not recipe.pretrained:
        return config, {}
    load_pretrained_backbone(network, recipe.pretrained)
    return config, {
        name: tensor.numpy() for name, tensor in network.state_dict().items() if name.startswith("backbone.")
    }


def build_initial_network(run: TrainingRun) -> tuple[nn.Module, ModelConfig]:
    recipe = run.recipe
    if run.initial_model:
        network = load_network(run.initial_model, recipe.architecture)
        config = describe_network(network, recipe.architecture, recipe.get_model_kwargs(), recipe.resize_policy)
        config = config.model_copy(update={"perspective": run.initial_model.manifest.network.perspective})
    else:
        network, config = _build_and_describe(recipe)
        network.load_state_dict(
            {name: torch.tensor(array) for name, array in run.backbone_weights.items()}, strict=False
        )
        initialize_output(network, run, config)
    if recipe.layers == "last-two":
        if not hasattr(network, "get_last_layers"):
            raise SettingsError(f"layers = 'last-two' needs the method get_last_layers on {recipe.architecture}")
        network.requires_grad_(False)
        for layer in network.get_last_layers():  # type: ignore[operator]
            layer.requires_grad_(True)
    if ":" not in recipe.architecture:
        network.to(memory_format=torch.channels_last)
    return network, config


def initialize_output(network: nn.Module, run: TrainingRun, config: ModelConfig) -> None:
    """Make the network predict the training images' mean density, if it has the optional method for that."""
    if hasattr(network, "initialize_output"):
        people_per_pixel = sum(item.count for item in run.train) / sum(math.prod(item.size_hw) for item in run.train)
        network.initialize_output(people_per_pixel * config.stride**2)  # type: ignore[operator]


def _build_and_describe(recipe: Recipe) -> tuple[nn.Module, ModelConfig]:
    kwargs = recipe.get_model_kwargs()
    network = build_network(recipe.architecture, kwargs)
    return network, describe_network(network, recipe.architecture, kwargs, recipe.resize_policy)
