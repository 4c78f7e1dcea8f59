"""`headcount model export`, and `headcount model import` of ONNX files."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from headcount import Counter
from headcount.inference.backends.torch import TorchBackend
from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import BUNDLED_MODELS, load_model
from headcount.models.registry import load_network
from support.factories import write_file

DYNAMIC_INPUT = "float[N, 3, H, W] rgb"
CONVOLUTION = "output = Conv <strides = [8, 8]> (rgb, kernel)"
KERNEL = np.random.default_rng(0).random((1, 3, 8, 8), np.float32) / 100


def write_network(path, inputs=DYNAMIC_INPUT, body=CONVOLUTION, *, kernel=KERNEL, opset=18, **save_options):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} network ({inputs}) => (float[N, C, h, w] output) {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(kernel, "kernel"))
    onnx.save(model, path, **save_options)
    return path


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_exported_file_counts_in_onnx_runtime(headcount, name, photo, tmp_path):
    import onnxruntime

    path, rgb = tmp_path / "m.onnx", np.asarray(photo)[:237, :318]
    assert headcount("model", "export", name, path).status == 0
    onnx.checker.check_model(path, full_check=True)
    batch = np.stack([rgb, rgb[::-1]])
    counts, density = onnxruntime.InferenceSession(path).run(["count", "density"], {"image": batch})
    counter = Counter(name, device="cpu", precision="float32")
    expected = np.stack([result.density for result in counter.count_many(list(batch))])
    if name == "accurate":  # OpenVINO's softplus gives up to 4e-6 for its empty cells, so torch is the reference.
        backend, images = TorchBackend(load_network(counter.model), bfloat16=False), list(map(load_image, batch))
        openvino_density, expected = (
            expected,
            predict_density_maps(backend, counter.model.manifest.network, images, None),
        )
        np.testing.assert_allclose(openvino_density, expected, rtol=2e-3, atol=1e-5)
    assert counts == pytest.approx(expected.sum(axis=(1, 2)), rel=2e-3, abs=1e-3)
    assert density.shape[2:] == expected.shape[1:]


def test_exported_file_is_imported(headcount, photo, tmp_path):
    path = tmp_path / "m.onnx"
    assert headcount("model", "export", "mcnn-b", path).status == 0
    assert headcount("model", "export", "mcnn-a", path).matches_error("exists", "--overwrite")
    assert headcount("model", "export", "mcnn-a", path, "--overwrite").status == 0
    assert headcount("model", "import", path, tmp_path / "m").status == 0
    expected = Counter("mcnn-a", precision="float32").count(photo).count
    assert Counter(tmp_path / "m").count(photo).count == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "tile_size"),
    [
        ({}, None),
        ({"opset": 11}, None),
        ({"inputs": "float[1, 3, H, W] rgb"}, None),
        ({"inputs": "float[1, 3, 64, 64] rgb"}, 64),
        ({"save_as_external_data": True, "location": "network.onnx.data", "size_threshold": 0}, None),
    ],
)
def test_float_network_is_imported_and_exported(headcount, photo, tmp_path, options, tile_size):
    import onnxruntime

    path, directory = write_network(tmp_path / "network.onnx", **options), tmp_path / "m"
    assert headcount("model", "import", path, directory).status == 0
    for source in tmp_path.glob("network.*"):
        source.unlink()
    config, rgb = load_model(directory).manifest.network, np.asarray(photo)
    assert (config.stride, config.input_spec.tile_size) == (8, tile_size)
    expected = np.einsum("yixjc,cij->yx", rgb.reshape(30, 8, 40, 8, 3) / 255, KERNEL[0])
    np.testing.assert_allclose(Counter(directory).count(rgb).density, expected, rtol=1e-4)
    assert headcount("model", "export", directory, path).status == 0
    (density,) = onnxruntime.InferenceSession(path).run(["density"], {"image": rgb[None]})
    np.testing.assert_allclose(density[0, 0], expected, rtol=1e-4)


def test_imported_networks_have_distinct_hashes_and_cannot_be_fine_tuned(headcount, table, tmp_path):
    for name, kernel in (("a", KERNEL), ("b", 2 * KERNEL)):
        path = write_network(tmp_path / "network.onnx", kernel=kernel)
        assert headcount("model", "import", path, tmp_path / name).status == 0
    assert load_model(tmp_path / "a").manifest.weights_hash != load_model(tmp_path / "b").manifest.weights_hash
    assert headcount("finetune", table, tmp_path / "out", "--model", tmp_path / "a").matches_error("ONNX graph")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "float[N, 1, H, W] rgb"}, "expected float32 RGB of shape (N, 3, H, W)"),
        ({"inputs": "float[N, 3, 48, 64] rgb"}, "height 48 and width 64"),
        ({"inputs": f"{DYNAMIC_INPUT}, float[1] scale"}, "2 inputs"),
        ({"kernel": np.concatenate([KERNEL, KERNEL])}, "returns (1, 2, 16, 16)"),
        ({"body": "output = Conv(rgb, kernel)"}, "returns (1, 1, 121, 121)"),
        (
            {
                "inputs": "float[1, 3, 64, 64] rgb",
                "body": """cells = Conv <strides = [8, 8]> (rgb, kernel)
                    shape = Constant <value_ints = [1, 1, 8, 8]> ()
                    output = Reshape(cells, shape)""",
            },
            "dynamic batch dimension",
        ),
        ({"save_as_external_data": True, "location": "data/weights", "size_threshold": 0}, "in the same directory"),
    ],
)
def test_contract_violation_is_rejected(headcount, tmp_path, options, message):
    (tmp_path / "data").mkdir()
    path = write_network(tmp_path / "network.onnx", **options)
    assert headcount("model", "import", path, tmp_path / "m").matches_error(path, message)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("content", ["", "text"])
def test_unreadable_file_is_rejected(headcount, tmp_path, content):
    path = write_file(tmp_path / "network.onnx", content)
    assert headcount("model", "import", path, tmp_path / "m").matches_error(path, "not a readable ONNX file")
