"""Selecting the device, the precision and the backend that run a model."""

import logging
import os
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from headcount.devices import Device, Precision, has_bfloat16, has_cuda
from headcount.errors import DeviceError
from headcount.inference.backends.openvino import OpenVinoBackend, list_cpu_precisions
from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import DecodedImage
from headcount.models.model_directory import Model
from headcount.models.registry import ARCHITECTURES, can_load_network, describe_missing_network, load_network
from headcount.schemas.manifest import ComputePrecision
from headcount.schemas.validation import StrictModel

if TYPE_CHECKING:
    from headcount.inference.backends.torch import TorchBackend

logger = logging.getLogger(__name__)

_WARMUP_SIZE = 128


class CounterOptions(StrictModel):
    device: Device
    precision: Precision
    threads: int | None = Field(ge=1)
    architecture: str | None

    def get_thread_count(self) -> int | None:
        """Return `threads`, or else OMP_NUM_THREADS, which Ray sets to a task's CPUs. None is every core."""
        thread_limit = os.environ.get("OMP_NUM_THREADS", "")
        return self.threads or (int(thread_limit) if thread_limit.isdecimal() else None)


def select_device(model: Model, options: CounterOptions) -> Literal["cpu", "cuda"]:
    if options.device == "cpu":
        return "cpu"
    if not has_cuda():
        if options.device == "cuda":
            raise DeviceError("the device 'cuda' needs an NVIDIA GPU, its driver, and a CUDA build of torch")
        return "cpu"
    if can_load_network(model, options.architecture):
        return "cuda"
    if options.device == "cuda":
        raise DeviceError(f"cannot count on a GPU: {describe_missing_network(model)}")
    logger.info("Counting on the CPU: %s", describe_missing_network(model))
    return "cpu"


def build_backend(model: Model, device: str, options: CounterOptions) -> OpenVinoBackend | TorchBackend:
    return _build_cuda_backend(model, options) if device == "cuda" else _build_cpu_backend(model, options)


def _build_cuda_backend(model: Model, options: CounterOptions) -> OpenVinoBackend | TorchBackend:
    import torch

    from headcount.inference.backends.cuda import CudaBackend
    from headcount.inference.backends.torch import TorchBackend

    device, network = torch.device("cuda"), load_network(model, options.architecture)
    bfloat16 = options.precision == "auto" and model.manifest.allows_precision("bfloat16") and has_bfloat16(device)
    if model.manifest.network.architecture in ARCHITECTURES:
        return CudaBackend(network, bfloat16=bfloat16)
    return TorchBackend(network.to(device), bfloat16=bfloat16)  # A user's network may not support CUDA graphs.


def _build_cpu_backend(model: Model, options: CounterOptions) -> OpenVinoBackend | TorchBackend:
    precision: ComputePrecision = "float32"
    if options.precision == "auto":
        precision = next(filter(model.manifest.allows_precision, list_cpu_precisions(model)))
    backend, config = OpenVinoBackend(model, precision, options.get_thread_count()), model.manifest.network
    if config.architecture not in ARCHITECTURES and not config.input_spec.tile_size:
        # OpenVINO specializes an attention kernel on its first input. After one with a single token, it computes wrong
        # results for every larger image.
        size = max(_WARMUP_SIZE, 2 * config.input_spec.alignment)
        predict_density_maps(backend, config, [DecodedImage(np.zeros((size, size, 3), np.uint8))], None)
    return backend
