"""The resize policy, the interval and the flags."""

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter
from scipy import ndimage

from headcount import Counter
from headcount.evaluation.calibration import calibrate_interval
from headcount.inference.multiscale import get_base_downscale_factor, get_max_downscale_factor, predict_multiscale
from headcount.media.quality import detect_quality_flags
from headcount.schemas.manifest import FULL_HD_PIXELS, InputSpec, ModelConfig
from support.factories import encode_image, write_file

PYRAMID = ModelConfig(architecture="test", stride=4, resize_policy="pyramid")


def predict_one(predict_density, pixels):
    return predict_multiscale(lambda batch: predict_density(batch[0])[None], [pixels], PYRAMID)[0]


def predict_blobs(pixels):
    """Predict one person for each bright connected component with an area of 4 to 1,500 pixels."""
    labels, component_count = ndimage.label(pixels > 200)
    areas, density = np.bincount(labels.ravel())[1:], np.zeros([-(-side // 4) for side in pixels.shape], np.float32)
    for area, (rows, columns) in zip(areas, ndimage.find_objects(labels) if component_count else (), strict=True):
        density[(rows.start + rows.stop) // 8, (columns.start + columns.stop) // 8] += 4 <= area <= 1500
    return density


def draw_head_row(pixels, top, side, spacing, count=30):
    for left in range(32, 32 + spacing * count, spacing):
        pixels[top : top + side, left : left + side] = 255
    return count


@pytest.mark.parametrize(
    ("rows", "level_count"),
    [
        ([], 2),
        ([(96, 48, 128)], 2),
        ([(96, 12, 128)], 2),
        ([(96, 4, 32), (128, 2, 32)], 3),
        ([(96, 4, 128), (2240, 96, 128)], 3),  # No single level detects both the distant heads and the near ones.
    ],
)
def test_each_block_of_a_large_image_is_counted_at_the_scale_of_its_heads(rows, level_count):
    pixels, sizes = np.zeros((3023, 4031), np.uint8), []
    head_count = sum(draw_head_row(pixels, *row) for row in rows)
    density = predict_one(lambda level: sizes.append(level.shape) or predict_blobs(level), pixels)
    assert (density.shape, len(sizes)) == ((756, 1008), level_count)
    assert density.sum() == pytest.approx(head_count, abs=0.01)


@pytest.mark.parametrize(
    ("size_hw", "default_factor", "full_hd_factor"),
    [((1000, 1500), 1, 1), ((1080, 1920), 2, 1), ((1088, 1920), 2, 1), ((1440, 2560), 2, 2), ((2160, 3840), 4, 4)],
)
def test_max_single_scale_pixels_does_not_change_the_levels_of_larger_images(size_hw, default_factor, full_hd_factor):
    full_hd = PYRAMID.model_copy(update={"input_spec": InputSpec(max_single_scale_pixels=FULL_HD_PIXELS)})
    assert get_max_downscale_factor(PYRAMID, size_hw) == default_factor
    assert get_max_downscale_factor(full_hd, size_hw) == full_hd_factor
    assert get_base_downscale_factor(full_hd, size_hw) == default_factor


def test_a_few_near_heads_do_not_hide_a_distant_crowd():
    pixels = np.zeros((4500, 6000), np.uint8)
    head_count = draw_head_row(pixels, 4128, 64, 512, 5) + draw_head_row(pixels, 96, 4, 16, 300)
    assert predict_one(predict_blobs, pixels).sum() == pytest.approx(head_count, abs=0.01)


def test_a_distant_crowd_does_not_change_the_count_far_from_it():
    pixels = np.zeros((3023, 4031), np.uint8)
    draw_head_row(pixels, 2240, 2, 32, 5)
    baseline = predict_one(predict_blobs, pixels)
    head_count = draw_head_row(pixels, 96, 4, 32) + draw_head_row(pixels, 128, 2, 32)
    with_crowd = predict_one(predict_blobs, pixels)
    assert (with_crowd[:256].sum(), with_crowd[256:].sum()) == pytest.approx((head_count, baseline.sum()), abs=0.01)


@pytest.mark.parametrize("image_count", [4, 20, 70, 400])
def test_interval_covers_90_percent_of_new_images(image_count):
    rng, covered = np.random.default_rng(image_count), []
    for _ in range(100):
        predicted = np.exp(rng.uniform(3, 7, image_count + 20))
        true = (predicted + rng.normal(size=len(predicted)) * 0.3 * predicted**0.85).round()
        interval = calibrate_interval([*true[:image_count], *[0] * 50], [*predicted[:image_count], *[0.1] * 50])
        bounds = np.array([interval.get_bounds(count) for count in predicted[image_count:]])
        covered += list((bounds[:, 0] <= true[image_count:]) & (true[image_count:] <= bounds[:, 1]))
    assert 0.86 < np.mean(covered) < 0.94


def test_interval_has_a_minimum_half_width_of_one():
    low, high = calibrate_interval(np.arange(100, 200), np.arange(100, 200) * 1.01).get_bounds(1.2)
    assert low < 0.2 < 2.2 < high


def test_too_few_images_give_no_interval():
    assert calibrate_interval([5, 9, 0, 0], [4, 9, 1, 0]) is None


def make_noise_image(level, noise_std):
    return Image.fromarray(
        np.random.default_rng(0).normal(level, noise_std, (240, 320, 3)).clip(0, 255).astype(np.uint8)
    )


def interlace_rows(image):
    pixels = np.array(image)
    pixels[::2] = np.roll(pixels[::2], 8, axis=1)
    return pixels


def draw_timestamp(image):
    ImageDraw.Draw(image).text((5, 5), "2027-01-31 18:00", "white")
    return image


@pytest.mark.parametrize(
    ("transform", "flags"),
    [
        (lambda photo: photo, ()),
        (interlace_rows, ()),
        (lambda photo: photo.resize((1, 1)), ("blank",)),
        (lambda photo: make_noise_image(0, 0), ("blank", "dark")),
        (lambda photo: draw_timestamp(make_noise_image(3, 2)), ("blank", "dark")),
        (lambda photo: make_noise_image(255, 0), ("blank",)),
        (lambda photo: make_noise_image(128, 30), ("blank",)),
        (lambda photo: ImageEnhance.Brightness(photo).enhance(0.15), ("dark",)),
        (lambda photo: photo.filter(ImageFilter.GaussianBlur(3)), ("blurred",)),
        (lambda photo: draw_timestamp(photo.filter(ImageFilter.GaussianBlur(6))), ("blurred",)),
        (
            lambda photo: ImageChops.add(photo.filter(ImageFilter.GaussianBlur(3)), make_noise_image(20, 2), 1, -20),
            ("blurred",),
        ),
        (lambda photo: photo.filter(ImageFilter.BoxBlur((10, 0))), ("blurred",)),
    ],
)
def test_quality_flags(photo, transform, flags):
    assert detect_quality_flags([np.asarray(transform(photo))]) == [flags]


def test_the_interval_and_the_flags_are_in_every_output(headcount, tmp_path, photo):
    path = write_file(tmp_path / "a.png", encode_image(photo.filter(ImageFilter.GaussianBlur(3)), "PNG"))
    result, (line,) = Counter().count(path), headcount("count", path, "--json").lines
    assert result.interval[0] < result.count < result.interval[1]
    assert ((line["low"], line["high"]), tuple(line["flags"])) == (result.interval, result.flags)
    assert headcount("count", path).out.split()[1:] == [
        f"({line['low']:.0f}-{line['high']:.0f})",
        str(path),
        "[blurred]",
    ]


@pytest.mark.parametrize("size_hw", [(1501, 1003), (3023, 4031), (3, 2_000_001)])
def test_upsampled_density_preserves_head_position(size_hw):
    pixels, corner = np.zeros(size_hw, np.uint8), [int(0.9 * side) // 32 * 32 for side in size_hw]
    pixels[corner[0] : corner[0] + 32, corner[1] : corner[1] + 32] = 255

    def predict_brightness(level):
        cells = np.asarray(Image.fromarray(level).reduce(4), np.float32)
        return cells / cells.sum()

    density = predict_one(predict_brightness, pixels)
    np.testing.assert_allclose(
        np.add(ndimage.center_of_mass(density), 0.5) * 4, ndimage.center_of_mass(pixels), atol=1.1
    )


def test_a_batch_refines_only_the_images_that_need_it_and_equals_single_images():
    images, batch_sizes = np.zeros((2, 2200, 2800), np.uint8), []
    draw_head_row(images[1], 96, 4, 32)
    draw_head_row(images[1], 128, 2, 32)

    def predict_batch(batch):
        batch_sizes.append(len(batch))
        return np.stack([predict_blobs(pixels) for pixels in batch])

    densities = predict_multiscale(predict_batch, list(images), PYRAMID)
    assert batch_sizes == [2, 2, 1]
    np.testing.assert_array_equal(densities, [predict_one(predict_blobs, pixels) for pixels in images])


def test_each_image_of_a_batch_gets_its_own_quality_flags(photo):
    images = [photo.filter(ImageFilter.GaussianBlur(3)), photo, ImageEnhance.Brightness(photo).enhance(0.15)]
    arrays = [*map(np.asarray, images), np.full_like(photo, 255)]
    assert detect_quality_flags(arrays) == [("blurred",), (), ("dark",), ("blank",)]
