"""The first blocks of MobileNetV4-Conv-Small (Qin et al., 2024), with a lightweight head that merges three strides."""

import math

import timm
import torch
import torch.nn.functional as F
from timm.layers.conv_bn_act import ConvNormAct
from torch import Tensor, nn

from headcount.schemas.manifest import FULL_HD_PIXELS

_PIXEL_MEAN, _PIXEL_STD = 115 / 255, 64 / 255


class MobileNetCounter(nn.Module):
    """Map RGB images of any size to people per cell at stride 4."""

    def __init__(self, output_activation: str = "softplus") -> None:
        super().__init__()
        self.input_spec = {
            "max_tile_size": 2560,
            "tile_alignment": 32,
            "context": 352,
            "min_crop_size": 256,
            "max_single_scale_pixels": FULL_HD_PIXELS,
        }
        self.backbone = timm.create_model("mobilenetv4_conv_small", features_only=True)
        stages = self.backbone.get_submodule("blocks")
        del stages[4], stages[3][1:]  # type: ignore[index]
        self.neck_32 = ConvNormAct(128, 96, 1)
        self.neck_16 = ConvNormAct(96, 64, 3)
        self.neck_8 = ConvNormAct(64, 48, 3)
        self.neck_out = ConvNormAct(48, 32, 3)
        self.head = nn.Conv2d(32, 4, 1)
        self.activation = {"softplus": nn.Softplus, "relu": nn.ReLU}[output_activation]()

    def forward(self, rgb: Tensor) -> Tensor:
        return self.forward_intermediates(rgb)[0]

    def forward_intermediates(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the density map, and the stride-16 features that distillation matches."""
        _, stride_4, stride_8, stride_16, stride_32 = self._extract_features((rgb - _PIXEL_MEAN) / _PIXEL_STD)
        merged = _add_upsampled(stride_16, self.neck_32(stride_32))
        features = self.neck_out(self.neck_8(_add_upsampled(stride_8, self.neck_16(merged))))
        with torch.autocast(rgb.device.type, enabled=False):  # Rounding here would directly change the count.
            density = F.pixel_shuffle(self.activation(self.head(features.float())), 2)
        return density[:, :, : stride_4.shape[2], : stride_4.shape[3]], merged

    def _extract_features(self, image: Tensor) -> list[Tensor]:
        conv_stem, norm, activation, stages = map(self.backbone.get_submodule, ("conv_stem", "bn1", "act1", "blocks"))
        features = [activation(norm(conv_stem(image)))]
        for stage in stages.children():
            features.append(stage(features[-1]))
        return features

    def load_backbone(self, state_dict: dict[str, Tensor]) -> None:
        self.backbone.load_state_dict({key: state_dict[key] for key in self.backbone.state_dict()})

    def initialize_output(self, mean_density: float) -> None:
        is_softplus = isinstance(self.activation, nn.Softplus)
        assert self.head.bias is not None
        nn.init.normal_(self.head.weight, std=0.1 if is_softplus else 0.1 * mean_density)
        nn.init.constant_(self.head.bias, math.log(math.expm1(mean_density)) if is_softplus else mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.neck_out, self.head]


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    with torch.autocast(fine.device.type, enabled=False):  # Autocast would convert the features to float32.
        return fine + F.interpolate(coarse, scale_factor=2.0)[:, :, : fine.shape[2], : fine.shape[3]]
