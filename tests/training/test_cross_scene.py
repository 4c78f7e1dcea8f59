"""The cross-scene counter's method: perspective, alternating losses and retrieval."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from headcount import Counter
from headcount.inference.perspective import iter_bands, predict_with_perspective
from headcount.schemas.manifest import InputSpec, ModelConfig
from headcount.training.crop_sampler import CropSampler, count_heads, get_count_bin
from headcount.training.dataloader import CropBatches
from headcount.training.recipe import load_recipe
from headcount.training.retrieval import select_similar_scenes
from headcount.training.run import TrainingRun
from headcount.training.trainer import Trainer
from support.factories import write_file
from support.local_training import CPU, load_annotations

CONFIG = ModelConfig(
    architecture="cross-scene", stride=4, input_spec=InputSpec(alignment=4, tile_size=72, pixels_per_meter=24)
)
CAMERA_CONFIG = CONFIG.model_copy(update={"perspective": (0.05, 0.2)})


def add_perspective(annotation, slope):
    """Give the image a perspective map of 12 pixels per meter at its top."""
    return replace(annotation, kernel="perspective", sigmas=0.2 * (12 + slope * annotation.heads_xy[:, 1]))


def test_annotations_name_their_tables_kernel(table, tmp_path):
    marker_path = shutil.copytree(table, tmp_path / "table") / "_table.json"
    marker_path.write_text(marker_path.read_text().replace('"adaptive"', '"perspective"'))
    assert [load_annotations(path)[0].kernel for path in (table, tmp_path / "table")] == ["adaptive", "perspective"]


def test_a_patch_is_three_meters_wide_where_the_perspective_is_known(table):
    annotation, rng = load_annotations(table)[0], np.random.default_rng(0)
    recipe = load_recipe("cross-scene", crops={"scales": [1, 1]}).fit_crop_size(CONFIG)
    assert CropSampler(recipe, CONFIG, [annotation], 1).sample_source(0, 0, 0, rng).scale == 1
    assert CropSampler(recipe, CONFIG, [add_perspective(annotation, 0)], 1).sample_source(0, 0, 0, rng).scale == (
        pytest.approx(2)
    )
    source = CropSampler(recipe, CAMERA_CONFIG, [annotation], 1).sample_source(0, 0, 0, rng)
    assert 72 / source.scale == pytest.approx(3 * 96 * (0.05 + 0.15 * source.position_xy[1]))


@pytest.mark.parametrize("height", [3, 240, 481])
def test_bands_count_each_square_meter_once(height):
    def predict_square_meters(pixels):
        shape = (1, *(-(-side // 4) for side in pixels.shape[1:3]))
        return np.full(shape, pixels[0, ..., 0].size / 24**2 / np.prod(shape), np.float32)

    density = predict_with_perspective(predict_square_meters, np.zeros((height, 320, 3), np.uint8), CAMERA_CONFIG)
    assert density.shape == (-(-height // 4), 80)
    assert (density > 0).all()
    if height > 3:
        expected = (320 / np.linspace(0.05 * height, 0.2 * height, height) ** 2).sum()
        assert density.sum() == pytest.approx(expected, rel=0.15)
        assert all(height * 0.15 <= 72 / scale <= height * 0.6 for _, scale in iter_bands(CAMERA_CONFIG, height))


def test_losses_alternate_between_the_two_heads(table, tmp_path):
    recipe = load_recipe("cross-scene", passes=1e-3, least_steps=3, batch=2, loss_switches=2)
    run = TrainingRun.create(str(tmp_path), recipe, load_annotations(table))
    trainer, trained_heads = Trainer(run, CPU, lambda event: None), []
    batches = CropBatches(run.recipe, trainer.config, run.train, 3)
    for step in range(3):
        weights = {name: getattr(trainer.network, name).weight.clone() for name in ("head", "count_head")}
        trainer.train_step(batches.build_batch(step))
        trained_heads += [
            name for name, weight in weights.items() if not torch.equal(weight, getattr(trainer.network, name).weight)
        ]
    assert trained_heads == ["head", "count_head", "head"]


def test_retrieved_patches_follow_the_histogram(table):
    recipe = load_recipe("retrieval", crops={"count_histogram": [0.25, 0, 0, 0.75], "size": 72})
    sampler, rng, bins = CropSampler(recipe, CONFIG, load_annotations(table), 1), np.random.default_rng(0), []
    for slot in range(200):
        bins.append(get_count_bin(count_heads(recipe.crops, sampler.sample_weighted_source(0, 0, slot, rng)[0])))
    assert np.bincount(bins, minlength=7) / 200 == pytest.approx([0.25, 0, 0, 0.75, 0, 0, 0], abs=0.1)


def test_the_twenty_scenes_with_the_nearest_slope_are_selected(table):
    annotation = replace(load_annotations(table)[0], split="train")
    scenes = [replace(add_perspective(annotation, index / 100), group=str(index)) for index in range(40)]
    camera_config = CONFIG.model_copy(update={"perspective": (0.05, 0.255)})
    assert [int(item.group) for item in select_similar_scenes(scenes, camera_config)] == list(range(11, 31))
    assert select_similar_scenes(scenes, CONFIG) == scenes


def test_retrieval_adapts_a_model_to_a_camera(headcount, scenes, table, tmp_path):
    recipe = write_file(tmp_path / "short.toml", 'extends = "retrieval"\nleast_steps = 2\nbatch = 4\nquantize = false')
    frames, output = scenes / "train_data/images", tmp_path / "adapted"
    command = ("adapt", frames, output, "--method", "retrieval", "--model", "mcnn-b", "--recipe", recipe)
    assert headcount(*command).matches_error("with data")
    assert headcount(*command, "--data", table, "--person-heights", 0.1, 0.3).matches_error("patch network")
    assert headcount(*command, "--data", table).status == 0
    manifest = Counter(output).model.manifest
    assert sum(manifest.provenance.recipe["crops"]["count_histogram"]) == pytest.approx(1, abs=1e-3)
    assert manifest.weights_hash != manifest.provenance.started_from
    assert manifest.interval is None
