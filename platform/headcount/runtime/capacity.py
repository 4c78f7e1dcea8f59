"""Planning a job's resources on the connected cluster, after its autoscaler has added the nodes that the job needs."""

import logging
import time
from dataclasses import replace

from headcount.errors import ClusterError
from headcount.runtime import ray_compat, resources
from headcount.runtime.ray_session import list_live_nodes
from headcount.runtime.resources import TaskResources, WorkerResources

logger = logging.getLogger(__name__)

_NODE_START_TIMEOUT_SECONDS = 1800.0  # A new cloud node pulls an image and installs the dependencies.
_LAUNCH_TIMEOUT_SECONDS = 60.0  # An autoscaler responds to demand within a few of its 5-second iterations.
_POLL_INTERVAL_SECONDS = 0.5
_MAX_AUTOSCALED_CPU_TASKS = 256
_MAX_AUTOSCALED_GPU_TASKS = 64
_MIN_TASKS_PER_NEW_CPU = 10  # A shorter job finishes on the live GPUs before new CPU nodes would join.


def request_task_resources(task_count: int | None, device: str = "cpu") -> TaskResources:
    """Plan the concurrency of a job with at most `task_count` tasks, on GPUs or CPUs.

    On an autoscaling cluster, the returned count exceeds the live nodes' capacity. The pending tasks add nodes.
    """
    wait_for_capacity({"GPU" if device == "cuda" else "CPU": 1}, 1)
    is_autoscaling = ray_compat.get_autoscaler_status().is_autoscaling
    plan = resources.plan_inference_resources(list_live_nodes(), device)
    if is_autoscaling and plan.gpus and device == "auto":
        cpu_count = resources.estimate_equivalent_cpus(plan) + 1
        if task_count is None or task_count >= _MIN_TASKS_PER_NEW_CPU * cpu_count:
            wait_for_capacity({"CPU": 1}, cpu_count)
            plan = resources.plan_inference_resources(list_live_nodes(), device)
    if not is_autoscaling:
        return plan
    max_count = _MAX_AUTOSCALED_GPU_TASKS if plan.gpus else _MAX_AUTOSCALED_CPU_TASKS
    return replace(plan, count=max(plan.count, min(task_count or max_count, max_count)))


def request_worker_resources(workers: int | None, device: str) -> WorkerResources:
    """Plan the training workers. With device="auto", they use GPUs if a live node has one."""
    use_gpu = device == "cuda" or (device == "auto" and resources.sum_resource(list_live_nodes(), "GPU") > 0)
    wait_for_capacity({"GPU" if use_gpu else "CPU": 1}, workers or 1)
    return resources.plan_worker_resources(list_live_nodes(), workers, "cuda" if use_gpu else "cpu")


def wait_for_capacity(bundle: dict[str, float], bundle_count: int) -> None:
    """Wait until the live nodes have room for `bundle_count` bundles, or until no more nodes are being started.

    The demand is a placement group, which Ray removes if the driver dies. `request_resources` would keep the nodes
    running after that, and Ray Data and Ray Train overwrite its value.
    """
    import ray

    if _has_capacity(bundle, bundle_count):
        return
    if not ray_compat.get_autoscaler_status().is_autoscaling and _has_capacity({"CPU": 1}, 1):
        return  # A fixed cluster. One without CPUs is a head node whose workers may still be joining.
    description = " and ".join(f"{quantity * bundle_count:g} {name}" for name, quantity in bundle.items())
    logger.info("Waiting for the cluster to add nodes, for a total of %s.", description)
    demand = ray.util.placement_group([bundle] * bundle_count)
    start_time = last_pending_time = time.monotonic()
    try:
        while not _has_capacity(bundle, bundle_count):
            if ray_compat.get_autoscaler_status().has_pending_nodes:
                last_pending_time = time.monotonic()
            elif time.monotonic() - last_pending_time > _LAUNCH_TIMEOUT_SECONDS:
                logger.warning("The cluster is not adding nodes for %s; `ray status` shows its limits.", description)
                return
            if time.monotonic() - start_time > _NODE_START_TIMEOUT_SECONDS:
                raise ClusterError(
                    f"the nodes for {description} did not join the Ray cluster within "
                    f"{_NODE_START_TIMEOUT_SECONDS:g} s; `ray status` shows their state"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        ray.util.remove_placement_group(demand)


def _has_capacity(bundle: dict[str, float], bundle_count: int) -> bool:
    return resources.count_bundles(list_live_nodes(), bundle) >= bundle_count
