"""Intervals that are calibrated across cameras, and widened by a frame's unresolved count."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from headcount import Counter
from headcount.evaluation.calibration import CameraCounts, calibrate_across_cameras
from headcount.inference.uncertainty import compute_unresolved_counts
from headcount.models.model_directory import load_model
from headcount.schemas.manifest import Interval


def draw_camera(rng, image_count, error_per_unresolved_count):
    predicted = rng.uniform(0.7, 1.3, image_count) * np.exp(rng.uniform(2, 5))
    unresolved = predicted * rng.random(image_count)
    noise = rng.normal(size=image_count) * (0.1 * (predicted + 1) ** 0.75 + error_per_unresolved_count * unresolved)
    return CameraCounts(predicted + noise, predicted, unresolved)


def compute_coverage(interval, camera):
    low, high = np.array(list(map(interval.get_bounds, camera.predicted, camera.unresolved, strict=True))).T
    return np.mean((low <= camera.true) & (camera.true <= high))


@pytest.mark.parametrize("seed", range(3))
def test_unresolved_count_is_used_only_if_it_predicts_the_error(seed):
    rng = np.random.default_rng(seed)
    assert calibrate_across_cameras([draw_camera(rng, 200, 0) for _ in range(5)]).unresolved_weight == 0
    interval = calibrate_across_cameras([draw_camera(rng, 200, 0.3) for _ in range(5)])
    assert interval.unresolved_weight >= 1
    assert 0.87 < np.mean([compute_coverage(interval, draw_camera(rng, 200, 0.3)) for _ in range(10)]) < 0.96


def test_a_biased_camera_with_few_images_is_covered():
    rng = np.random.default_rng(0)
    biased = draw_camera(rng, 20, 0)
    biased = biased._replace(true=1.5 * biased.true)
    interval = calibrate_across_cameras([biased, *(draw_camera(rng, 100, 0) for _ in range(12))])
    assert compute_coverage(interval, biased) >= 0.9


@pytest.mark.parametrize(("mass", "sigma_cells", "expected"), [(1, 0.7, 0), (1, 12, 1), (3, 0.7, 3)])
def test_spread_and_merged_heads_are_unresolved(mass, sigma_cells, expected):
    density = np.zeros((128, 128), np.float32)
    density[64, 64] = mass
    assert compute_unresolved_counts(gaussian_filter(density, sigma_cells), 4) == pytest.approx(expected, abs=0.05)


def test_counter_widens_the_interval_by_the_unresolved_count(photo):
    model, method_keys, half_widths = load_model("mcnn-b"), set(), []
    for unresolved_weight in (0, 2):
        interval = Interval(coverage=0.9, factor=0.5, power=1, unresolved_weight=unresolved_weight, images=10)
        manifest = model.manifest.model_copy(update={"interval": interval})
        result = Counter(replace(model, manifest=manifest)).count(photo)
        method_keys.add(manifest.get_method_key())
        half_widths.append(result.interval[1] - result.count)
    assert half_widths[1] - half_widths[0] == pytest.approx(compute_unresolved_counts(result.density, 4))
    assert half_widths[1] > half_widths[0]
    assert len(method_keys) == 2
