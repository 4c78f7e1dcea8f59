"""Bundled models, version 1 directories, and corrupt directories."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from headcount import Counter
from headcount.cli.export_schemas import build_schema_exports
from headcount.errors import SettingsError
from headcount.inference.backends.torch import TorchBackend
from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import BUNDLED_MODELS, load_model, save_model
from headcount.models.registry import load_network
from headcount.schemas.manifest import InputSpec, ModelConfig
from headcount.training.recipe import Recipe, load_recipe
from support.factories import encode_image, write_file

BUNDLED_DIRECTORY = files("headcount.models") / "bundled"
VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/v1/bucket/models"


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_has_a_card_and_no_large_file(name):
    assert (BUNDLED_DIRECTORY / name / "README.md").is_file()
    assert max(len(file.read_bytes()) for file in (BUNDLED_DIRECTORY / name).iterdir()) < 50e6


@pytest.mark.parametrize("name", ["mcnn-a", "mcnn-b"])
def test_bundled_mcnn_was_trained_with_its_recipe(name):
    stored_values = {"architecture": "mcnn"} | load_model(name).manifest.provenance.recipe
    assert Recipe.model_validate(stored_values).model_dump() == load_recipe(name).model_dump()


def test_model_list_marks_the_default(headcount):
    lines = headcount("model", "list", "--json").lines
    assert [line["name"] for line in lines] == list(BUNDLED_MODELS)
    assert [line["name"] for line in lines if line["default"]] == [load_model("default").name]
    assert "(default)" in headcount("model", "list").out


@pytest.mark.parametrize("name", ["mcnn", "mobilenet"])
def test_version_1_weights_load_into_the_torch_module(name, photo):
    model, image = load_model(VERSION_1_DIRECTORY / name), load_image(np.asarray(photo)[:101, :143])
    backend = TorchBackend(load_network(model), bfloat16=False)
    (density,) = predict_density_maps(backend, model.manifest.network, [image], None)
    np.testing.assert_allclose(density, Counter(model, device="cpu", precision="float32").count(image).density, 2e-3)


@pytest.mark.parametrize("name", ["mcnn", "mobilenet"])
def test_version_1_model_keeps_its_hashes_and_method_key_when_saved(name, tmp_path):
    document = json.loads((VERSION_1_DIRECTORY / name / "manifest.json").read_text())
    save_model(str(tmp_path), load_model(VERSION_1_DIRECTORY / name))
    manifest = load_model(tmp_path).manifest
    assert (manifest.weights_hash, manifest.graph_hash) == (document["weights_hash"], document["graph_hash"])
    interval = document["interval"] and " ".join(f"{key}={value}" for key, value in document["interval"].items())
    assert manifest.get_method_key() == f"{json.dumps(document['network'], separators=(',', ':'))} {interval}"


def test_version_2_method_key_is_pinned():
    config = ModelConfig(architecture="a:B", model_kwargs={"y": 1, "x": 2}, stride=8, input_spec=InputSpec(alignment=8))
    changes = {"network": config, "version_1_network": None, "interval": None}
    manifest = load_model("mcnn-a").manifest.model_copy(update=changes)
    assert manifest.get_method_key() == '["a:B",[["x",2],["y",1]],8,"none",[8,null,1024,1,64,3]] None'


def test_unknown_architecture_counts_with_its_graph(photo, tmp_path):
    save_model(str(tmp_path), load_model("mcnn-a"))
    document = json.loads((tmp_path / "manifest.json").read_text())
    document["network"]["architecture"] = "future-network"
    write_file(tmp_path / "manifest.json", json.dumps(document))
    assert Counter(tmp_path).count(photo).count == Counter("mcnn-a", device="cpu").count(photo).count
    with pytest.raises(SettingsError, match="'future-network', which this release can run only as an ONNX graph"):
        load_network(load_model(tmp_path))


def update_json(**changes):
    return lambda data: json.dumps(json.loads(data) | changes)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("manifest.json", None, "no manifest.json"),
        ("manifest.json", lambda data: data[:50], "not a JSON object"),
        ("manifest.json", lambda data: "[1]", "not a JSON object"),
        ("manifest.json", update_json(format_version=99, unknown_key=1), "format version 99"),
        ("manifest.json", update_json(network={"stride": 8}), "network.stride"),
        ("manifest.json", update_json(network={"columns": ["small"]}), "do not match"),
        ("manifest.json", update_json(network={"architecture": "future-network"}), "network.architecture"),
        ("weights.safetensors", None, "weights.safetensors is missing"),
        ("weights.safetensors", lambda data: data[:-1] + b"\x01", "weights.safetensors does not match"),
        ("model.onnx", lambda data: data[:999], "model.onnx does not match"),
    ],
)
def test_corrupt_directory_is_rejected_with_the_cause(headcount, photo, tmp_path, name, corrupt, message):
    directory = shutil.copytree(BUNDLED_DIRECTORY / "mcnn-a", tmp_path / "m")
    path = directory / name
    write_file(path, corrupt(path.read_bytes())) if corrupt else path.unlink()
    image = write_file(tmp_path / "a.jpg", encode_image(photo, "JPEG"))
    assert headcount("count", image, "--model", directory).matches_error(message, directory)


def test_exported_schemas_are_current():
    stored = {path.name: path.read_text() for path in (Path(__file__).parents[2] / "schemas").iterdir()}
    assert stored == build_schema_exports(), "run: python -m headcount.cli.export_schemas schemas"
