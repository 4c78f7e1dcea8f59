"""Planning the number of workers, and the CPUs and GPUs that each one reserves."""

from dataclasses import dataclass

from headcount.devices import get_available_cpu_count
from headcount.errors import ClusterError

NodeResources = list[dict[str, float]]  # Ray's resource quantities, by name, for each node.
_MAX_THREADS = 8  # More threads do not speed up a batch of small crops.
_MAX_LOADER_WORKERS = 16
# A GPU task is limited by decoding, which is about a quarter of the time that a CPU task spends on an image.
_GPU_SPEEDUP_PER_CPU = 4


@dataclass(frozen=True)
class TaskResources:
    count: int  # The number of concurrent tasks.
    cpus: float = 1  # For each task, as is `gpus`.
    gpus: float = 0


@dataclass(frozen=True)
class WorkerResources:
    workers: int
    cpus: float  # For each training worker, as is `gpus`.
    gpus: int

    @property
    def threads(self) -> int:
        """The number of torch threads. A GPU worker leaves its other CPUs to its loader processes."""
        return 1 if self.gpus else max(1, int(self.cpus))

    @property
    def loader_workers(self) -> int:
        """The number of DataLoader processes. On a CPU they would only compete with the training threads."""
        return max(0, int(self.cpus) - 1) if self.gpus else 0


def plan_inference_resources(nodes: NodeResources, device: str) -> TaskResources:
    """Fill `nodes` with counting tasks. With device="auto", they use the GPUs unless the CPUs are faster."""
    cpu_count, gpu_count = int(sum_resource(nodes, "CPU")), int(sum_resource(nodes, "GPU"))
    if device != "cpu" and gpu_count:
        # Two tasks share a GPU, so that one copies while the other computes. Each decodes on half of that GPU's CPUs.
        plan = TaskResources(2 * gpu_count, min(_get_cpus_per_gpu(nodes) / 2, _MAX_THREADS) // 1, 0.5)
        if device == "cuda" or estimate_equivalent_cpus(plan) >= cpu_count:
            return plan
    if device == "cuda":
        raise ClusterError("device='cuda' needs a GPU, and the Ray cluster has none")
    if not cpu_count:
        raise ClusterError("the Ray cluster has no CPUs for tasks; add a worker node")
    return TaskResources(cpu_count)


def estimate_equivalent_cpus(gpu_plan: TaskResources) -> int:
    """Return the number of CPU tasks that count about as fast as the tasks of `gpu_plan`."""
    return int(gpu_plan.count * max(gpu_plan.cpus, 1) * _GPU_SPEEDUP_PER_CPU)


def plan_local_resources(*, use_gpu: bool) -> WorkerResources:
    """Plan one training worker in this process."""
    return plan_worker_resources([{"CPU": get_available_cpu_count(), "GPU": int(use_gpu)}], 1, "auto")


def sum_resource(nodes: NodeResources, name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def count_bundles(nodes: NodeResources, bundle: dict[str, float]) -> int:
    """Return how many copies of `bundle` fit on `nodes`. A bundle cannot span nodes."""
    return int(sum(min(node.get(name, 0) // quantity for name, quantity in bundle.items()) for node in nodes))


def _get_cpus_per_gpu(nodes: NodeResources) -> float:
    return min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))


def plan_worker_resources(nodes: NodeResources, workers: int | None, device: str) -> WorkerResources:
    """`workers` defaults to the number of GPUs, or to 1 on a CPU."""
    gpu_count = int(sum_resource(nodes, "GPU"))
    if device == "cuda" or (device == "auto" and gpu_count):
        workers = workers or max(gpu_count, 1)
        if workers > gpu_count:
            raise ClusterError(
                f"workers={workers} needs one GPU for each worker, and the Ray cluster has {gpu_count}; "
                "pass --device cpu to train on CPUs"
            )
        return WorkerResources(workers, min(_MAX_LOADER_WORKERS + 1, _get_cpus_per_gpu(nodes)), 1)
    workers = workers or 1
    for cpus in (*range(_MAX_THREADS, 0, -1), 0.5, 0.25):
        if count_bundles(nodes, {"CPU": cpus}) >= workers:
            return WorkerResources(workers, cpus, 0)
    cpu_count = sum_resource(nodes, "CPU")
    raise ClusterError(f"workers={workers} needs at least {workers / 4:g} CPUs, and the Ray cluster has {cpu_count:g}")
