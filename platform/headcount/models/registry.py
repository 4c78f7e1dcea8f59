"""Building networks by name, and checking the contract that they share. Only calling a function imports torch.

A network is a `torch.nn.Module` from float RGB of shape (N, 3, H, W), in [0, 1], to people per cell, (N, 1, h, w).
"""

import re
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from headcount import storage
from headcount.errors import FormatError, SettingsError, StorageError
from headcount.models.contract import measure_alignment, measure_stride
from headcount.models.model_directory import Model
from headcount.models.version_1 import migrate_weights
from headcount.schemas.manifest import InputSpec, ModelConfig, ResizePolicy
from headcount.schemas.validation import format_unknown_name_error

if TYPE_CHECKING:
    from torch import nn

ARCHITECTURES = {
    "cross-scene": "headcount.models.architectures.cross_scene:CrossSceneCounter",
    "crowdnet": "headcount.models.architectures.crowdnet:CrowdNet",
    "dinov2": "headcount.models.architectures.dinov2:DinoV2Counter",
    "mcnn": "headcount.models.architectures.mcnn:MCNN",
    "mobilenet": "headcount.models.architectures.mobilenet:MobileNetCounter",
    "mobilenet-fpn": "headcount.models.architectures.mobilenet_fpn:MobileNetFpn",
    "mscnn": "headcount.models.architectures.mscnn:MSCNN",
}


def validate_architecture(name: str) -> None:
    if name not in ARCHITECTURES and not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise SettingsError(format_unknown_name_error("architecture", name, [*ARCHITECTURES, "package.module:Class"]))


def build_network(architecture: str, model_kwargs: dict[str, Any]) -> nn.Module:
    from torch import nn

    validate_architecture(architecture)
    try:
        constructor = resolve_name(ARCHITECTURES.get(architecture, architecture))
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import the architecture {architecture!r}: {error}") from error
    try:
        network = constructor(**model_kwargs)
    except Exception as error:
        raise SettingsError(f"cannot build {architecture} with model_kwargs={model_kwargs}: {error}") from error
    if not isinstance(network, nn.Module):
        raise SettingsError(f"{architecture} must build a torch.nn.Module, not {type(network).__name__}")
    return network


def load_network(model: Model, architecture: str | None = None) -> nn.Module:
    """Build the model's network in eval mode. A user's class is imported only if `architecture` names it."""
    import torch

    config = model.manifest.network
    if not can_load_network(model, architecture):
        raise SettingsError(describe_missing_network(model))
    with torch.random.fork_rng([]):
        network = build_network(config.architecture, config.model_kwargs)
    weights = migrate_weights(model.weights) if model.manifest.version_1_network else model.weights
    try:
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    except RuntimeError as error:
        raise FormatError(f"the weights of {model.name} do not match {config.architecture}: {error!s:.300}") from None
    return network.eval()


def can_load_network(model: Model, architecture: str | None = None) -> bool:
    name = model.manifest.network.architecture
    return name in ARCHITECTURES or (":" in name and name == architecture)


def describe_missing_network(model: Model) -> str:
    name = model.manifest.network.architecture
    if ":" in name:
        return f"the network of {model.name} is {name!r}, which is imported only if you pass architecture={name!r}"
    return f"{model.name} has the architecture {name!r}, which this release can run only as an ONNX graph, on a CPU"


def load_pretrained_backbone(network: nn.Module, source: str) -> None:
    """Load a timm checkpoint, given its name on huggingface.co or a .safetensors file."""
    import safetensors.torch

    if not hasattr(network, "load_backbone"):
        raise SettingsError(f"pretrained={source!r} needs a network with a backbone, not {type(network).__name__}")
    uri = storage.resolve_uri(source) if source.lower().endswith(".safetensors") else _download_checkpoint(source)
    try:
        network.load_backbone(safetensors.torch.load(storage.read_bytes(uri)))  # type: ignore[operator]
    except safetensors.SafetensorError as error:
        raise FormatError(f"{source} is not a safetensors file ({error})") from None
    except (KeyError, RuntimeError) as error:
        raise FormatError(f"{source} does not match {type(network).__name__}: {error!r:.300}") from None


def describe_network(
    network: nn.Module, architecture: str, model_kwargs: dict[str, Any], resize_policy: ResizePolicy
) -> ModelConfig:
    """Run the network to check its output's shape and measure its stride, and a user's network's alignment."""
    import torch

    declared = getattr(network, "input_spec", {})
    values = declared.model_dump(exclude_unset=True) if isinstance(declared, InputSpec) else declared
    spec = InputSpec.validate_settings(values, f"{architecture}.input_spec")
    device = next((parameter.device for parameter in network.parameters()), None)

    @torch.no_grad()
    def probe_shape(height: int, width: int) -> tuple[int, ...]:
        output = network(torch.zeros(1, 3, height, width, device=device))
        return tuple(output.shape) if isinstance(output, torch.Tensor) else ()

    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        stride, probe_size = measure_stride(probe_shape, spec, architecture)
        if architecture not in ARCHITECTURES:
            alignment = measure_alignment(probe_shape, spec, stride, probe_size, architecture)
            spec = spec.model_copy(update={"alignment": alignment})
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return ModelConfig(
        architecture=architecture,
        model_kwargs=model_kwargs,
        stride=stride,
        input_spec=spec,
        resize_policy=resize_policy,
    )


def _download_checkpoint(name: str) -> str:
    from unittest.mock import patch

    from huggingface_hub import constants, hf_hub_download

    try:
        with patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True):
            return str(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The client raises a dozen types, and those of its HTTP library.
        cause = str(error).strip().partition("\n")[0]
        raise StorageError(
            f"cannot download {name} from Hugging Face ({cause:.200}); "
            "to work offline, set the recipe's `pretrained` to a copy of its model.safetensors"
        ) from None
