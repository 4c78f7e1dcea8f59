"""Checking that a torch network or an ONNX graph is a density network, and measuring its stride and alignment."""

import math
from collections.abc import Callable

from headcount.errors import SettingsError
from headcount.schemas.manifest import InputSpec

# Runs a network on one image of the given height and width, and returns the output's shape.
ShapeProbe = Callable[[int, int], tuple[int, ...]]
_PROBE_SIZES = (128, 336)  # 336 is a multiple of 3, 7 and 16, for strides and patch sizes that do not divide 128.
_CONTRACT = "(N, 3, H, W) to a tensor of shape (N, 1, H / stride, W / stride)"


def measure_stride(probe_shape: ShapeProbe, spec: InputSpec, name: str) -> tuple[int, int]:
    """Return the stride, and the side of the square input that it was measured on. Errors start with `name`."""
    sizes = [spec.tile_size] if spec.tile_size else [size + -size % spec.alignment for size in _PROBE_SIZES]
    errors = []
    for size in sizes:
        try:
            shape = probe_shape(size, size)
        except Exception as error:  # The network is arbitrary code.
            cause = " ".join(str(error).split())
            errors.append(f"{name} fails on an input of shape (1, 3, {size}, {size}): {cause:.250}")
            continue
        if len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 0 and size % shape[2] == 0:
            return size // shape[2], size
        errors.append(f"{name} must map {_CONTRACT}; for H = W = {size} it returns {shape or 'no tensor'}")
    raise SettingsError(errors[0])


def measure_alignment(probe_shape: ShapeProbe, spec: InputSpec, stride: int, probe_size: int, name: str) -> int:
    """Return the smallest multiple of `stride` and `spec.alignment` whose own multiples the network accepts as sides.

    An encoder-decoder, for example, needs multiples of its coarsest stride, which its output does not show.
    """
    base = math.lcm(spec.alignment, stride)
    if spec.tile_size:
        if spec.tile_size % base:
            raise SettingsError(f"{name}: tile_size={spec.tile_size} must be a multiple of the alignment, {base}")
        return base

    def accepts_size(height: int, width: int) -> bool:
        try:
            return probe_shape(height, width) == (1, 1, height // stride, width // stride)
        except Exception:
            return False

    for alignment in range(base, max(probe_size, base) + 1, base):
        is_candidate = alignment == base or probe_size % alignment == 0
        if is_candidate and accepts_size(alignment, 3 * alignment) and accepts_size(5 * alignment, 2 * alignment):
            return alignment
    raise SettingsError(
        f"{name} accepts a {probe_size}×{probe_size} input, but not other multiples of its stride, {stride}; "
        "set `alignment` or `tile_size` in its input_spec"
    )
