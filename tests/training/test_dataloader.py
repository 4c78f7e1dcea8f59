from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from headcount.errors import LabelError
from headcount.schemas.manifest import InputSpec, ModelConfig
from headcount.training import crop_sampler, dataloader
from headcount.training.augmentation import repeat_patch
from headcount.training.crop_sampler import CropSampler, compute_crop_origin
from headcount.training.dataloader import CropBatches, iter_batches
from headcount.training.losses import render_target
from headcount.training.recipe import load_recipe
from headcount.training.textures import is_smooth, overlay_textures, scatter_discs
from support.factories import encode_image, write_file, write_shanghaitech, write_table, write_ucsd
from support.local_training import CPU, load_annotations

CONFIG = ModelConfig(architecture="mcnn", stride=4, input_spec=InputSpec(alignment=4))
GEOMETRIC_AUGMENTATION = {"max_stretch": 1.2, "tilt_probability": 0.5, "rotation_probability": 0.5}


def build_batches(annotations, step_count, name="default", **overrides):
    batches = CropBatches(load_recipe(name, **overrides), CONFIG, annotations, step_count)
    return [batches.build_batch(step) for step in range(step_count)]


def render_batch_target(batch):
    return render_target(batch.heads, batch.mask.shape[2:], 4)


def count_people(batches):
    """Return each crop's count and loss weight."""
    counts = torch.cat([render_batch_target(batch).sum((1, 2, 3)) for batch in batches])
    return counts.numpy(), torch.cat([batch.weight for batch in batches]).numpy()


@pytest.fixture
def marked_image(tmp_path):
    """A black image whose one head is a white square."""
    write_shanghaitech(tmp_path / "data", [(71, 45)])
    image = Image.new("L", (150, 110))
    ImageDraw.Draw(image).rectangle([67, 41, 74, 48], fill=255)
    write_file(tmp_path / "data/train_data/images/IMG_1.jpg", encode_image(image, "PNG"))
    return load_annotations(write_table(tmp_path / "data", tmp_path / "table"))


@pytest.mark.parametrize(
    ("name", "crops"), [("default", {}), ("paper", {}), ("multi-scale", {}), ("default", GEOMETRIC_AUGMENTATION)]
)
def test_targets_follow_heads_through_geometric_augmentation(marked_image, name, crops):
    checked_count = 0
    for batch in build_batches(marked_image, 15, name, batch=8, crops={"lighting": 0} | crops, sigma_range=(2, 2)):
        for pixels, target in zip(batch.pixels.numpy(), render_batch_target(batch)[:, 0].numpy(), strict=True):
            if target.sum() > 0.9999:
                center = [(np.indices(target.shape)[axis] * 4 + 2).ravel() @ target.ravel() for axis in (0, 1)]
                np.testing.assert_allclose(np.argwhere(pixels[..., 0] > 128).mean(axis=0) + 0.5, center, atol=0.8)
                checked_count += 1
    assert checked_count > 10


def test_a_mosaic_has_one_head_for_each_copy_of_the_image(marked_image):
    crops = {"size": 256, "scales": (0.5, 0.8), "mosaic": True, "lighting": 0}
    (batch,) = build_batches(marked_image, 1, crops=crops, sigma_range=(2, 2))
    assert (render_batch_target(batch).sum((1, 2, 3)) > 4).all()
    assert batch.mask.all()
    for pixels, heads in zip(batch.pixels, batch.heads, strict=True):
        x, y = heads[heads[:, 3] > 0.99, :2].long().T
        assert (pixels[y, x] > 200).all()


def test_importance_sampling_is_unbiased(table):
    uniform, _ = count_people(build_batches(load_annotations(table), 150, crops={"size": 64, "focus": 0}))
    counts, weights = count_people(build_batches(load_annotations(table), 150, crops={"size": 64, "focus": 1}))
    assert counts.mean() > 1.15 * uniform.mean()
    assert (counts * weights).mean() == pytest.approx(uniform.mean(), rel=0.06)


def test_the_sparsity_exponent_favors_crops_with_few_people(table):
    means = []
    for exponent in (0, 1):
        batches = build_batches(load_annotations(table), 60, crops={"size": 48, "sparse": exponent})
        counts, weights = count_people(batches)
        means.append(np.average(counts, weights=weights))
    assert means[1] < 0.85 * means[0]


def test_the_global_batch_does_not_depend_on_ranks_or_loader_processes(table):
    recipe, annotations = load_recipe("default", batch=4), load_annotations(table)
    expected = build_batches(annotations, 4, batch=4)[2:]
    for rank in range(3):
        batches = iter_batches(CropBatches(recipe, CONFIG, annotations, 4, rank, 3), range(2, 4), CPU, rank)
        for actual, whole in zip(batches, expected, strict=True):
            assert torch.equal(actual.pixels, whole.pixels[rank::3])
            torch.testing.assert_close(render_batch_target(actual), render_batch_target(whole)[rank::3])
    assert CropBatches(recipe, CONFIG, annotations, 4, 4, 5).build_batch(0).weight.tolist() == [0]


def copy_annotations(table, count):
    template = load_annotations(table)[0]
    return [replace(template, uri=str(index), sha256=str(index)) for index in range(count)]


def sample_uris(sampler, steps, slots):
    rng = np.random.default_rng(0)
    return {sampler.sample_source(0, step, slot, rng).annotation.uri for step in steps for slot in slots}


def test_ranks_read_disjoint_shards_that_cover_the_images(table):
    sampler = CropSampler(load_recipe("default"), CONFIG, copy_annotations(table, 70), 200)
    shards = [sample_uris(sampler, range(200), range(rank, 8, 4)) for rank in range(4)]
    assert sum(map(len, shards)) == len(set().union(*shards)) == 70


def test_images_are_sampled_in_proportion_to_their_pixels(table):
    annotations = copy_annotations(table, 64)
    annotations[0] = replace(annotations[0], size_hw=(960, 512))  # 40 times the pixels of the others.
    sampler, rng = CropSampler(load_recipe("default"), CONFIG, annotations, 200), np.random.default_rng(0)
    uris = [sampler.sample_source(0, 0, index % 8, rng).annotation.uri for index in range(2000)]
    assert uris.count("0") / len(uris) == pytest.approx(40 / 103, abs=0.04)


def test_a_dataset_larger_than_the_cache_is_used_one_group_at_a_time(table, monkeypatch):
    monkeypatch.setattr(crop_sampler, "CACHE_BYTES", 40 * 96 * 128 * 3)
    sampler = CropSampler(load_recipe("demo", crops={"size": 32}), CONFIG, copy_annotations(table, 160), 1000)
    assert len(sample_uris(sampler, range(15), range(8))) <= 40
    assert len(sample_uris(sampler, range(1000), range(8))) == 160


def test_small_images_that_exceed_the_cache_are_all_sampled_from_the_first_steps(table, monkeypatch):
    monkeypatch.setattr(crop_sampler, "CACHE_BYTES", 40 * 96 * 128 * 3)
    sampler = CropSampler(load_recipe("demo", crops={"size": 64}), CONFIG, copy_annotations(table, 160), 1000)
    assert len(sample_uris(sampler, range(15), range(8))) > 60


def test_the_image_cache_is_bounded(table, monkeypatch):
    monkeypatch.setattr(dataloader, "CACHE_BYTES", 3 * 96 * 128 * 3)
    batches = CropBatches(load_recipe("demo"), CONFIG, load_annotations(table), 5)
    for step in range(5):
        batches.build_batch(step)
    assert len(batches._cache) == 3


def test_datasets_are_sampled_by_weight(table):
    image = load_annotations(table)[0]
    empty = replace(image, dataset="empty", count=0, heads_xy=np.empty((0, 2)), sigmas=np.empty(0))
    datasets = {image.dataset: {"weight": 1}, "empty": {"weight": 3}}
    counts, _ = count_people(build_batches([image] + [empty] * 50, 40, datasets=datasets))
    assert (counts > 0).mean() == pytest.approx(0.25, abs=0.06)


def test_the_patch_grids_of_the_papers():
    positions = np.linspace(0, 0.999, 200)
    assert {compute_crop_origin("nine-patches", p, 600, 300) for p in positions} == {0, 150, 300}
    assert {compute_crop_origin("multi-scale", p, 900, 225) for p in positions} == {112.5 * n for n in range(7)}


def test_the_mask_covers_only_the_region_of_interest(tmp_path):
    write_ucsd(tmp_path / "data", {3: [(Image.new("L", (80, 60)), [(9, 9), (70, 9)])]})
    annotations = load_annotations(write_table(tmp_path / "data", tmp_path / "table", kernel="fixed", sigma=2))
    (batch,) = build_batches(annotations, 1, crops={"scales": (1, 1)})
    np.testing.assert_allclose(batch.mask.sum((1, 2, 3)), 10 * 15)
    np.testing.assert_allclose((batch.mask * render_batch_target(batch)).sum((1, 2, 3)), 1, rtol=1e-4)


def test_an_error_in_a_loader_process_keeps_its_message(table):
    annotations = [replace(load_annotations(table)[0], sha256="0")]
    with pytest.raises(LabelError, match=r"^[^\n]*run preprocess again$"):
        next(iter_batches(CropBatches(load_recipe("demo"), CONFIG, annotations, 1), range(1), CPU, 1))


def test_texture_crops_have_no_people_and_other_crops_keep_theirs(table):
    plain, _ = count_people(build_batches(load_annotations(table), 25, crops={"size": 48}))
    crops = {"size": 48, "textures": 0.3, "recolour": 0.5, "colour": 0.3, "damage": 0.5}
    counts, _ = count_people(build_batches(load_annotations(table), 25, crops=crops))
    is_replaced = ~np.isclose(plain, counts, atol=1e-3)
    assert is_replaced.mean() == pytest.approx(0.3, abs=0.08)
    assert not counts[is_replaced].any()


@pytest.mark.parametrize("size_hw", [(1, 1), (3, 70), (70, 2)])
def test_negative_augmentations_accept_any_size(size_hw):
    background = np.zeros((*size_hw, 3), np.uint8)
    assert is_smooth(background)
    for seed in range(20):
        for augment in (overlay_textures, repeat_patch, scatter_discs):
            assert augment(background, np.random.default_rng(seed)).shape == background.shape


def test_thinning_lowers_the_count_of_crowded_crops(table):
    annotations = load_annotations(table)
    negative = replace(annotations[0], count=0, heads_xy=np.empty((0, 2)), sigmas=np.empty(0))
    original, thinned = (
        count_people(build_batches([*annotations, negative], 5, crops={"thinning_probability": probability}))[0]
        for probability in (0, 1)
    )
    assert (thinned <= original + 1e-3).all()
    assert thinned.sum() < 0.8 * original.sum()


def test_only_the_crops_of_the_teacher_repeat_or_are_unlabelled(table):
    annotations = load_annotations(table)
    unlabelled = [replace(item, split=crop_sampler.UNLABELLED) for item in annotations]
    distillation = {"teacher": "default", "batch_fraction": 0.25, "repeat_steps": 10}
    batches = build_batches([*annotations, *unlabelled], 20, batch=8, distillation=distillation)
    for first, repeated in zip(batches[:10], batches[10:], strict=True):
        assert len(first.teacher_pixels) == 2
        assert torch.equal(first.teacher_pixels, repeated.teacher_pixels)
        assert not torch.equal(first.pixels[:2], repeated.pixels[:2])
        assert first.mask[2:].any((1, 2, 3)).all()
    assert not all(batch.mask[:2].any((1, 2, 3)).all() for batch in batches)
    assert not np.allclose(count_people(batches[:1])[0][2:], count_people(batches[10:11])[0][2:])
