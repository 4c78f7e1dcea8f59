"""MobileNetV4-Conv-Small (Qin et al., 2024) under a feature pyramid."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcount.models.architectures.density_head import DensityHead
from headcount.schemas.manifest import FULL_HD_PIXELS

_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.225


class MobileNetFpn(nn.Module):
    """Map RGB images, whose sides are multiples of 32, to people per cell at stride 4."""

    def __init__(self) -> None:
        super().__init__()
        self.input_spec = {
            "alignment": 32,
            "context": 832,
            "max_tile_size": 2560,
            "min_crop_size": 256,
            "max_single_scale_pixels": FULL_HD_PIXELS,
        }
        self.backbone = timm.create_model("mobilenetv4_conv_small", features_only=True, out_indices=(2, 3, 4))
        self.backbone.blocks[-1] = nn.Identity()  # type: ignore[operator,assignment]  # The classifier's expansion.
        self.lateral_32 = nn.Sequential(
            _build_conv(128, 192, 1), *(_InvertedResidual(192, 4) for _ in range(3)), _build_conv(192, 128, 1)
        )
        self.lateral_16 = _build_conv(96, 128, 1)
        self.neck = nn.Sequential(_InvertedResidual(128, 3), _InvertedResidual(128, 3), _build_conv(128, 128, 3))
        self.reduce_16 = _build_conv(128, 64, 1)
        self.lateral_8 = _build_conv(64, 64, 1)
        self.decoder = nn.Sequential(_build_conv(64, 48, 3), _build_conv(48, 32, 3))
        self.head = DensityHead(32, upscale_factor=2)

    def forward(self, rgb: Tensor) -> Tensor:
        return self.forward_intermediates(rgb)[0]

    def forward_intermediates(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the density map, and the stride-16 features that distillation matches."""
        stride_8, stride_16, stride_32 = self.backbone((rgb - _PIXEL_MEAN) / _PIXEL_STD)
        features = self.neck(self.lateral_16(stride_16) + _upsample(self.lateral_32(stride_32)))
        decoded = self.decoder(self.lateral_8(stride_8) + _upsample(self.reduce_16(features)))
        return self.head(decoded), features

    def load_backbone(self, state_dict: dict[str, Tensor]) -> None:
        self.backbone.load_state_dict({key: state_dict[key] for key in self.backbone.state_dict()})

    def initialize_output(self, mean_density: float) -> None:
        self.head.initialize_bias(mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.decoder[-1], self.head]


class _InvertedResidual(nn.Module):
    def __init__(self, channels: int, expansion: int) -> None:
        super().__init__()
        output_norm = nn.BatchNorm2d(channels)
        nn.init.constant_(output_norm.weight, 0.1)
        self.layers = nn.Sequential(
            nn.Conv2d(channels, channels, 5, padding=2, groups=channels, bias=False),
            nn.BatchNorm2d(channels),
            _build_conv(channels, channels * expansion, 1),
            nn.Conv2d(channels * expansion, channels, 1, bias=False),
            output_norm,
        )

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.layers(features)
        return features + residual


def _build_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _upsample(features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):  # Autocast would convert the features to float32.
        return F.interpolate(features, scale_factor=2.0)
