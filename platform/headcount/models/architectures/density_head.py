"""The output layer that architectures share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DensityHead(nn.Conv2d):
    """A 1×1 convolution and a softplus, in float32. Each input cell gives `upscale_factor`² cells of the map."""

    def __init__(self, in_channels: int, upscale_factor: int = 1) -> None:
        super().__init__(in_channels, upscale_factor**2, 1)
        self.upscale_factor = upscale_factor

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 logits near -7 have steps of 3%.
            density = F.softplus(super().forward(features.float()))
        return density if self.upscale_factor == 1 else F.pixel_shuffle(density, self.upscale_factor)

    def initialize_bias(self, mean_density: float) -> None:
        assert self.bias is not None
        nn.init.constant_(self.bias, math.log(math.expm1(mean_density)))
