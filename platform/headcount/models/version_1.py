"""Migration of version 1 model directories, whose weights are convolutions with batch norm folded in."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from headcount.schemas.manifest import MODEL_FORMAT_VERSION, ResizePolicy
from headcount.schemas.validation import StrictModel

_BATCH_NORM_EPSILON = 1e-5
_INPUT_SPECS = {
    "mcnn": {"max_tile_size": 1280, "tile_alignment": 4, "context": 36, "channels": 1},
    "mobilenet": {"max_tile_size": 2560, "tile_alignment": 32, "context": 352, "min_crop_size": 256},
}


class _Normalization(StrictModel):
    mean: float = 115.0
    std: float = Field(default=64.0, gt=0)


class _Network(StrictModel):
    """The keys and their order are part of stored settings hashes."""

    architecture: Literal["mcnn", "mobilenet"] = "mcnn"
    columns: tuple[Literal["large", "medium", "small"], ...] = ("large", "medium", "small")
    input_channels: Literal[1, 3] = 1
    output_activation: Literal["softplus", "relu"] = "softplus"
    normalization: _Normalization = Field(default=_Normalization(), alias="normalisation")
    stride: Literal[4] = 4
    resize_policy: ResizePolicy = "none"


class _Manifest(BaseModel, defer_build=True):
    network: _Network


def migrate_manifest(document: dict[str, Any]) -> dict[str, Any]:
    network = _Manifest.model_validate(document).network
    model_kwargs: dict[str, Any] = {"output_activation": network.output_activation}
    if network.architecture == "mcnn":
        normalization = network.normalization
        model_kwargs |= {
            "columns": list(network.columns),
            "pixel_mean": normalization.mean,
            "pixel_std": normalization.std,
        }
    config = {
        "architecture": network.architecture,
        "model_kwargs": model_kwargs,
        "stride": network.stride,
        "input_spec": _INPUT_SPECS[network.architecture],
        "resize_policy": network.resize_policy,
    }
    version_1_network = network.model_dump(mode="json", by_alias=True)
    return document | {
        "format_version": MODEL_FORMAT_VERSION,
        "network": config,
        "version_1_network": version_1_network,
    }


def has_matching_columns(network: dict[str, Any], weights: dict[str, NDArray[Any]]) -> bool:
    """Return True if `weights` has exactly the MCNN columns that the version 1 `network` lists."""
    expected = set(network["columns"]) if network["architecture"] == "mcnn" else set()
    return {key.split(".")[1] for key in weights if key.startswith("columns.")} == expected


def migrate_weights(weights: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return a state dict in which each folded bias belongs to an otherwise neutral batch norm."""
    state_dict = {key: value for key, value in weights.items() if key.startswith("head.")}
    for layer in {key.rpartition(".")[0] for key in weights} - {"head"}:
        conv, norm = _get_module_names(layer)
        bias = weights[f"{layer}.bias"]
        state_dict |= {
            f"{conv}.weight": weights[f"{layer}.weight"],
            f"{norm}.weight": np.ones_like(bias),
            f"{norm}.bias": bias,
            f"{norm}.running_mean": np.zeros_like(bias),
            f"{norm}.running_var": np.full_like(bias, 1 - _BATCH_NORM_EPSILON),
            f"{norm}.num_batches_tracked": np.zeros((), np.int64),
        }
    return state_dict


def _get_module_names(layer: str) -> tuple[str, str]:
    if layer.startswith("columns."):
        return f"{layer}.conv", f"{layer}.norm"
    if layer.startswith("neck."):
        return f"{layer.replace('.', '_')}.conv", f"{layer.replace('.', '_')}.bn"
    if layer == "conv_stem":
        return "backbone.conv_stem", "backbone.bn1"
    return f"backbone.{layer}.conv", f"backbone.{layer}.{'bn1' if layer[-1].isdigit() else 'bn'}"
