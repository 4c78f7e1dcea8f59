"""The cross-scene counter (C. Zhang et al., CVPR 2015): a patch network with a density head and a count head."""

from torch import Tensor, nn

from headcount.models.architectures.density_head import DensityHead

_PATCH_SIZE, _PATCH_METERS, _MAP_SIZE = 72, 3, 18
_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.225


class CrossSceneCounter(nn.Module):
    """Map RGB patches of shape (N, 3, 72, 72) to people per cell at stride 4."""

    def __init__(self) -> None:
        super().__init__()
        self.input_spec = {
            "alignment": 4,
            "tile_size": _PATCH_SIZE,
            "tile_step": _PATCH_SIZE // 2,
            "pixels_per_meter": _PATCH_SIZE / _PATCH_METERS,
        }
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 32, 7, padding=3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 32, 7, padding=3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(inplace=True), nn.Flatten()),
            *(nn.Linear(64 * _MAP_SIZE**2, 1000), nn.ReLU(inplace=True)),
            *(nn.Linear(1000, 400), nn.ReLU(inplace=True)),
        )
        # On a 1×1 feature map, these are dense layers.
        self.head, self.count_head = DensityHead(400, upscale_factor=_MAP_SIZE), DensityHead(400)

    def forward(self, rgb: Tensor) -> Tensor:
        density: Tensor = self.head(self._extract_features(rgb))
        return density

    def predict_count(self, rgb: Tensor) -> Tensor:
        """Return each patch's count, of shape (N, 1, 1, 1). Only training uses it."""
        count: Tensor = self.count_head(self._extract_features(rgb))
        return count

    def initialize_output(self, mean_density: float) -> None:
        self.head.initialize_bias(mean_density)
        self.count_head.initialize_bias(mean_density * _MAP_SIZE**2)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.features[-2], self.count_head, self.head]

    def _extract_features(self, rgb: Tensor) -> Tensor:
        features: Tensor = self.features((rgb - _PIXEL_MEAN) / _PIXEL_STD)
        return features[:, :, None, None]
