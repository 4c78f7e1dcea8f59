import numpy as np
import pytest
import torch

from headcount import density_map
from headcount.errors import SettingsError
from headcount.training.losses import render_target, resolve_loss


def build_heads(seed, count=20):
    points_xy = np.random.default_rng(seed).uniform(0, (64, 48), (count, 2))
    return torch.tensor(np.column_stack([points_xy, np.tile([3, 1, 0, 0, 64, 48], (count, 1))]))[None]


@pytest.mark.parametrize("seed", range(3))
def test_the_gaussian_target_equals_the_density_map(seed):
    heads = build_heads(seed)
    expected = density_map(heads[0, :, :2].numpy(), (48, 64), kernel="fixed", sigma=3)
    np.testing.assert_allclose(render_target(heads, (12, 16), 4)[0, 0], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_posterior_target_gives_the_gradient_of_the_marginal_likelihood(seed):
    heads, generator = build_heads(seed), torch.Generator().manual_seed(seed)
    predicted = (torch.rand(1, 1, 12, 16, dtype=torch.float64, generator=generator) + 0.01).requires_grad_()
    priors = [render_target(heads[:, [index]], (12, 16), 4) for index in range(heads.shape[1])]
    sum((prior * predicted).sum().log() for prior in priors).backward()
    target = render_target(heads, (12, 16), 4, predicted)
    torch.testing.assert_close(target / predicted, predicted.grad, rtol=1e-4, atol=1e-6)
    assert target.sum().item() == pytest.approx(20)


@pytest.mark.parametrize("name", ["poisson", "squared", "count"])
def test_a_loss_is_zero_at_the_target_and_finite_elsewhere(name):
    compute_loss, target = resolve_loss(name), render_target(build_heads(0), (12, 16), 4)
    assert compute_loss(target, target).item() == pytest.approx(0, abs=1e-4)
    for predicted, other_target in ((target, 0 * target), (0 * target, target), (-target, target)):
        assert 0 < compute_loss(predicted, other_target).item() < np.inf


def test_a_loss_that_cannot_be_imported_is_named():
    with pytest.raises(SettingsError, match="no_such_package:loss"):
        resolve_loss("no_such_package:loss")
