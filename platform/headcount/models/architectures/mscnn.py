"""MSCNN (Zeng et al., ICIP 2017): one column of multi-scale blobs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcount.models.architectures.density_head import DensityHead

_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.225


class MSCNN(nn.Module):
    """Map RGB images to people per cell at stride 4."""

    def __init__(self) -> None:
        super().__init__()
        self.input_spec = {"alignment": 4, "context": 56}
        self.features = nn.Sequential(
            nn.Conv2d(3, 64, 9, padding=4),
            nn.ReLU(inplace=True),
            _MultiScaleBlob(64, 16, (9, 7, 5, 3)),
            nn.MaxPool2d(2),
            _MultiScaleBlob(64, 32, (9, 7, 5, 3)),
            _MultiScaleBlob(128, 32, (9, 7, 5, 3)),
            nn.MaxPool2d(2),
            _MultiScaleBlob(128, 64, (7, 5, 3)),
            _MultiScaleBlob(192, 64, (7, 5, 3)),
            nn.Conv2d(192, 1000, 1),
            nn.ReLU(inplace=True),
        )
        self.head = DensityHead(1000)
        for module in self.features.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, rgb: Tensor) -> Tensor:
        density: Tensor = self.head(self.features((rgb - _PIXEL_MEAN) / _PIXEL_STD))
        return density

    def initialize_output(self, mean_density: float) -> None:
        self.head.initialize_bias(mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.features[-2], self.head]


class _MultiScaleBlob(nn.Module):
    """Applies convolutions of several kernel sizes to one input, and concatenates their outputs."""

    def __init__(self, in_channels: int, branch_channels: int, kernel_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Conv2d(in_channels, branch_channels, size, padding=size // 2) for size in kernel_sizes
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([F.relu(branch(features)) for branch in self.branches], dim=1)
