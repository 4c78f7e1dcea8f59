"""Conventional implementations to compare headcount with."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy.spatial import cKDTree
from torch import nn

from headcount.models.model_directory import load_model

WIDE_SHAPE, _WIDE_CHANNELS, _WIDE_LAYERS = (1, 48, 48), 128, 24
WIDE_MULTIPLY_ADDS = _WIDE_LAYERS * 48 * 48 * 9 * _WIDE_CHANNELS**2


class PlainMCNN(nn.Module):
    """MCNN as public PyTorch code writes it, with mcnn-b's weights."""

    def __init__(self):
        super().__init__()
        weights = load_model("mcnn-b").weights

        def build_convolution(name):
            outputs, inputs, size, _ = weights[f"{name}.weight"].shape
            module = nn.Conv2d(inputs, outputs, size, padding=size // 2)
            module.load_state_dict(
                {parameter: torch.tensor(weights[f"{name}.{parameter}"]) for parameter in ("weight", "bias")}
            )
            return module

        self.columns = nn.ModuleList()
        for column in ("large", "medium", "small"):
            self.columns.append(nn.Sequential())
            for index in range(4):
                layers = [build_convolution(f"columns.{column}.{index}"), nn.ReLU(inplace=True)]
                self.columns[-1].extend(layers + [nn.MaxPool2d(2)] * (index < 2))
        self.head = nn.Sequential(build_convolution("head"), nn.Softplus())

    def forward(self, gray):
        x = (gray.float() - 115) / 64
        return self.head(torch.cat([column(x) for column in self.columns], 1))

    @torch.inference_mode()
    def count(self, gray):
        return self(torch.tensor(gray, device=self.head[0].weight.device)[None, None]).sum().item()


def compute_windowed_density_map(points_xy, size_hw, stride=4):
    """A separable Gaussian in a window of four sigmas around each head, then block sums."""
    height, width = size_hw
    density = np.zeros(size_hw, np.float32)
    sigmas = 0.3 * cKDTree(points_xy).query(points_xy, 4)[0][:, 1:].mean(axis=1)
    for (x, y), sigma in zip(points_xy.tolist(), sigmas.clip(min=0.5).tolist(), strict=True):
        left, right = max(0, int(x - 4 * sigma)), min(width, int(x + 4 * sigma) + 1)
        top, bottom = max(0, int(y - 4 * sigma)), min(height, int(y + 4 * sigma) + 1)
        kernel_x = np.exp(-0.5 * ((np.arange(left, right, dtype=np.float32) + 0.5 - x) / sigma) ** 2)
        kernel_y = np.exp(-0.5 * ((np.arange(top, bottom, dtype=np.float32) + 0.5 - y) / sigma) ** 2)
        density[top:bottom, left:right] += np.outer(kernel_y / kernel_y.sum(), kernel_x / kernel_x.sum())
    return density.reshape(height // stride, stride, width).sum(axis=1).reshape(-1, width // stride, stride).sum(axis=2)


def build_wide_convolution_model(model):
    """Return `model` with graphs of only wide 3×3 convolutions, which reach a CPU's peak throughput."""
    return replace(model, graph=_build_wide_graph(int8=False), int8_graph=_build_wide_graph(int8=True))


def _build_wide_graph(*, int8):
    nodes, initializers, rng = [], [], np.random.default_rng(0)

    def add_node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"node_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_constant(value, dtype=np.float32):
        initializers.append(numpy_helper.from_array(np.asarray(value, dtype), f"constant_{len(initializers)}"))
        return initializers[-1].name

    x = add_node("Cast", "gray", to=TensorProto.FLOAT)
    for input_channels, output_channels in pairwise([1, *[_WIDE_CHANNELS] * (_WIDE_LAYERS + 1), 1]):
        int8_weights = rng.integers(-127, 128, (output_channels, input_channels, 3, 3))
        if int8:
            scale_and_zero_point = add_constant(1), add_constant(0, np.uint8)
            x = add_node(
                "DequantizeLinear", add_node("QuantizeLinear", x, *scale_and_zero_point), *scale_and_zero_point
            )
            kernel = add_node("DequantizeLinear", add_constant(int8_weights, np.int8), add_constant(1 / 2000))
        else:
            kernel = add_constant(int8_weights / 2000)
        x = add_node("Relu", add_node("Conv", x, kernel, pads=[1] * 4))
    shape = ["batch", 1, "height", "width"]
    inputs = [helper.make_tensor_value_info("gray", TensorProto.UINT8, shape)]
    outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "wide_convolution", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
