"""A density head on DINOv2 (Oquab et al., 2023), whose patch embedding is resampled from 14 px to 16 px."""

import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from headcount.models.architectures.density_head import DensityHead
from headcount.schemas.manifest import FULL_HD_PIXELS

_PATCH_SIZE = 16
_FEATURE_BLOCKS = [2, 5, 8, 11]
_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.225


class DinoV2Counter(nn.Module):
    """Map RGB tiles of shape (N, 3, tile_size, tile_size) to people per cell at stride 4.

    The embeddings and the first `frozen_blocks` blocks are not trained, which shortens the backward pass.
    """

    def __init__(
        self, variant: str = "small", tile_size: int = 384, drop_path_rate: float = 0.0, frozen_blocks: int = 0
    ) -> None:
        super().__init__()
        self.input_spec = {
            "alignment": _PATCH_SIZE,
            "tile_size": tile_size,
            "min_crop_size": tile_size,
            "max_single_scale_pixels": FULL_HD_PIXELS,
            "upscale_factor": 1.5,
        }
        self.backbone: timm.models.VisionTransformer = timm.create_model(  # type: ignore[assignment]
            f"vit_{variant}_patch14_dinov2", img_size=tile_size, patch_size=_PATCH_SIZE, drop_path_rate=drop_path_rate
        )
        self.backbone.norm = nn.Identity()  # Unused. DDP requires a gradient for every trainable parameter.
        if frozen_blocks:
            self.backbone.requires_grad_(False).blocks[frozen_blocks:].requires_grad_(True)
        self.neck = nn.Sequential(
            nn.Conv2d(len(_FEATURE_BLOCKS) * self.backbone.embed_dim, 256, 1),
            nn.GELU(),
            nn.Conv2d(256, 256, 3, padding=1),
        )
        self.decoder = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(256, 256, 1),
            nn.PixelShuffle(2),
            nn.GELU(),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.GELU(),
        )
        self.head = DensityHead(64, upscale_factor=2)

    def forward(self, rgb: Tensor) -> Tensor:
        return self.forward_intermediates(rgb)[0]

    def forward_intermediates(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the density map, and the stride-16 features that distillation matches."""
        block_outputs = self.backbone.forward_intermediates(
            (rgb - _PIXEL_MEAN) / _PIXEL_STD, indices=_FEATURE_BLOCKS, intermediates_only=True, output_fmt="NLC"
        )
        tokens = torch.cat([F.layer_norm(output, output.shape[-1:]) for output in block_outputs], dim=-1)  # type: ignore[arg-type,union-attr]
        features = self.neck(tokens.unflatten(1, self.backbone.patch_embed.grid_size).movedim(-1, 1))
        decoded = self.decoder(features)
        return self.head(decoded), features

    def load_backbone(self, state_dict: dict[str, Tensor]) -> None:
        """Load a timm checkpoint, resampling its patch and position embeddings."""
        resampled = checkpoint_filter_fn({key: value.float() for key, value in state_dict.items()}, self.backbone)
        self.backbone.load_state_dict({key: resampled[key] for key in self.backbone.state_dict()})

    def initialize_output(self, mean_density: float) -> None:
        self.head.initialize_bias(mean_density)

    def get_last_layers(self) -> list[nn.Module]:
        return [self.decoder[-2], self.head]
