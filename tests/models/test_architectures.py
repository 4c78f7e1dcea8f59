"""One contract for every architecture, bundled or external: torch, the stored graph and the standalone graph agree."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from headcount import Counter
from headcount.export.onnx_export import export_network
from headcount.export.standalone import build_standalone_graph
from headcount.inference.backends.openvino import OpenVinoBackend
from headcount.inference.backends.torch import TorchBackend, fold_batch_norms
from headcount.inference.prediction import predict_density_maps
from headcount.inference.tiling import predict_tiled
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import load_model, save_model
from headcount.models.registry import ARCHITECTURES, build_network, describe_network, load_network
from headcount.schemas.manifest import Provenance

EXTERNAL = "support.custom_network"
MODEL_KWARGS = {name: {} for name in ARCHITECTURES} | {
    "dinov2": {"tile_size": 64},
    f"{EXTERNAL}:AttentionNetwork": {"width": 8},
    f"{EXTERNAL}:EncoderDecoder": {},
    f"{EXTERNAL}:PatchNetwork": {"patch_size": 3},
}
CONVOLUTIONAL = ["mcnn", "mobilenet", "mobilenet-fpn", "mscnn", "crowdnet"]


def make_noise(*shape):
    return np.random.default_rng(shape).integers(256, size=(*shape, 3), dtype=np.uint8)


def assert_maps_close(actual, expected, tolerance=2e-3):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance * expected.max())


@pytest.fixture(scope="module")
def exports():
    """Exporting takes seconds, so each architecture is exported once however pytest orders the parameters."""
    return {}


@pytest.fixture(params=MODEL_KWARGS)
def exported(request, exports, tmp_path_factory):
    if request.param not in exports:
        exports[request.param] = export_random_network(request.param, tmp_path_factory.mktemp("model"))
    return exports[request.param]


def export_random_network(architecture, directory):
    torch.manual_seed(0)
    network = build_network(architecture, MODEL_KWARGS[architecture])
    config = describe_network(network, architecture, MODEL_KWARGS[architecture], "none")
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.bias.normal_(std=0.3)
        network(torch.rand(4, 3, *[config.input_spec.tile_size or 64] * 2))  # Gives each batch norm statistics to fold.
    save_model(str(directory), export_network(network, config, Provenance(training_data="none")))
    assert network.training
    model = load_model(directory)
    counter = Counter(model, device="cpu", precision="float32", threads=1)
    return SimpleNamespace(network=network.eval(), config=config, model=model, directory=directory, counter=counter)


@pytest.mark.parametrize("size_hw", [(1, 1), (5, 7), (64, 96), (67, 141)])
def test_backends_agree_at_any_size(exported, size_hw):
    """The smallest size comes first, because OpenVINO specializes kernels on their first input."""
    import onnxruntime

    config, rgb = exported.config, make_noise(2, *size_hw)
    images = [load_image(array) for array in rgb]
    expected = predict_density_maps(TorchBackend(exported.network, bfloat16=False), config, images, None)
    assert expected.shape == (2, *(-(-side // config.stride) for side in size_hw))
    assert_maps_close(np.stack([result.density for result in exported.counter.count_many(images)]), expected)
    if not hasattr(exported, "session"):
        exported.session = onnxruntime.InferenceSession(build_standalone_graph(exported.model))
    counts, density = exported.session.run(["count", "density"], {"image": rgb})
    assert_maps_close(density[:, 0], expected, tolerance=1e-2)  # Luma may round differently from Pillow's.
    assert counts == pytest.approx(expected.sum((1, 2)), rel=5e-3)


def test_stored_weights_rebuild_the_network(exported):
    rgb = torch.rand(1, 3, *[exported.config.input_spec.tile_size or 96] * 2)
    with torch.no_grad():
        actual = load_network(exported.model, exported.config.architecture)(rgb)
        assert_maps_close(actual.numpy(), exported.network(rgb).numpy())


def test_directory_has_a_valid_small_graph_without_source_paths(exported, tmp_path):
    graph_path = exported.directory / "model.onnx"
    onnx.checker.check_model(graph_path, full_check=True)
    assert all(path.stat().st_size < 50e6 for path in exported.directory.iterdir())
    assert str(Path(__file__).parents[2]).encode() not in graph_path.read_bytes()
    assert b"site-packages" not in graph_path.read_bytes()
    assert save_model(str(tmp_path), pickle.loads(pickle.dumps(exported.model))) == exported.model.manifest


def test_training_step_gives_every_parameter_a_finite_gradient(exported):
    network = load_network(exported.model, exported.config.architecture).train()
    rgb = torch.rand(2, 3, *[exported.config.input_spec.tile_size or 96] * 2)
    network(rgb).square().sum().backward()
    if hasattr(network, "predict_count"):
        network.predict_count(rgb).sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("exported", ARCHITECTURES, indirect=True)
def test_folded_channels_last_network_equals_the_original(exported):
    network, size = fold_batch_norms(load_network(exported.model)), exported.config.input_spec.tile_size or 96
    pixels = load_image(make_noise(size, size)).get_pixels(exported.config.input_spec.channels)[None]
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
    expected = TorchBackend(exported.network, bfloat16=False)(pixels)
    assert_maps_close(TorchBackend(network, bfloat16=False, channels_last=True)(pixels), expected)


@pytest.mark.parametrize("exported", ARCHITECTURES, indirect=True)
def test_head_is_float32_under_autocast_and_starts_at_the_mean_density(exported):
    network, size = load_network(exported.model), exported.config.input_spec.tile_size or 64
    network.initialize_output(0.01)
    torch.nn.init.zeros_(network.head.weight)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        density = network(torch.rand(1, 3, size, size))
    cell_count = size // exported.config.stride
    torch.testing.assert_close(density, torch.full((1, 1, cell_count, cell_count), 0.01), rtol=1e-4, atol=0)
    assert network.get_last_layers()[-1] is network.head


@pytest.mark.parametrize("exported", CONVOLUTIONAL, indirect=True)
def test_graph_has_no_operator_that_blocks_fusion(exported):
    operators = {node.op_type for node in onnx.load_from_string(exported.model.graph).graph.node}
    assert "Softplus" in operators
    assert not operators & {"BatchNormalization", "Where"}


@pytest.mark.parametrize("exported", CONVOLUTIONAL, indirect=True)
@pytest.mark.parametrize("size_hw", [(37, 1803), (1650, 30)])
def test_tiles_equal_the_whole_image(exported, size_hw):
    config = exported.config
    pixels = load_image(make_noise(*size_hw)).get_pixels(config.input_spec.channels)[None]
    whole, tiled = (
        config.model_copy(update={"input_spec": config.input_spec.model_copy(update={"max_tile_size": size})})
        for size in (2048, 320)
    )
    backend = OpenVinoBackend(exported.model, "float32", 1)
    # mobilenet-fpn's `context` is shorter than its receptive field.
    tolerance = 0.03 if config.architecture == "mobilenet-fpn" else 1e-3
    actual, expected = predict_tiled(backend, pixels, tiled), predict_tiled(backend, pixels, whole)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize("exported", ["dinov2"], indirect=True)
def test_large_network_stores_float16_weights_once(exported):
    import onnxruntime

    assert exported.model.weights["backbone.blocks.0.attn.qkv.weight"].dtype == np.float16
    assert (exported.directory / "model.onnx").stat().st_size < 1e6
    tiles = make_noise(1, 64, 64)
    (density,) = onnxruntime.InferenceSession(exported.directory / "model.onnx").run(None, {"image": tiles})
    assert_maps_close(density[0, 0], exported.counter.count(tiles[0]).density)


@pytest.mark.parametrize("exported", [f"{EXTERNAL}:AttentionNetwork", f"{EXTERNAL}:PatchNetwork"], indirect=True)
def test_counter_handles_another_stride(exported):
    counter, rgb = exported.counter, make_noise(50, 70)
    result, left_mask = counter.count(rgb), np.tile(np.arange(70) < 31, (50, 1))
    assert result.stride == exported.config.stride != 4
    assert sum(counter.count(rgb, mask).count for mask in (left_mask, ~left_mask)) == pytest.approx(result.count)
    assert result.points_xy.shape == (round(result.count), 2)
    assert ((result.points_xy >= 0) & (result.points_xy <= (70, 50))).all()
