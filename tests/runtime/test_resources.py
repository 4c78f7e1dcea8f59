import pytest

from headcount import Counter, read_counts
from headcount.devices import has_cuda
from headcount.errors import ClusterError, DeviceError
from headcount.inference.batch import count_images
from headcount.inference.count_options import CountOptions
from headcount.media.loader import FetchResult
from headcount.pipelines.executor import open_executor
from headcount.pipelines.train import TrainingJobConfig, run_training_job
from headcount.runtime.capacity import request_worker_resources
from headcount.runtime.ray_session import connect_ray
from headcount.runtime.resources import TaskResources, WorkerResources, plan_inference_resources, plan_worker_resources
from headcount.training.recipe import load_recipe
from support.factories import encode_image
from support.processes import wait_until

GPU_NODES = [{"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 2}]


@pytest.mark.parametrize(
    ("nodes", "workers", "device", "expected"),
    [
        ([{"CPU": 2}], None, "auto", WorkerResources(1, 2, 0)),
        ([{"CPU": 64}], None, "auto", WorkerResources(1, 8, 0)),
        ([{"CPU": 2}], 2, "auto", WorkerResources(2, 1, 0)),
        ([{"CPU": 2}], 3, "auto", WorkerResources(3, 0.5, 0)),
        ([{}, {"CPU": 3}, {"CPU": 3}], 3, "auto", WorkerResources(3, 1, 0)),
        (GPU_NODES, None, "auto", WorkerResources(4, 4, 1)),
        (GPU_NODES, 2, "cuda", WorkerResources(2, 4, 1)),
        (GPU_NODES, 5, "cpu", WorkerResources(5, 4, 0)),
    ],
)
def test_workers_fit_the_cluster(nodes, workers, device, expected):
    assert plan_worker_resources(nodes, workers, device) == expected


@pytest.mark.parametrize(("cpu_count", "gpu_count", "expected"), [(16, 0, 0), (1, 1, 0), (16, 1, 15), (96, 2, 16)])
def test_loader_processes_use_a_gpu_workers_other_cpus(cpu_count, gpu_count, expected):
    resources = plan_worker_resources([{"CPU": cpu_count, "GPU": gpu_count}], None, "auto")
    assert resources.loader_workers == expected
    assert resources.threads + resources.loader_workers <= resources.cpus


@pytest.mark.parametrize(
    ("nodes", "workers", "device"), [([{"CPU": 2}], 1, "cuda"), ([{"CPU": 2}], 9, "cpu"), (GPU_NODES, 5, "auto")]
)
def test_infeasible_request_raises_instead_of_waiting(nodes, workers, device):
    with pytest.raises(ClusterError, match=f"workers={workers}"):
        plan_worker_resources(nodes, workers, device)


@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        (GPU_NODES, "auto", TaskResources(8, 2, 0.5)),
        (GPU_NODES, "cpu", TaskResources(20)),
        ([{"CPU": 1, "GPU": 1}], "auto", TaskResources(2, 0, 0.5)),
        ([{"CPU": 8, "GPU": 1}, {"CPU": 16}], "auto", TaskResources(2, 4, 0.5)),
        ([{"CPU": 8, "GPU": 1}, *[{"CPU": 16}] * 8], "auto", TaskResources(136)),
        ([{"CPU": 8, "GPU": 1}, *[{"CPU": 16}] * 8], "cuda", TaskResources(2, 4, 0.5)),
    ],
)
def test_counting_uses_the_requested_or_the_faster_device(nodes, device, expected):
    assert plan_inference_resources(nodes, device) == expected


@pytest.mark.parametrize(("device", "expected_message"), [("cuda", "needs a GPU"), ("auto", "has no CPUs")])
def test_counting_on_a_cluster_without_the_device_is_an_error(device, expected_message):
    with pytest.raises(ClusterError, match=expected_message):
        plan_inference_resources([{"CPU": 0}], device)


def test_batched_results_equal_single_results(counter, photo):
    batching_counter = Counter(device="auto")
    batching_counter.batch_size = 4
    files = [encode_image(photo.crop((index, 0, index + 40 + 8 * (index % 2), 40)), "JPEG") for index in range(11)]
    files[5] = b""
    images = [FetchResult(f"{index}", "1", data) for index, data in enumerate(files)]
    actual = list(count_images(batching_counter, images, CountOptions()))
    expected = list(count_images(counter, images, CountOptions()))
    assert [(record.uri, record.error) for record in actual] == [(record.uri, record.error) for record in expected]
    expected_counts = [record.count or 0 for record in expected]
    assert [record.count or 0 for record in actual] == pytest.approx(expected_counts, rel=0.01)


@pytest.mark.skipif(has_cuda(), reason="needs a machine without CUDA")
def test_reserved_but_unusable_gpu_is_an_error(headcount, scenes, table, tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    with connect_ray("local"):
        with pytest.raises(ClusterError, match="workers=3 needs one GPU for each worker"):
            request_worker_resources(3, "cuda")
        with pytest.raises(DeviceError, match="cannot use its reserved GPU"):
            run_training_job(TrainingJobConfig(table, tmp_path / "model", load_recipe("demo")))
        wait_until(lambda: ray.available_resources().get("GPU") == 2, 60)
        assert headcount("count", scenes, "--out", tmp_path / "counts").matches_error("a CUDA build of torch")


def test_gpu_task_has_a_thread_for_each_reserved_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 6, "GPU": 1}')
    with open_executor(str(tmp_path), "local", file_count=10_000, total_bytes=2**30, device="cuda") as executor:
        assert (executor.worker_count, executor.thread_count) == (2, 3)


@pytest.mark.skipif(not has_cuda(), reason="needs a CUDA GPU")
def test_training_and_counting_use_every_gpu(headcount, scenes, table, tmp_path):
    import torch

    with connect_ray("local"):
        training = headcount("train", table, tmp_path / "model", "--recipe", "demo")
        headcount("count", scenes, "--model", tmp_path / "model", "--out", tmp_path / "counts", "--device", "cuda")
    assert (training.status, f"on {torch.cuda.device_count()} GPU worker" in training.err) == (0, True)
    assert read_counts(tmp_path / "counts")["count"].null_count == 0
