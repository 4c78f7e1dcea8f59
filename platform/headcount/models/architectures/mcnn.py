"""MCNN (Zhang et al., CVPR 2016): three convolutional columns with different kernel sizes, fused by a 1×1 layer."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The kernel size and output channels of each convolution.
COLUMNS = {
    "large": ((9, 16), (7, 32), (7, 16), (7, 8)),
    "medium": ((7, 20), (5, 40), (5, 20), (5, 10)),
    "small": ((5, 24), (3, 48), (3, 24), (3, 12)),
}
_POOLED_LAYER_COUNT = 2
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class MCNN(nn.Module):
    """Map RGB or luma images of any size to people per cell at stride 4. `pixel_mean` and `pixel_std` are of 0–255."""

    def __init__(
        self,
        columns: Sequence[str] = tuple(COLUMNS),
        output_activation: str = "softplus",
        pixel_mean: float = 115.0,
        pixel_std: float = 64.0,
    ) -> None:
        super().__init__()
        # The context is 4 + 2 × 3 + 4 × (3 + 3) in the large column, rounded up to whole cells.
        self.input_spec = {"max_tile_size": 1280, "tile_alignment": 4, "context": 36, "channels": 1}
        self.pixel_mean, self.pixel_std = pixel_mean, pixel_std
        self.columns = nn.ModuleDict({name: _build_column(COLUMNS[name]) for name in columns})
        self.head = nn.Conv2d(sum(COLUMNS[name][-1][1] for name in columns), 1, 1)
        self.activation = {"softplus": nn.Softplus, "relu": nn.ReLU}[output_activation]()

    def forward(self, image: Tensor) -> Tensor:
        return self.predict_density(self.head, torch.cat(self.extract_column_features(image), dim=1))

    def extract_column_features(self, image: Tensor) -> list[Tensor]:
        if image.shape[1] == 3:
            image = (image * image.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
        normalized = (image - self.pixel_mean / 255) * (255 / self.pixel_std)
        return [column(normalized) for column in self.columns.values()]

    def predict_density(self, head: nn.Module, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # Rounding here would directly change the count.
            density: Tensor = self.activation(head(features.float()))
        return density

    def initialize_output(self, mean_density: float) -> None:
        self.initialize_head(self.head, mean_density)

    def initialize_head(self, head: nn.Conv2d, mean_density: float) -> None:
        is_softplus = isinstance(self.activation, nn.Softplus)
        assert head.bias is not None
        nn.init.normal_(head.weight, std=0.1 if is_softplus else 0.1 * mean_density)
        nn.init.constant_(head.bias, math.log(math.expm1(mean_density)) if is_softplus else mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [*(list(column.children())[-1] for column in self.columns.values()), self.head]

    def create_pretraining_module(self) -> ColumnPretraining:
        return ColumnPretraining(self)

    @torch.no_grad()
    def fold_batch_norm(self) -> None:
        """Move each batch norm's statistics into its convolution's weight and its own bias. Outputs do not change."""
        for block in self.modules():
            if isinstance(block, _ConvBlock):
                weight, bias = block.compute_folded_parameters()
                block.conv.weight.copy_(weight)
                block.norm.bias.copy_(bias)
                block.norm.reset_running_stats()
                block.norm.get_buffer("running_var").sub_(block.norm.eps)


class ColumnPretraining(nn.Module):
    """Gives each column of an MCNN a temporary head. The output has one density map for each column."""

    def __init__(self, network: MCNN) -> None:
        super().__init__()
        self.columns, self.output_names = network.columns, list(network.columns)
        self.heads = nn.ModuleList(nn.Conv2d(COLUMNS[name][-1][1], 1, 1) for name in network.columns)
        self._networks = [network]  # Not a submodule: DDP would wait for the gradient of its unused head.

    def forward(self, image: Tensor) -> Tensor:
        (network,) = self._networks
        pairs = zip(self.heads, network.extract_column_features(image), strict=True)
        return torch.cat([network.predict_density(head, features) for head, features in pairs], dim=1)

    def initialize_output(self, mean_density: float) -> None:
        for head in self.heads:
            self._networks[0].initialize_head(head, mean_density)  # type: ignore[arg-type]

    @torch.no_grad()
    def merge_heads(self) -> None:
        """Set the network's head to the mean of the temporary heads."""
        weights, biases = ([head.get_parameter(name) for head in self.heads] for name in ("weight", "bias"))
        merged = {
            "weight": torch.cat(tuple(weights), dim=1) / len(weights),
            "bias": torch.stack(tuple(biases)).mean(dim=0),
        }
        self._networks[0].head.load_state_dict(merged)


class _ConvBlock(nn.Module):
    """A convolution, an optional max pool, batch norm and ReLU.

    Batch norm follows the pool, where it costs a quarter. Its scale is fixed, because a negative scale could not be
    folded through the pool.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, *, is_pooled: bool) -> None:
        super().__init__()
        self.is_pooled = is_pooled
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        nn.init.kaiming_normal_(self.conv.weight)
        self.norm = nn.BatchNorm2d(out_channels, momentum=0.02)
        del self.norm.weight  # CUDA's backward pass needs a scale beside a trainable bias, so it is not None.
        self.norm.register_buffer("weight", torch.ones(out_channels))

    def forward(self, features: Tensor) -> Tensor:
        if self.conv.bias is not None:  # An inference backend has folded the batch norm.
            return self._convolve_and_pool(features, self.conv.weight, self.conv.bias).relu()
        if self.norm.training:
            return F.relu(self.norm(self._convolve_and_pool(features, self.conv.weight, None)), inplace=True)
        if torch.compiler.is_exporting():  # Inference engines fuse batch norm and ReLU only before the pool.
            features = self.norm(self.conv(features)).relu()
            return F.max_pool2d(features, 2, ceil_mode=True) if self.is_pooled else features
        return self._convolve_and_pool(features, *self.compute_folded_parameters()).relu()

    def compute_folded_parameters(self) -> tuple[Tensor, Tensor]:
        scale = torch.rsqrt(self.norm.get_buffer("running_var") + self.norm.eps)
        return self.conv.weight * scale.view(-1, 1, 1, 1), self.norm.bias - self.norm.get_buffer("running_mean") * scale

    def _convolve_and_pool(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_pooled and features.device.type == "cpu":
            from headcount.models.architectures._cpu_pooling import convolve_and_pool  # numba is slow to import.

            return convolve_and_pool(features, weight, bias)
        features = F.conv2d(features, weight, bias, padding=self.conv.padding)
        return F.max_pool2d(features, 2, ceil_mode=True) if self.is_pooled else features


def _build_column(layers: Sequence[tuple[int, int]]) -> nn.Sequential:
    in_channels = [1, *(out_channels for _, out_channels in layers)]
    return nn.Sequential(
        *(
            _ConvBlock(in_channels[index], out_channels, kernel_size, is_pooled=index < _POOLED_LAYER_COUNT)
            for index, (kernel_size, out_channels) in enumerate(layers)
        )
    )
