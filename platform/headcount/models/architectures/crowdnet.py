"""CrowdNet (Boominathan et al., ACM MM 2016): a dilated VGG-16 beside a shallow branch."""

import torch
from torch import Tensor, nn

from headcount.models.architectures.density_head import DensityHead

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Channels, and the number of convolutions.


class CrowdNet(nn.Module):
    """Map RGB images to people per cell at stride 8."""

    def __init__(self) -> None:
        super().__init__()
        self.input_spec = {"alignment": 8, "context": 112}
        self.pixel_mean = nn.Buffer(torch.tensor(_IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.pixel_std = nn.Buffer(torch.tensor(_IMAGENET_STD).view(3, 1, 1), persistent=False)
        self.backbone = nn.Sequential()  # Its indices are those of `features` in timm's vgg16.
        in_channels = 3
        for stage, (channels, conv_count) in enumerate(_VGG_STAGES):
            dilation = 2 if stage == len(_VGG_STAGES) - 1 else 1
            if stage:
                self.backbone.append(nn.MaxPool2d(2) if dilation == 1 else nn.MaxPool2d(3, 1, 1))
            for _ in range(conv_count):
                conv = nn.Conv2d(in_channels, channels, 3, padding=dilation, dilation=dilation)
                self.backbone.extend([conv, nn.ReLU(inplace=True)])
                in_channels = channels
        self.shallow = nn.Sequential()
        for channels in (3, 24, 24):
            self.shallow.extend([nn.Conv2d(channels, 24, 5, padding=2), nn.ReLU(inplace=True), nn.AvgPool2d(5, 2, 2)])
        self.head = DensityHead(in_channels + 24)

    def forward(self, rgb: Tensor) -> Tensor:
        normalized = (rgb - self.pixel_mean) / self.pixel_std
        density: Tensor = self.head(torch.cat([self.backbone(normalized), self.shallow(normalized)], dim=1))
        return density

    def load_backbone(self, state_dict: dict[str, Tensor]) -> None:
        self.backbone.load_state_dict({key: state_dict[f"features.{key}"] for key in self.backbone.state_dict()})

    def initialize_output(self, mean_density: float) -> None:
        self.head.initialize_bias(mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.backbone[-2], self.shallow[-3], self.head]
