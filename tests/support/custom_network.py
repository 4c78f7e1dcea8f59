"""Networks as a user would write them: they import nothing from headcount."""

import torch
import torch.nn.functional as F
from torch import nn


class AttentionNetwork(nn.Module):
    """Dilation, GroupNorm and global self-attention, at stride 8, with no optional member."""

    def __init__(self, width=16):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=4),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.GroupNorm(4, width),
            nn.SiLU(),
            nn.AvgPool2d(2),
        )
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, rgb):
        features = self.encoder(rgb)
        tokens = features.flatten(2).transpose(1, 2)
        attended, _ = self.attention(tokens, tokens, tokens, need_weights=False)
        return F.softplus(self.head(features + attended.transpose(1, 2).reshape(features.shape)) - 3)


class EncoderDecoder(nn.Module):
    """Its output has stride 2, but its skip connection needs sides that are multiples of 8."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.bottleneck = nn.Sequential(nn.MaxPool2d(4), nn.Conv2d(8, 8, 3, padding=1), nn.Upsample(scale_factor=4))
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, rgb):
        features = self.stem(rgb)
        return F.softplus(self.head(torch.cat([features, self.bottleneck(features)], dim=1)))


class PatchNetwork(nn.Module):
    """One output for each patch. With `tile_size`, a position embedding fixes the input size."""

    def __init__(self, patch_size=3, tile_size=None):
        super().__init__()
        self.embedding = nn.Conv2d(3, 8, patch_size, stride=patch_size)
        grid_size = tile_size // patch_size if tile_size else 1
        self.positions = nn.Parameter(torch.randn(8, grid_size, grid_size))
        self.head = nn.Conv2d(8, 1, 1)
        self.input_spec = {"tile_size": tile_size}

    def forward(self, rgb):
        return F.softplus(self.head((self.embedding(rgb) + self.positions).tanh()))
