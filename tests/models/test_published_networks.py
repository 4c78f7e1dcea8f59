"""The published networks have their papers' layers. A bias is counted, and the input has three channels."""

import pytest
import torch

from headcount.models.registry import build_network


@pytest.mark.parametrize(
    ("architecture", "parameter_count", "size_hw", "expected_hw"),
    [
        ("mscnn", 3_085_713, (40, 56), (10, 14)),
        ("crowdnet", 14_745_897, (40, 56), (5, 7)),
        ("cross-scene", 21_373_933, (72, 72), (18, 18)),
    ],
)
def test_parameter_count_and_output_shape(architecture, parameter_count, size_hw, expected_hw):
    network = build_network(architecture, {})
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count
    assert network(torch.rand(2, 3, *size_hw)).shape == (2, 1, *expected_hw)
