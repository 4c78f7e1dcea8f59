"""`Counter` on CUDA. These tests use no Ray, no OpenVINO and no fixture of tests/conftest.py."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headcount.datasets.synthetic import draw_scene
from headcount.devices import has_cuda
from headcount.inference.counter import Counter
from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import load_image
from headcount.models.registry import load_network

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    return [np.asarray(draw_scene(rng, 40 + 10 * index, (240, 322))[0]) for index in range(8)]


@pytest.fixture(scope="module")
def cuda_counter():
    return Counter(device="cuda", precision="float32")


def get_cudnn_flags():
    from torch.backends import cudnn

    return cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32


@pytest.mark.parametrize("model_name", ["default", "mcnn-a", "mcnn-b"])
def test_cuda_result_equals_torch_cpu_result(frames, model_name):
    from headcount.inference.backends.torch import TorchBackend

    counter = Counter(model_name, device="cuda", precision="float32")
    cpu_backend = TorchBackend(load_network(counter.model).eval(), bfloat16=False)
    (expected,) = predict_density_maps(cpu_backend, counter.model.manifest.network, [load_image(frames[0])], None)
    result = counter.count(frames[0])
    assert counter.device == "cuda"
    assert result.count == pytest.approx(expected.sum(), rel=2e-3)
    np.testing.assert_allclose(result.density, expected, atol=0.01 * expected.max())
    assert Counter(model_name, device="cuda").count(frames[0]).count == pytest.approx(expected.sum(), rel=0.03)


def test_array_with_negative_strides_is_counted(cuda_counter, frames):
    bgr = np.ascontiguousarray(frames[0][..., ::-1])
    assert cuda_counter.count(bgr[..., ::-1]).count == pytest.approx(cuda_counter.count(frames[0]).count, rel=1e-5)


def test_batch_results_equal_single_results(cuda_counter, frames):
    expected = [cuda_counter.count(frame).count for frame in frames]
    assert [result.count for result in cuda_counter.count_many(frames)] == pytest.approx(expected, rel=2e-3)


def test_threads_share_a_counter_without_changing_cudnn_flags(cuda_counter, frames):
    from torch.backends import cudnn

    expected_counts = [cuda_counter.count(frame).count for frame in frames]
    with cudnn.flags(enabled=True, benchmark=True, deterministic=True, allow_tf32=True), ThreadPoolExecutor(8) as pool:
        expected_flags = get_cudnn_flags()
        results = list(pool.map(lambda frame: (cuda_counter.count(frame).count, get_cudnn_flags()), frames * 8))
        assert get_cudnn_flags() == expected_flags
    assert {flags for _, flags in results} == {expected_flags}
    assert [count for count, _ in results] == pytest.approx(expected_counts * 8, rel=2e-3)


def test_graph_replays_equal_eager_results_across_many_shapes():
    """The first occurrence of a shape runs eagerly. There are more shapes than the backend caches."""
    counter, rng = Counter(device="cuda"), np.random.default_rng(1)
    scenes = [np.asarray(draw_scene(rng, 60, (224, 224 + 32 * index))[0]) for index in range(20)]
    expected = [counter.count(scene).count for scene in scenes]
    for indices in (range(19, -1, -1), [*range(4)] * 3):
        assert [counter.count(scenes[i]).count for i in indices] == pytest.approx([expected[i] for i in indices])
    results = counter.count_many(scenes[:2] * 100)
    assert [result.count for result in results] == pytest.approx(expected[:2] * 100, rel=0.02)
