import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from headcount import Counter, HeadcountError
from headcount.datasets.synthetic import draw_scene
from headcount.devices import has_bfloat16, has_cuda
from headcount.errors import DeviceError, ImageError, NotFoundError, SettingsError
from headcount.inference.backends.torch import TorchBackend
from headcount.inference.prediction import predict_density_maps
from headcount.inference.result import CountResult
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import BUNDLED_MODELS
from headcount.models.registry import load_network
from support.factories import encode_image, write_file


@pytest.fixture(scope="module")
def float32_counter():
    return Counter(device="cpu", precision="float32")


def test_path_bytes_pil_image_and_array_give_the_same_count(counter, photo, tmp_path):
    path = write_file(tmp_path / "a.jpg", encode_image(photo, "JPEG"))
    with Image.open(path) as image:
        results = [counter.count(source) for source in (path, str(path), path.read_bytes(), image, np.asarray(image))]
    assert [result.count for result in results] == pytest.approx([results[0].density.sum()] * 5, rel=1e-3)


@pytest.mark.parametrize("size_hw", [(767, 1023), (7, 5), (1, 1), (2, 3000), (3000, 1)])
@pytest.mark.parametrize("value", [0, 255])
def test_any_size_gives_a_count(counter, size_hw, value):
    result = counter.count(np.full((*size_hw, 3), value, np.uint8))
    assert result.density.shape == (-(-size_hw[0] // 4), -(-size_hw[1] // 4))
    assert 0 <= result.count < np.inf


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_density_is_non_negative_on_sensor_noise(name):
    noise = np.random.default_rng(0).normal(60, 10, (240, 320)).astype(np.uint8)
    assert Counter(name).count(noise).density.min() >= 0


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_auto_precision_is_within_one_percent_of_float32(name):
    auto_counter, reference = Counter(name), Counter(name, precision="float32")
    assert reference.precision == "float32"
    if auto_counter.precision == "float32":
        pytest.skip("precision='auto' selects float32 on this hardware")
    for head_count in (0, 20, 200, 1000):
        rgb = np.asarray(draw_scene(np.random.default_rng(head_count), head_count, (384, 512))[0])
        # Only the MCNNs detect most synthetic heads, so other models get 1% of the true count as their tolerance.
        tolerance = 0.5 if name.startswith("mcnn") else max(0.5, head_count / 100)
        assert auto_counter.count(rgb).count == pytest.approx(reference.count(rgb).count, rel=0.01, abs=tolerance)


@pytest.mark.parametrize("size_hw", [(480, 640), (1080, 1920)])
def test_default_model_counts_zero_in_blank_and_noisy_frames(counter, size_hw):
    for level, noise_std in ((0, 0), (128, 0), (255, 0), (10, 5), (128, 30)):
        frame = np.random.default_rng(0).normal(level, noise_std, (*size_hw, 3)).clip(0, 255).astype(np.uint8)
        assert counter.count(frame).count < 0.5


@pytest.mark.parametrize("size_hw", [(240, 320), (239, 318), (237, 317), (1, 1)])
def test_torch_backend_agrees_with_openvino(float32_counter, photo, size_hw):
    model, image = float32_counter.model, load_image(np.asarray(photo)[: size_hw[0], : size_hw[1]])
    network = load_network(model).to("cuda" if has_cuda() else "cpu")
    float32_density, bfloat16_density = (
        predict_density_maps(TorchBackend(network, bfloat16=bfloat16), model.manifest.network, [image], None)[0]
        for bfloat16 in (False, has_bfloat16(next(network.parameters()).device))
    )
    np.testing.assert_allclose(float32_density, float32_counter.count(image).density, rtol=2e-2, atol=1e-6)
    assert bfloat16_density.sum() == pytest.approx(float32_density.sum(), rel=0.01, abs=0.5)


def test_torch_backend_accepts_negative_strides_and_leaves_cudnn_flags_unchanged(float32_counter, photo):
    from torch.backends import cudnn

    network, observed_flags = load_network(float32_counter.model), []
    network.register_forward_pre_hook(lambda *_: observed_flags.append((cudnn.enabled, cudnn.allow_tf32)))
    backend, flipped = TorchBackend(network, bfloat16=False), np.asarray(photo)[None, :64, :64, ::-1]
    with cudnn.flags(enabled=False, allow_tf32=True):
        np.testing.assert_array_equal(backend(flipped), backend(flipped.copy()))
    assert observed_flags == [(False, True)] * 2


def test_used_counter_and_its_result_can_be_pickled(float32_counter, photo):
    result = float32_counter.count(photo)
    restored = pickle.loads(pickle.dumps(float32_counter))
    assert (restored.device, restored.precision) == ("cpu", "float32")
    assert restored.count(photo).count == pickle.loads(pickle.dumps(result)).count == result.count


def test_points_are_computed_on_first_access(photo):
    result = Counter("mcnn-b").count(photo)
    assert "points_xy" not in vars(result)
    assert result.points_xy.shape == (round(result.count), 2)
    assert result.points_xy is result.points_xy


def test_count_many_returns_per_image_errors(counter, photo, tmp_path):
    images, mask = [b"text", photo, tmp_path / "missing.jpg", photo.resize((64, 64))], np.ones((240, 320), bool)
    results = counter.count_many(images, mask, errors="return")
    assert [type(result) for result in results] == [ImageError, CountResult, NotFoundError, ImageError]
    assert results[1].count == counter.count(photo, mask).count
    with pytest.raises(ImageError):
        counter.count_many(images)
    with pytest.raises(SettingsError, match="errors"):
        counter.count_many(images, errors="ignore")


@pytest.mark.skipif(has_cuda(), reason="needs a machine without a GPU")
def test_unavailable_gpu_is_an_error():
    with pytest.raises(DeviceError, match="needs an NVIDIA GPU"):
        Counter(device="cuda")


def test_complementary_masks_that_split_cells_sum_to_the_total(counter, photo):
    rgb = np.asarray(photo)[:237, :317]
    left_mask = np.add.outer(np.arange(237), np.arange(317)) < 261
    results = [counter.count(rgb, roi) for roi in (left_mask, encode_image(Image.fromarray(~left_mask), "PNG"))]
    assert results[0].count + results[1].count == pytest.approx(counter.count(rgb).count, rel=1e-5)
    assert not results[0].density[40:, 40:].any()
    with pytest.raises(HeadcountError, match="320×240, but its region of interest is 317×237"):
        counter.count(np.asarray(photo), left_mask)


def test_threads_can_share_a_counter(counter, photo):
    crops = [np.asarray(photo)[: 40 + 20 * index] for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert [result.count for result in pool.map(counter.count, crops)] == [
            counter.count(crop).count for crop in crops
        ]


def test_48_megapixels_fit_in_bounded_memory_without_torch_or_ray():
    script = """
import sys, numpy as np, headcount
result = headcount.Counter(device="cpu").count(np.full((6000, 8000, 3), 90, np.uint8))
assert result.density.shape == (1500, 2000)
assert not {"torch", "ray", "numba"} & set(sys.modules)
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""
    kilobytes = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert int(kilobytes) < 1.5e6


def test_input_array_is_never_modified(counter, photo):
    writable_rgb = np.array(photo)
    counter.count(writable_rgb)
    counter.count(np.asarray(photo.rotate(180)))  # Read-only, so the backend must copy it.
    np.testing.assert_array_equal(writable_rgb, photo)


def test_threaded_batches_keep_the_order_of_results_and_errors():
    """A GPU's `batch_size` selects the same threads and batches on a CPU."""
    counter, rng = Counter("mcnn-b", precision="float32"), np.random.default_rng(0)
    images = [rng.integers(256, size=(32, 32 + 8 * (index % 2), 3), dtype=np.uint8) for index in range(30)]
    expected = [counter.count(image).count for image in images]
    counter.batch_size = 64
    results = counter.count_many([*images[:20], b"not an image", *images[20:]], errors="return")
    assert "not an image" in str(results.pop(20))
    assert [result.count for result in results] == pytest.approx(expected, rel=1e-4)


def test_signal_is_handled_after_counters_are_destroyed_in_creation_order():
    script = """
import gc, signal, headcount
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
counters = [headcount.Counter("mcnn-b", device="cpu") for _ in range(2)]
while counters:
    del counters[0]
    gc.collect()
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "handled\n"
