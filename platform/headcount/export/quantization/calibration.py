"""Activation statistics, collected by running the float32 graph."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from headcount.export.gptq import Floats
from headcount.export.quantization.graph_editor import GraphEditor
from headcount.export.quantization.layers import Layer
from headcount.inference.backends.openvino import compile_graph

_PATCHES_PER_INPUT = 1000
_MAX_COVARIANCE_SIZE = 4096  # Its memory is quadratic in a layer's inputs, and its inversion is cubic.


class PatchMoments:
    """The running mean and covariance of the input patches that a layer multiplies by its weights."""

    def __init__(self, first_patches: Floats) -> None:
        group_count, _, size = first_patches.shape
        self._origin = first_patches.mean(axis=1, keepdims=True)  # Centering prevents cancellation in float32.
        self._count = 0
        self._sum = np.zeros((group_count, size), np.float32)
        self._product_sum = np.zeros((group_count, size, size), np.float32) if size <= _MAX_COVARIANCE_SIZE else None

    def update(self, patches: Floats) -> None:
        """Add `patches` of shape (groups, samples, inputs per group)."""
        centered = np.ascontiguousarray(patches - self._origin)
        self._count += centered.shape[1]
        self._sum += centered.sum(axis=1)
        if self._product_sum is not None:
            self._product_sum += centered.mT @ centered

    def get_mean(self) -> Floats:
        return np.asarray(self._origin[:, 0] + self._sum / self._count)

    def get_covariance(self, scales: Floats) -> Floats | None:
        """Return the covariance of the patches divided by `scales`, or None above `_MAX_COVARIANCE_SIZE` inputs."""
        if self._product_sum is None:
            return None
        offset = self._sum / self._count
        covariance = self._product_sum / self._count - offset[:, :, None] * offset[:, None]
        return np.asarray(covariance / (scales[:, None] * scales[:, :, None]))


class Statistics:
    def __init__(self) -> None:
        # (minimum, maximum) per channel, by tensor name and channel axis.
        self.ranges: dict[tuple[str, int], tuple[Floats, Floats]] = {}
        self.moments: dict[str, PatchMoments] = {}  # By the layer's output name.

    def update_range(self, name: str, axis: int, values: Floats) -> None:
        other_axes = tuple(index for index in range(values.ndim) if index != axis % values.ndim)
        minimum, maximum = values.min(other_axes), values.max(other_axes)
        previous_minimum, previous_maximum = self.ranges.get((name, axis), (minimum, maximum))
        self.ranges[name, axis] = np.minimum(minimum, previous_minimum), np.maximum(maximum, previous_maximum)

    def update_moments(self, layer: Layer, patches: Floats) -> None:
        if layer.output_name not in self.moments:
            self.moments[layer.output_name] = PatchMoments(patches)
        self.moments[layer.output_name].update(patches)


def collect_statistics(
    graph: GraphEditor, layers: Sequence[Layer], feature_map_names: Iterable[str], inputs: Iterable[NDArray[np.uint8]]
) -> Statistics:
    """Measure the input of each of `layers`, and the range of each of `feature_map_names` that is an NCHW tensor."""
    feature_map_names = sorted({*feature_map_names, *(layer.input_name for layer in layers if layer.is_convolution)})
    names = sorted({*feature_map_names, *(layer.input_name for layer in layers)})
    request = compile_graph(graph.serialize([graph.add_node("Identity", name) for name in names]))
    statistics, rng = Statistics(), np.random.default_rng(0)
    for pixels in inputs:
        tensors = dict(zip(names, request.infer([pixels], share_outputs=True).to_tuple(), strict=True))
        for name in feature_map_names:
            if tensors[name].ndim == 4 and tensors[name].dtype == np.float32:
                statistics.update_range(name, 1, tensors[name])
        for layer in layers:
            if not layer.is_convolution:
                statistics.update_range(layer.input_name, -1, tensors[layer.input_name])
            statistics.update_moments(layer, _sample_patches(layer, tensors[layer.input_name], rng))
    return statistics


def _sample_patches(layer: Layer, values: Floats, rng: np.random.Generator) -> Floats:
    """Return up to `_PATCHES_PER_INPUT` patches, with the shape (groups, samples, inputs per group)."""
    if layer.is_convolution:
        y_step, x_step = dilations = layer.attributes.get("dilations", (1, 1))
        extents = [(size - 1) * step + 1 for size, step in zip(layer.weights.shape[2:], dilations, strict=True)]
        padded = np.pad(values, [(0, 0), (0, 0), *((extent // 2, extent // 2) for extent in extents)])
        windows = sliding_window_view(padded, extents, (2, 3))[..., ::y_step, ::x_step]
        windows = np.moveaxis(windows, 1, 3)
        grid = windows.shape[:3]
    else:
        windows = values.reshape(-1, values.shape[-1])
        grid = windows.shape[:1]
    position_count = int(np.prod(grid))
    positions = rng.choice(position_count, min(position_count, _PATCHES_PER_INPUT), replace=False)
    patches = windows[np.unravel_index(positions, grid)]
    return np.asarray(patches.reshape(len(positions), layer.group_count, -1).transpose(1, 0, 2))
