"""MCNN against a direct implementation of the paper, its CPU fast paths, and the reference weights."""

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from headcount import Counter
from headcount.models.architectures._cpu_pooling import _max_pool, convolve_and_pool
from headcount.models.architectures.mcnn import MCNN
from headcount.models.model_directory import load_model
from support.factories import write_file

PAPER_COLUMNS = {
    "large": [(9, 16), (7, 32), (7, 16), (7, 8)],
    "medium": [(7, 20), (5, 40), (5, 20), (5, 10)],
    "small": [(5, 24), (3, 48), (3, 24), (3, 12)],
}


def compute_paper_logits(weights, image):
    """Apply the paper's layers up to the output activation. `weights` has version 1's names."""
    weights, column_outputs = {name: torch.tensor(value) for name, value in weights.items()}, []
    for name, layers in PAPER_COLUMNS.items():
        features = image
        for index, (kernel_size, out_channels) in enumerate(layers):
            weight, bias = (weights[f"columns.{name}.{index}.{kind}"] for kind in ("weight", "bias"))
            assert weight.shape == (out_channels, features.shape[1], kernel_size, kernel_size)
            features = F.conv2d(features, weight, bias, padding=kernel_size // 2).relu()
            features = F.max_pool2d(features, 2) if index < 2 else features
        column_outputs.append(features)
    return F.conv2d(torch.cat(column_outputs, 1), weights["head.weight"], weights["head.bias"])


def get_folded_weights(network):
    network.fold_batch_norm()
    return {
        name.replace(".conv.", ".").replace(".norm.", "."): parameter.detach().numpy()
        for name, parameter in network.named_parameters()
    }


def test_batch_norm_folds_into_the_paper_layers():
    torch.manual_seed(0)
    network, luma = MCNN().requires_grad_(False), torch.randint(256, (4, 1, 48, 64))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.bias.normal_(std=0.3)
    training_output, eval_output = network(luma / 255), network.eval()(luma / 255)
    expected = F.softplus(compute_paper_logits(get_folded_weights(network), (luma - 115) / 64))
    torch.testing.assert_close(eval_output, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(network(luma / 255), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(training_output, expected, rtol=0.02, atol=0.02)


def test_torch_export_needs_no_folding():
    torch.manual_seed(0)
    network, rgb = MCNN(columns=["small"]).requires_grad_(False), torch.rand(2, 3, 17, 22)
    network(rgb)  # Updates the batch norm statistics.
    torch.testing.assert_close(torch.export.export(network.eval(), (rgb,)).module()(rgb), network(rgb))


def test_merged_head_averages_the_column_logits():
    torch.manual_seed(0)
    network, rgb = MCNN().eval(), torch.rand(2, 3, 16, 16)
    pretraining = network.create_pretraining_module()
    column_maps = pretraining(rgb)
    column_maps.sum().backward()
    assert all(parameter.grad is not None for parameter in pretraining.parameters())
    pretraining.merge_heads()
    torch.testing.assert_close(network(rgb), F.softplus(column_maps.expm1().log().mean(1, keepdim=True)))


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_cpu_max_pool_equals_torch(dtype, height, width, batch_size):
    generator = torch.Generator().manual_seed(height * width)
    features = torch.randn(batch_size, 20, height, width, generator=generator).round(decimals=1) + 0.01
    features = features.to(dtype).requires_grad_()
    outputs = _max_pool(features), F.max_pool2d(features, 2, ceil_mode=True)
    gradient = torch.randn(outputs[0].shape, generator=generator).to(dtype)
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(output, features, gradient)[0] for output in outputs))


@pytest.mark.parametrize("kernel_size", [5, 7, 9])
def test_first_layer_fast_path_equals_torch(kernel_size):
    torch.manual_seed(0)
    conv, luma = torch.nn.Conv2d(1, 20, kernel_size, padding="same"), torch.randn(2, 1, 12, 18)
    outputs = convolve_and_pool(luma, conv.weight, conv.bias), F.max_pool2d(conv(luma), 2)
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(output.square().mean(), [conv.weight, conv.bias]) for output in outputs]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["mcnn-a", "mcnn-b"])
def test_bundled_mcnn_is_the_paper_network(name, photo):
    weights = load_model(name).weights
    assert sum(value.size for value in weights.values()) == 127_953
    luma = torch.tensor(np.asarray(photo.convert("L")))[None, None]
    expected = F.softplus(compute_paper_logits(weights, (luma - 115.0) / 64)).sum().item()
    assert Counter(name, precision="float32").count(photo).count == pytest.approx(expected, rel=1e-3)


def test_reference_weights_are_imported(headcount, photo, tmp_path):
    torch.manual_seed(0)
    weights, path = get_folded_weights(MCNN()), tmp_path / "weights.h5"
    weights = {name: value + 1 if name.endswith("bias") else value for name, value in weights.items()}
    weights["head.weight"] = np.abs(weights["head.weight"])
    with h5py.File(path, "w") as file:
        for kind in ("weight", "bias"):
            file[f"DME.fuse.0.conv.{kind}"] = weights[f"head.{kind}"]
            for branch, column in enumerate(PAPER_COLUMNS, 1):
                for index, source_index in enumerate((0, 2, 4, 5)):
                    file[f"DME.branch{branch}.{source_index}.conv.{kind}"] = weights[f"columns.{column}.{index}.{kind}"]
    assert headcount("model", "import", path, tmp_path / "m").status == 0
    luma = torch.tensor(np.asarray(photo.convert("L"))).float()[None, None]
    expected = compute_paper_logits(weights, luma).relu().sum().item()
    assert Counter(tmp_path / "m", precision="float32").count(photo).count == pytest.approx(expected, rel=1e-3)

    assert headcount("model", "import", path, tmp_path / "m").matches_error("already contains a model")
    assert headcount("model", "import", path, tmp_path, "--overwrite").matches_error("not part of a model directory")
    with h5py.File(path, "a") as file:
        del file["DME.branch2.4.conv.bias"]
    assert headcount("model", "import", path, tmp_path / "n").matches_error("DME.branch2.4.conv.bias", "(20,)")
    assert headcount("model", "import", write_file(path, "text"), tmp_path / "n").matches_error("not a readable HDF5")
    assert not (tmp_path / "n").exists()
