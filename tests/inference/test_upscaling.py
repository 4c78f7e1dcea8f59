"""Counting an image again at a larger scale."""

import numpy as np
import pytest

from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import load_model
from headcount.schemas.manifest import InputSpec, ModelConfig

CONFIG = ModelConfig(architecture="test", stride=4, input_spec=InputSpec(upscale_factor=1.5))


def build_backend(masses_by_width, calls):
    """Each head has the mass for the image's width, so that the distance of that mass from 1 is unresolved."""

    def predict_densities(pixels):
        height, width = pixels.shape[1:3]
        calls.append(width)
        density = np.zeros((len(pixels), -(-height // 4), -(-width // 4)), np.float32)
        for x_fraction in (0.2, 0.4, 0.8):
            density[:, height // 8, int(x_fraction * width / 4)] = masses_by_width[width]
        return density

    return predict_densities


@pytest.mark.parametrize(
    ("mass", "upscaled_mass", "expected_mass", "expected_widths"),
    [
        pytest.param(1.2, 1, 1.2, [302], id="resolved"),
        pytest.param(1.6, 1.1, 1.1, [302, 453], id="resolved by upscaling"),
        pytest.param(1.6, 1.5, 1.6, [302, 453], id="unresolved at both scales"),
        pytest.param(3, 1, 3, [302], id="too dense"),
        pytest.param(0, 1, 0, [302], id="empty"),
    ],
)
def test_the_upscaled_count_is_used_if_only_it_separates_heads(mass, upscaled_mass, expected_mass, expected_widths):
    calls, image = [], load_image(np.zeros((201, 302, 3), np.uint8))
    (density,) = predict_density_maps(build_backend({302: mass, 453: upscaled_mass}, calls), CONFIG, [image], None)
    assert (density.shape, density.dtype, calls) == ((51, 76), np.float32, expected_widths)
    assert density.sum() == pytest.approx(3 * expected_mass)
    assert density[23:28, 58:63].sum() == pytest.approx(expected_mass, rel=0.01)


def test_a_mask_applies_to_the_upscaled_map():
    image, mask = load_image(np.zeros((201, 302, 3), np.uint8)), np.zeros((201, 302), bool)
    mask[:, :160] = True
    densities = predict_density_maps(build_backend({302: 1.6, 453: 1.1}, []), CONFIG, [image] * 2, mask)
    assert densities.sum(axis=(1, 2)) == pytest.approx([2.2, 2.2])


def test_the_upscale_factor_is_part_of_the_method_key():
    manifest = load_model("accurate").manifest
    spec = manifest.network.input_spec.model_copy(update={"upscale_factor": 1})
    without_upscaling = manifest.model_copy(
        update={"network": manifest.network.model_copy(update={"input_spec": spec})}
    )
    assert without_upscaling.get_method_key() != manifest.get_method_key()
