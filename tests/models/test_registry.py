"""Building networks by name, the contract's checks, and pretrained backbones."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from headcount import Counter
from headcount.errors import DeviceError, FormatError, SettingsError, StorageError
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import load_model, save_model
from headcount.models.registry import build_network, describe_network, load_network, load_pretrained_backbone
from headcount.training.recipe import load_recipe
from headcount.training.run import TrainingRun
from headcount.training.trainer import run_training
from support.custom_network import AttentionNetwork, EncoderDecoder, PatchNetwork
from support.factories import write_file
from support.local_training import CPU, load_annotations, train_in_process

ARCHITECTURE = "support.custom_network:AttentionNetwork"


def set_input_spec(network, **values):
    network.input_spec = values
    return network


@pytest.fixture(scope="module")
def external_model_directory(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("external")
    recipe = load_recipe(str(write_file(directory / "recipe.toml", f'architecture = "{ARCHITECTURE}"\npasses = 2')))
    save_model(str(directory / "model"), train_in_process(table, directory / "model", recipe))
    return directory / "model"


@pytest.mark.parametrize(
    ("network", "stride", "alignment"),
    [
        (AttentionNetwork(), 8, 8),
        (EncoderDecoder(), 2, 8),
        (PatchNetwork(3), 3, 3),
        (PatchNetwork(14, tile_size=56), 14, 14),
        (nn.Conv2d(3, 1, 1), 1, 1),
        (set_input_spec(EncoderDecoder(), alignment=48), 2, 48),
    ],
)
def test_stride_and_alignment_are_measured(network, stride, alignment):
    config = describe_network(network, "package:Network", {}, "none")
    assert (config.stride, config.input_spec.alignment) == (stride, alignment)
    assert all(module.training for module in network.modules())


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Conv2d(3, 2, 1), r"returns \(1, 2, 128, 128\)"),
        (nn.Conv2d(3, 1, 3), r"returns \(1, 1, 126, 126\)"),
        (nn.Conv2d(1, 1, 1), r"fails on an input of shape \(1, 3, 128, 128\)"),
        (nn.MaxPool2d(2, return_indices=True), "returns no tensor"),
        (set_input_spec(PatchNetwork(8, tile_size=128)), "set `alignment` or `tile_size`"),
        (set_input_spec(EncoderDecoder(), tile_size=40, alignment=16), "multiple of the alignment, 16"),
        (set_input_spec(EncoderDecoder(), tilesize=32), "did you mean 'tile_size'"),
    ],
)
def test_contract_violation_is_rejected(network, message):
    with pytest.raises(SettingsError, match=message):
        describe_network(network, "package:Network", {}, "none")


@pytest.mark.parametrize(
    ("architecture", "model_kwargs", "message"),
    [
        ("mcn", {}, "did you mean 'mcnn'"),
        ("missing_package:Network", {}, "cannot import .*missing_package"),
        ("support.custom_network:Missing", {}, "cannot import .*Missing"),
        (ARCHITECTURE, {"depth": 2}, "unexpected keyword argument 'depth'"),
        ("builtins:dict", {}, "must build a torch.nn.Module, not dict"),
    ],
)
def test_invalid_architecture_is_rejected(architecture, model_kwargs, message):
    with pytest.raises(SettingsError, match=message):
        build_network(architecture, model_kwargs)


def test_external_network_counts_without_its_source_or_torch(external_model_directory, tmp_path):
    script = """
import json, sys, numpy as np, headcount
count = headcount.Counter(sys.argv[1], device="cpu").count(np.full((50, 70, 3), 90, np.uint8)).count
print(json.dumps([count, sorted({"torch", "support"} & set(sys.modules))]))
"""
    command = [sys.executable, "-c", script, external_model_directory]
    count, imported_modules = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=tmp_path).stdout)
    assert imported_modules == []
    assert count == pytest.approx(Counter(external_model_directory).count(np.full((50, 70, 3), 90, np.uint8)).count)


def test_external_network_is_imported_only_if_named(external_model_directory):
    model = load_model(external_model_directory)
    for architecture in (None, "support.custom_network:EncoderDecoder"):
        with pytest.raises(SettingsError, match=f"pass architecture='{ARCHITECTURE}'"):
            load_network(model, architecture)
    assert isinstance(load_network(model, ARCHITECTURE), AttentionNetwork)


def test_unnamed_external_network_does_not_use_a_gpu(external_model_directory, monkeypatch, caplog):
    monkeypatch.setattr("headcount.inference.backend_selection.has_cuda", lambda: True)
    with caplog.at_level("INFO", "headcount"):
        assert Counter(external_model_directory).device == "cpu"
    assert f"architecture='{ARCHITECTURE}'" in caplog.text
    with pytest.raises(DeviceError, match=f"architecture='{ARCHITECTURE}'"):
        Counter(external_model_directory, device="cuda")


@pytest.fixture
def checkpoint():
    torch.manual_seed(0)
    return timm.create_model("mobilenetv4_conv_small", num_classes=0).state_dict()


def test_backbone_file_is_trained_on_and_then_fine_tuned_without_it(checkpoint, table, tmp_path, photo):
    path, model = write_file(tmp_path / "backbone.safetensors", safetensors.torch.save(checkpoint)), None
    key = "blocks.2.0.pw_exp.conv.weight"
    recipe_path = write_file(
        tmp_path / "recipe.toml", f'architecture = "mobilenet"\npretrained = "{path}"\ncolumns = []\ncolumn_share = 0'
    )
    for index, recipe_name in enumerate((str(recipe_path), "finetune")):
        recipe = load_recipe(recipe_name, passes=2, batch=2, least_steps=0)
        run = TrainingRun.create(str(tmp_path / str(index)), recipe, load_annotations(table), model)
        model = run_training(run, CPU, callback=lambda event: None)
        assert model.manifest.network.architecture == "mobilenet"
        assert Counter(model).count(photo).count > 0
        assert np.corrcoef(model.weights[f"backbone.{key}"].ravel(), checkpoint[key].ravel())[0, 1] > 0.95
        path.unlink(missing_ok=True)


def test_unsuitable_backbone_file_is_rejected(checkpoint, tmp_path):
    del checkpoint["bn1.running_var"]
    path = write_file(tmp_path / "backbone.safetensors", safetensors.torch.save(checkpoint))
    with pytest.raises(FormatError, match=r"does not match MobileNetCounter.*bn1\.running_var"):
        load_pretrained_backbone(build_network("mobilenet", {}), str(path))
    with pytest.raises(SettingsError, match="needs a network with a backbone, not MCNN"):
        load_pretrained_backbone(build_network("mcnn", {}), str(path))
    with pytest.raises(FormatError, match="not a safetensors file"):
        load_pretrained_backbone(build_network("mobilenet", {}), str(write_file(path, "text")))


def test_pretrained_batch_norm_statistics_match_the_activations(datasets):
    """A wrong input normalization or layer order would make the variances differ from the stored statistics."""
    network, ratios = build_network("mobilenet", {}).eval(), {}
    try:
        load_pretrained_backbone(network, "timm/mobilenetv4_conv_small.e2400_r224_in1k")
    except StorageError:
        pytest.skip("huggingface.co cannot be reached")

    def record_variance_ratio(norm, inputs):
        ratios[norm] = (inputs[0].var(dim=(0, 2, 3)) / (norm.running_var + 1e-12)).median().item()

    for module in network.backbone.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_pre_hook(record_variance_ratio)
    paths = sorted(datasets.glob("shanghaitech/part_B*/train_data/images/*"))[:12]
    crops = np.stack([load_image(path).rgb[400:624, 400:624] for path in paths])
    with torch.no_grad():
        network(torch.tensor(crops).permute(0, 3, 1, 2) / 255)
    assert len(ratios) == 28
    assert all(0.4 < ratio < 2.5 for ratio in ratios.values()), ratios
