"""Runs a network in torch, on the device of its parameters."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class TorchBackend:
    """Maps a batch of uint8 images to density maps. It changes neither the network nor torch's settings."""

    def __init__(self, network: nn.Module, *, bfloat16: bool, channels_last: bool = False) -> None:
        self._network, self._bfloat16 = network, bfloat16
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self._device = next(network.parameters()).device
        self.precision = "bfloat16" if bfloat16 else "float32"

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        # The copy accepts the negative strides and read-only buffers that torch.from_numpy rejects.
        return np.asarray(self._predict(torch.from_numpy(pixels.copy(order="C")).to(self._device)).cpu().numpy())

    def _predict(self, pixels: Tensor) -> Tensor:
        image = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._bfloat16, cache_enabled=False):
            density: Tensor = self._network(image.contiguous(memory_format=self._memory_format) / 255)
        return density[:, 0].float().clamp(min=0)


def fold_batch_norms(network: nn.Module) -> nn.Module:
    """Fold each batch norm of an eval-mode `network` into the preceding sibling convolution, in place.

    The order of siblings must be their order of execution, as it is in the bundled architectures.
    """
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                parent.add_module(norm_name, getattr(norm, "act", nn.Identity()))  # timm's includes the activation.
    return network
