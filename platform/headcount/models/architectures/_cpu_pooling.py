"""MCNN's pooled convolutions, for training on a CPU.

torch's max pool stores a 64-bit index for each output, and takes a quarter of a training step. This one stores a byte.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
import torch.nn.functional as F
from torch import Tensor

_INTEGER_DTYPES = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


def convolve_and_pool(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a convolution with "same" padding, and then a 2×2 max pool."""
    radius = weight.shape[2] // 2
    if x.shape[1] > 1 or x.shape[2] % 2 or x.shape[3] % 2:
        return _max_pool(F.conv2d(x, weight, bias, padding=radius))
    # One input channel leaves SIMD lanes idle. This computes the same sums with each 2×2 block as four channels.
    parity = radius % 2
    paddings = [(parity + dx, parity + 1 - dx, parity + dy, parity + 1 - dy) for dy in (0, 1) for dx in (0, 1)]
    weight = F.pixel_unshuffle(torch.cat([F.pad(weight, padding) for padding in paddings]), 2)
    x = F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
    return _pool_phases(F.conv2d(x, weight, None if bias is None else bias.repeat(4), padding=weight.shape[2] // 2))


def _max_pool(x: Tensor) -> Tensor:
    """Halve a (batch, channels, height, width) tensor, and keep an odd last row or column."""
    batch, channels, height, width = x.shape
    if x.device.type != "cpu" or x.dtype not in _INTEGER_DTYPES or height % 2 or width % 2 or not x.requires_grad:
        return F.max_pool2d(x, 2, ceil_mode=True)
    blocks = x.permute(0, 2, 3, 1).reshape(-1, 2, width // 2, 2, channels)
    pooled: Tensor = _MaxPoolFunction.apply(blocks)
    return pooled.view(batch, height // 2, width // 2, channels).permute(0, 3, 1, 2)


def _pool_phases(x: Tensor) -> Tensor:
    """Pool a tensor whose channels are four groups, one for each pixel of a 2×2 block."""
    batch, channels, height, width = x.shape
    blocks = x.permute(0, 2, 3, 1).reshape(-1, 2, 2, channels // 4).permute(0, 3, 1, 2)
    return _max_pool(blocks).reshape(batch, height, width, channels // 4).permute(0, 3, 1, 2)


class _MaxPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:  # (rows, 2, columns, 2, channels)
        rows, _, columns, _, channels = ctx.shape = x.shape
        pooled = x.new_empty(rows, columns, channels)
        ctx.argmax_indices = torch.empty(pooled.numel(), dtype=torch.uint8).numpy()
        _compile_kernels(channels, x.element_size() * 8)[0](
            _view_as_integers(x), _view_as_integers(pooled), ctx.argmax_indices, rows, columns
        )
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        rows, _, columns, _, channels = ctx.shape
        input_gradient = gradient.new_zeros(ctx.shape)
        _compile_kernels(channels, gradient.element_size() * 8)[1](
            _view_as_integers(gradient), _view_as_integers(input_gradient), ctx.argmax_indices, rows, columns
        )
        return input_gradient


def _view_as_integers(x: Tensor) -> Any:
    """NumPy has no bfloat16, so the kernels reinterpret the bits of a float as an integer."""
    return x.detach().contiguous().view(_INTEGER_DTYPES[x.dtype]).view(-1).numpy()


@cache
def _compile_kernels(channels: int, bits: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Compile for a fixed number of channels and with unsigned indices: only then do the short loops vectorize."""
    index, magnitude = numba.uintp, (1 << bits - 1) - 1

    def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
        # Variants of one name share a cache index, which workers that compile concurrently would corrupt.
        function.__qualname__ = f"{function.__name__}_{channels}_{bits}"
        return numba.njit(cache=True, nogil=True)(function)  # type: ignore[no-any-return]

    @compile_kernel
    def forward(x: Any, pooled: Any, argmax_indices: Any, rows: int, columns: int) -> None:
        row_stride = 2 * columns * channels
        for row in range(rows):
            for column in range(columns):
                start, output_offset = 2 * (row * row_stride + column * channels), (row * columns + column) * channels
                for channel in range(channels):
                    max_key, argmax = numba.int32(-(1 << 31)), 0
                    for corner in range(4):
                        value = x[index(start + corner // 2 * row_stride + corner % 2 * channels + channel)]
                        # Flipping a negative float's magnitude makes integer order the same as float order.
                        key = numba.int32(value ^ magnitude if value < 0 else value)
                        if key > max_key:
                            max_key, argmax = key, corner
                    pooled[index(output_offset + channel)] = max_key ^ magnitude if max_key < 0 else max_key
                    argmax_indices[index(output_offset + channel)] = argmax

    @compile_kernel
    def backward(gradient: Any, input_gradient: Any, argmax_indices: Any, rows: int, columns: int) -> None:
        row_stride = 2 * columns * channels
        for row in range(rows):
            for column in range(columns):
                start, output_offset = 2 * (row * row_stride + column * channels), (row * columns + column) * channels
                for channel in range(channels):
                    corner = numba.int64(argmax_indices[index(output_offset + channel)])
                    offset = start + (corner >> 1) * row_stride + (corner & 1) * channels + channel
                    input_gradient[index(offset)] = gradient[index(output_offset + channel)]

    return forward, backward
