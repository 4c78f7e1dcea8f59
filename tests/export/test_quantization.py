import os
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features
from onnx import numpy_helper, parser

from headcount import Counter
from headcount.datasets.synthetic import draw_scene
from headcount.export.gptq import quantize_weights
from headcount.export.quantization import int8_pass, quantize_model
from headcount.export.quantization.bfloat16_emulation import emulate_bfloat16
from headcount.export.quantization.int8_pass import quantize_graph
from headcount.inference.backends.openvino import NON_SATURATING_MARKER, compile_graph, list_cpu_precisions
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import load_model, save_model
from headcount.schemas.manifest import MAX_RELATIVE_DRIFT

RGB_STEM = """
    pixels = Cast<to=1>(image)
    planar = Transpose<perm=[0,3,1,2]>(pixels)
    mean = Constant<value=float {115}>()
    std = Constant<value=float {64}>()
    centered = Sub(planar, mean)
    normalized = Div(centered, std)
    stem_sum = Conv<pads=[1,1,1,1], strides=[2,2]>(normalized, stem_weights, stem_bias)
    stem = Relu(stem_sum)
"""
# Each body maps `stem` to `features`, both with 16 channels: (nodes, weight shapes, expected int8 layer count).
BODIES = {
    "residual": (
        """spatial = Conv<pads=[1,1,1,1], group=16>(stem, a)
           branch = Conv<pads=[1,1,1,1]>(spatial, b)
           total = Add(stem, branch)
           activated = Relu(total)
           features = Conv<pads=[2,2,2,2], dilations=[2,2], group=2>(activated, c)""",
        {"a": (16, 1, 3, 3), "b": (16, 16, 3, 3), "c": (16, 8, 3, 3)},
        4,
    ),
    "pyramid": (
        """pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(stem)
           coarse = Conv(pooled, a)
           factors = Constant<value=float[4] {1,1,2,2}>()
           upsampled = Resize<mode="nearest">(coarse, , factors)
           starts = Constant<value=int64[2] {0,0}>()
           axes = Constant<value=int64[2] {2,3}>()
           ends = Shape<start=2>(stem)
           cropped = Slice(upsampled, starts, ends, axes)
           joined = Concat<axis=1>(stem, cropped)
           features = Conv<pads=[1,1,1,1]>(joined, b)""",
        {"a": (8, 16, 1, 1), "b": (16, 24, 3, 3)},
        3,
    ),
    "transformer": (
        """tokens = Transpose<perm=[0,2,3,1]>(stem)
           normed = LayerNormalization(tokens, gain)
           product = MatMul(normed, a)
           biased = Add(product, bias)
           hidden = Gelu(biased)
           projected = MatMul(hidden, b)
           total = Add(tokens, projected)
           features = Transpose<perm=[0,3,1,2]>(total)""",
        {"gain": (16,), "a": (16, 80), "bias": (80,), "b": (80, 16)},
        3,
    ),
    "unrecognized operators and broadcasting": (
        """pooled = GlobalAveragePool(stem)
           flat = Flatten(pooled)
           logits = Gemm<transB=1>(flat, a, bias)
           axes = Constant<value=int64[2] {2,3}>()
           gate = Unsqueeze(logits, axes)
           activated = HardSwish(stem)
           gated = Mul(activated, gate)
           single_channel = Conv(gated, b)
           total = Add(stem, single_channel)
           features = Conv(total, c)""",
        {"a": (16, 16), "bias": (16,), "b": (1, 16, 1, 1), "c": (16, 16, 1, 1)},
        4,
    ),
}


def build_graph(nodes, weight_shapes, input_shape="N,H,W,3"):
    signature = f"graph (uint8[{input_shape}] image) => (float[N,C,h,w] density)"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {signature} {{{nodes}}}')
    rng = np.random.default_rng(0)
    for name, shape in weight_shapes.items():
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model.SerializeToString()


def build_network_graph(body, weight_shapes, stem=RGB_STEM):
    shapes = {"stem_weights": (16, 3, 3, 3), "stem_bias": (16,), "head": (1, 16, 1, 1), **weight_shapes}
    return build_graph(f"{stem} {body} density = Conv(features, head)", shapes)


def generate_pixels(shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def generate_images(seed, count, size_hw):
    rng = np.random.default_rng(seed)
    return [load_image(np.asarray(draw_scene(rng, 150, size_hw)[0])) for _ in range(count)]


def run_openvino(graph, pixels, *, static=False):
    return compile_graph(graph, pixels.shape if static else None, thread_count=1).infer([pixels])[0]


def run_reference(graph, pixels):
    """Run the graph as written. Without optimizations, ONNX Runtime uses no int8 kernel that could saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options).run(None, {"image": pixels})[0]


def count_int8_layers(graph):
    return sum(tensor.data_type == onnx.TensorProto.INT8 for tensor in onnx.load_from_string(graph).graph.initializer)


@pytest.mark.parametrize("name", BODIES)
def test_int8_graph_matches_float32_at_other_sizes(name):
    body, weight_shapes, expected_layer_count = BODIES[name]
    graph = build_network_graph(body, weight_shapes)
    quantized = quantize_graph(graph, [generate_pixels((2, 48, 48, 3), seed) for seed in range(4)])
    onnx.checker.check_model(quantized, full_check=True)
    assert count_int8_layers(quantized) == expected_layer_count
    pixels = generate_pixels((2, 45, 54, 3), seed=9)
    expected = run_reference(graph, pixels)
    for static in (False, True):
        assert np.abs(run_openvino(quantized, pixels, static=static) - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize("name", BODIES)
def test_int8_kernels_do_not_saturate_at_the_top_of_the_range(name):
    graph = build_network_graph(*BODIES[name][:2])
    low_contrast = 105 + generate_pixels((4, 48, 48, 3)) // 12
    quantized, pixels = quantize_graph(graph, [low_contrast]), generate_pixels((1, 48, 48, 3)) // 128 * 255
    expected = run_reference(quantized, pixels)
    assert np.abs(run_openvino(quantized, pixels) - expected).mean() < 0.002 * expected.std()


@pytest.mark.parametrize("kernel_size", [5, 7, 9])
def test_fused_max_pools_equal_the_plain_ones_at_odd_and_even_sizes(kernel_size, monkeypatch):
    nodes = f"""
        pixels = Cast<to=1>(image)
        convolved = Conv<pads={[kernel_size // 2] * 4}>(pixels, a, bias)
        activated = Relu(convolved)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(activated)
        second_convolved = Conv<pads={[kernel_size // 2 - 1] * 4}>(pooled, b)
        second_activated = Relu(second_convolved)
        second_pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(second_activated)
        features = Conv(second_pooled, c)
        density = Conv(features, head)"""
    shapes = {"a": (20, 1, kernel_size, kernel_size), "b": (40, 20, kernel_size - 2, kernel_size - 2)}
    shapes |= {"bias": (20,), "c": (8, 40, 1, 1), "head": (1, 8, 1, 1)}
    graph, calibration = build_graph(nodes, shapes, "N,1,H,W"), [generate_pixels((1, 1, 64, 64))]
    fused = quantize_graph(graph, calibration)
    monkeypatch.setattr(int8_pass, "should_fuse_max_pool", lambda layer, pool: False)
    plain = quantize_graph(graph, calibration)
    assert b"MaxPool" in plain
    assert b"MaxPool" not in fused
    for size_hw in ((1, 1), (2, 3), (16, 20), (17, 22), (18, 23), (19, 21)):
        pixels = generate_pixels((2, 1, *size_hw))
        for static in (False, True):
            np.testing.assert_allclose(run_openvino(fused, pixels, static=static), run_openvino(plain, pixels), 0, 1e-3)


def test_first_layer_stays_in_float32_if_it_cannot_read_the_pixels():
    stem = RGB_STEM.replace("Div(centered, std)", "Tanh(centered)")
    quantized = quantize_graph(build_network_graph(*BODIES["residual"][:2], stem), [generate_pixels((1, 48, 48, 3))])
    assert count_int8_layers(quantized) == 3


def test_graph_with_only_an_output_layer_is_not_quantized():
    graph = build_graph("pixels = Cast<to=1>(image) density = Conv(pixels, head)", {"head": (1, 1, 3, 3)}, "N,1,H,W")
    assert quantize_graph(graph, []) is None


def test_gptq_has_less_output_error_than_nearest_rounding():
    rng = np.random.default_rng(0)
    inputs = (3 + rng.normal(size=(2000, 20)) @ rng.normal(size=(20, 150))).astype(np.float32)
    weights = rng.normal(size=(1, 8, 150)).astype(np.float32)
    covariance = np.cov(inputs.T, dtype=np.float32)
    values, scales, bias = quantize_weights(
        weights, inputs.mean(0)[None], covariance[None], partners=np.arange(150), damping=0.003
    )
    exact = weights[0].T / scales
    error = inputs @ (values[0].T - exact) + bias / scales
    assert np.abs(values).max() <= 64
    assert error.std() < 0.3 * (inputs @ (exact.round() - exact)).std()
    np.testing.assert_allclose(error.mean(0), 0, atol=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_paired_weights_use_the_int8_range_and_their_sums_fit_int16(seed):
    rng, partners = np.random.default_rng(seed), np.arange(96) ^ 1
    inputs = rng.normal(size=(500, 10)) @ rng.normal(size=(10, 96))
    weights = rng.laplace(size=(1, 200, 96)).astype(np.float32)
    for covariance in (np.cov(inputs.T)[None], None):
        quantized = quantize_weights(weights, inputs.mean(0)[None], covariance, partners=partners, damping=1e-5)
        values = quantized.values.astype(int)
        assert 255 * np.abs(values + values[..., partners]).max() < 2**15
        assert np.median(np.abs(values).max(axis=2)) > 90


def test_bfloat16_emulation_rounds_operands_and_output():
    nodes = "pixels = Cast<to=1>(image) roots = Sqrt(pixels) density = Conv(roots, head)"
    graph, pixels = build_graph(nodes, {"head": (1, 1, 1, 1)}, "N,1,H,W"), generate_pixels((1, 1, 16, 16))
    weight = numpy_helper.to_array(onnx.load_from_string(graph).graph.initializer[0])
    expected = np.sqrt(pixels, dtype=np.float32).astype(ml_dtypes.bfloat16) * weight.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(run_openvino(emulate_bfloat16(graph), pixels), expected.astype(np.float32))


@pytest.fixture(scope="module")
def quantized_model():
    return quantize_model(load_model("mcnn-b"), generate_images(0, 4, (512, 512)), generate_images(1, 3, (240, 320)))


def test_quantized_model_is_saved_and_counts_in_int8(quantized_model, photo, tmp_path):
    manifest = save_model(str(tmp_path), quantized_model)
    assert manifest.drift.keys() == {"int8", "bfloat16"}
    assert all(0 < drift < MAX_RELATIVE_DRIFT for drift in manifest.drift.values())
    fast, exact = (Counter(tmp_path, device="cpu", precision=precision) for precision in ("auto", "float32"))
    assert fast.precision == "int8"
    assert fast.count(photo).count == pytest.approx(exact.count(photo).count, rel=0.02)


def test_new_and_bundled_int8_graphs_have_unique_node_names(quantized_model):
    """ONNX Runtime rejects a graph with duplicates."""
    for model in (quantized_model, *map(load_model, ("mobilenet", "mcnn-a", "mcnn-b"))):
        names = [node.name for node in onnx.load_from_string(model.int8_graph).graph.node if node.name]
        assert len(set(names)) == len(names) > 0


def test_max_pool_after_a_matrix_layer_is_quantized():
    body = """mixed = MatMul(stem, a)
        activated = Relu(mixed)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(activated)
        features = Conv(pooled, b)"""
    graph, pixels = build_network_graph(body, {"a": (24, 24), "b": (16, 16, 1, 1)}), generate_pixels((4, 48, 48, 3))
    expected = run_reference(graph, pixels)
    assert np.abs(run_openvino(quantize_graph(graph, [pixels]), pixels) - expected).mean() < 0.05 * expected.std()


def test_int8_graph_without_the_marker_needs_vnni(quantized_model, monkeypatch):
    graph = onnx.load_from_string(quantized_model.int8_graph)
    assert graph.metadata_props.pop().key == NON_SATURATING_MARKER
    unmarked = replace(quantized_model, int8_graph=graph.SerializeToString())
    monkeypatch.setitem(cpu_features, "AVX512VNNI", False)
    assert "int8" in list_cpu_precisions(quantized_model)
    assert "int8" not in list_cpu_precisions(unmarked)
    monkeypatch.setitem(cpu_features, "AVX512VNNI", True)
    assert "int8" in list_cpu_precisions(unmarked)


def test_too_few_calibration_pixels_remove_the_int8_graph(quantized_model):
    model = quantize_model(quantized_model, generate_images(0, 1, (96, 128)), [])
    assert (model.int8_graph, model.manifest.int8_hash, list(model.manifest.drift)) == (None, None, ["bfloat16"])
    with pytest.raises(ValueError, match="calibration_images is empty"):
        quantize_model(quantized_model, [], [])


def test_import_disables_telemetry_and_restores_the_environment():
    script = """
import os, sys
from headcount.inference.backends.openvino import get_core
from openvino_telemetry.utils.sender import TelemetrySender
from openvino_telemetry.utils.opt_in_checker import ConsentCheckResult, OptInChecker
OptInChecker.check = lambda *args, **kwargs: ConsentCheckResult.ACCEPTED
sent = []
TelemetrySender.send = lambda *args: sent.append(args)
before = dict(os.environ)
get_core().available_devices
print(len(sent), dict(os.environ) == before)
"""
    environment = {name: value for name, value in os.environ.items() if name != "OPENVINO_TELEMETRY_OPTOUT"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "0 True\n"


def test_a_dense_layer_with_many_inputs_is_quantized_without_their_covariance():
    """The covariance of these 65,536 inputs would take 17 GB."""
    body = """flat = Flatten(stem)
              logits = Gemm<transB=1>(flat, a)
              axes = Constant<value=int64[2] {2,3}>()
              gate = Unsqueeze(logits, axes)
              features = Add(stem, gate)"""
    graph = build_network_graph(body, {"a": (16, 16 * 64 * 64)})
    quantized = quantize_graph(graph, [generate_pixels((8, 128, 128, 3), seed) for seed in range(8)])
    assert count_int8_layers(quantized) == 2
    pixels = generate_pixels((2, 128, 128, 3), seed=9)
    actual, expected = run_openvino(quantized, pixels), run_openvino(graph, pixels)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
