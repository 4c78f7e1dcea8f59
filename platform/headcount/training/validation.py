"""Scoring a network on held-out images during training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from headcount.datasets.image_loader import load_annotated_image
from headcount.errors import TrainingError
from headcount.inference.backends.torch import TorchBackend
from headcount.inference.prediction import predict_density_maps
from headcount.schemas.manifest import ModelConfig
from headcount.tables.density_table import ImageAnnotation


class ValidationCounts(NamedTuple):
    true: NDArray[np.float64]
    predicted: NDArray[np.float64]
    density_range: NDArray[np.float64]  # The maximum minus the minimum of each predicted map.


class OutputChannel(nn.Module):
    """Selects one column's map from the output of a pre-training module."""

    def __init__(self, network: nn.Module, index: int) -> None:
        super().__init__()
        self.network, self._index = network, index

    def forward(self, rgb: Tensor) -> Tensor:
        density: Tensor = self.network(rgb)[:, self._index, None]
        return density


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def predict_counts(
    network: nn.Module, config: ModelConfig, annotations: Sequence[ImageAnnotation], *, bfloat16: bool
) -> ValidationCounts:
    """Shard `annotations` over the ranks, and return every image's counts on every rank."""
    rank, world_size = get_rank_and_world_size()
    for buffer in network.buffers() if world_size > 1 else ():
        dist.broadcast(buffer, src=0)  # Each rank has updated batch norm's statistics from its own crops.
    backend = TorchBackend(network.eval(), bfloat16=bfloat16)
    results = torch.zeros(len(annotations), 3, dtype=torch.float64)
    for index in range(rank, len(annotations), world_size):
        annotation = annotations[index]
        density = predict_density_maps(backend, config, [load_annotated_image(annotation)], annotation.roi)
        results[index] = torch.tensor([annotation.count, float(density.sum()), float(np.ptp(density))])
    if world_size > 1:
        results = results.to(next(network.parameters()).device)
        dist.all_reduce(results)
    return ValidationCounts(*results.cpu().numpy().T)


def validate_not_collapsed(counts: ValidationCounts) -> None:
    """Raise TrainingError if the network predicts about zero, or a constant, on images with people."""
    is_nonzero = counts.predicted.sum() > 0.01 * counts.true.sum()
    if counts.true.sum() and not (is_nonzero and counts.density_range.max() > 1e-7):
        raise TrainingError(
            f"the network has collapsed: it predicts {'a constant' if is_nonzero else 'about zero'} on images that "
            f"contain {counts.true.sum():,.0f} people; lower the learning rate"
        )
