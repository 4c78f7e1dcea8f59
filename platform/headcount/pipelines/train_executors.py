"""The two executors of `run_training`: this process, and Ray Train. Only the second imports Ray."""

import concurrent.futures
import ctypes
import gc
import importlib.util
import math
import pickle
import platform
import queue
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcount.devices import Device, has_cuda
from headcount.errors import ClusterError, DeviceError, HeadcountError, SettingsError, TrainingError
from headcount.models.model_directory import Model
from headcount.pipelines.executor import run_in_background
from headcount.runtime import ray_compat
from headcount.runtime.capacity import request_worker_resources
from headcount.runtime.ray_session import get_driver_node_affinity
from headcount.runtime.resources import WorkerResources, plan_local_resources
from headcount.runtime.storage_checks import validate_worker_access
from headcount.training.callbacks import StepCompleted, TrainingCallback, TrainingEvent
from headcount.training.recipe import Recipe
from headcount.training.run import TrainingRun

if TYPE_CHECKING:
    import torch

MAX_FAILURES = 3
_PROGRESS_INTERVAL_SECONDS = 0.5
_ABORT_TIMEOUT_SECONDS = 15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from glibc's malloc.h.
_MAX_DYNAMIC_MMAP_THRESHOLD = 32 * 2**20
_CUDA_REQUIREMENTS = "needs an NVIDIA GPU, its driver, and a CUDA build of torch"


class LocalExecutor:
    """Trains with one worker in this process."""

    def __init__(self, device: Device) -> None:
        self._use_gpu = device != "cpu" and has_cuda()
        if device == "cuda" and not self._use_gpu:
            raise DeviceError(f"device='cuda' {_CUDA_REQUIREMENTS}")

    def plan_resources(self) -> WorkerResources:
        return plan_local_resources(use_gpu=self._use_gpu)

    def execute(
        self, run: TrainingRun, resources: WorkerResources, callback: TrainingCallback, checkpoint_seconds: float
    ) -> Model:
        import torch

        device = torch.device("cuda", torch.cuda.current_device()) if resources.gpus else torch.device("cpu")
        previous_thread_count = torch.get_num_threads()  # Reflects OMP_NUM_THREADS, so it is an upper limit.
        torch.set_num_threads(min(resources.threads, previous_thread_count))
        try:
            model = _train_rank(run, device, resources, callback, checkpoint_seconds)
        finally:
            torch.set_num_threads(previous_thread_count)
        assert model is not None
        return model


@dataclass(frozen=True)
class _WorkerConfig:
    run: TrainingRun
    resources: WorkerResources
    checkpoint_seconds: float
    message_queue: Any  # A ray.util.queue.Queue of events, and then the Model or a HeadcountError.
    driver_node_id: str
    driver_sys_path: list[str]


class RayExecutor:
    """Trains with DDP on Ray Train. Ray must be connected."""

    def __init__(self, workers: int | None, device: Device) -> None:
        self._workers, self._device = workers, device

    def plan_resources(self) -> WorkerResources:
        return request_worker_resources(self._workers, self._device)

    def execute(
        self, run: TrainingRun, resources: WorkerResources, callback: TrainingCallback, checkpoint_seconds: float
    ) -> Model:
        """If a worker dies, every rank restarts from the last checkpoint. Any other failure stops every rank."""
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.util.queue import Queue

        message_queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": get_driver_node_affinity()})
        node_id = ray.get_runtime_context().get_node_id()
        sys_path = [str(Path(entry).absolute()) for entry in sys.path]
        config = _WorkerConfig(run, resources, checkpoint_seconds, message_queue, node_id, sys_path)
        # This directory is for Ray Train's own state and the rendezvous. Checkpoints are in the output directory.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
            trainer = TorchTrainer(
                _run_worker,
                train_loop_config={"reference": ray.put(config)},
                torch_config=ray_compat.create_torch_config(
                    "nccl" if resources.gpus else "gloo", temp_directory, _validate_reserved_gpu
                ),
                scaling_config=ScalingConfig(
                    num_workers=resources.workers,
                    use_gpu=bool(resources.gpus),
                    resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus},
                ),
                run_config=RunConfig(
                    storage_path=temp_directory,
                    failure_config=FailureConfig(max_failures=MAX_FAILURES, controller_failure_limit=MAX_FAILURES),  # type: ignore[call-arg]
                    callbacks=[ray_compat.create_controller_callback(partial(_send_message, message_queue))],
                ),
            )
            try:
                return _supervise_trainer(trainer, config, callback)
            finally:
                ray.kill(message_queue.actor)  # type: ignore[arg-type]


def find_user_modules(recipe: Recipe) -> list[str]:
    """Return the paths of the top-level modules that `recipe` imports, except those installed in site-packages."""
    paths: list[str] = []
    for name in _list_top_level_modules(recipe):
        if name == "__main__":
            raise SettingsError(
                "Ray workers cannot import a network or loss from '__main__'; "
                "move it to a module, or pass executor='local'"
            )
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise SettingsError(f"cannot import {name!r}: it is not in the working directory or on sys.path")
        paths += spec.submodule_search_locations or [spec.origin or ""]
    return [path for path in paths if path and not {"site-packages", "dist-packages"} & set(Path(path).parts)]


def _list_top_level_modules(recipe: Recipe) -> list[str]:
    import_paths = (value for value in (recipe.architecture, recipe.loss) if ":" in value)
    return sorted({path.partition(":")[0].partition(".")[0] for path in import_paths} - {"headcount"})


def _send_message(message_queue: Any, message: object) -> None:
    """Serialize `message` here, so that the queue's actor does not import its class, and with it torch."""
    from ray import cloudpickle

    message_queue.put(cloudpickle.dumps(message))


def _supervise_trainer(trainer: Any, config: _WorkerConfig, callback: TrainingCallback) -> Model:
    """Call `trainer.fit`, and pass its events to `callback`. The workers' resources are released on every exit."""
    from ray.actor import ActorHandle

    # On the main thread, Ray Train would install a SIGINT handler that exits with status 0.
    fit_future = run_in_background(trainer.fit)
    controller = None
    try:
        while True:
            was_done = fit_future.done()
            try:
                message = pickle.loads(config.message_queue.get(timeout=1))
            except queue.Empty:
                if was_done:
                    raise _translate_fit_error(fit_future.exception(), config.run) from fit_future.exception()
                continue
            if isinstance(message, ActorHandle):
                controller = message
            elif isinstance(message, HeadcountError):
                raise message
            elif isinstance(message, Model):
                concurrent.futures.wait([fit_future], _ABORT_TIMEOUT_SECONDS)
                return message
            else:
                callback(message)
    finally:
        if controller is not None and not fit_future.done():
            ray_compat.abort_train_controller(controller, _ABORT_TIMEOUT_SECONDS)


def _translate_fit_error(error: BaseException | None, run: TrainingRun) -> HeadcountError:
    worker_failures = getattr(error, "worker_failures", None)
    cause = next(iter(worker_failures.values())) if worker_failures else getattr(error, "controller_failure", error)
    cause = getattr(cause, "cause", None) or cause  # A RayTaskError wraps the worker's exception.
    if isinstance(cause, HeadcountError):
        return cause
    description = f"{type(cause).__name__}: {' '.join(str(cause).split())[:250]}"
    if not worker_failures:
        return ClusterError(f"Ray Train cannot run the workers: {description}")
    return ClusterError(
        f"training failed after max_failures={MAX_FAILURES} restarts: {description}; "
        f"rerun the command to resume from {run.checkpoint_uri}"
    )


def _validate_reserved_gpu() -> None:
    import ray

    if (gpu_ids := ray.get_gpu_ids()) and not has_cuda():
        raise DeviceError(
            f"the node {socket.gethostname()} cannot use its reserved GPU {gpu_ids[0]}: training on it "
            f"{_CUDA_REQUIREMENTS}; pass --device cpu to train on CPUs"
        )


def _run_worker(train_loop_config: dict[str, Any]) -> None:
    """Run one rank. Ray Train restarts the workers after an exception, so deterministic errors are sent as messages."""
    import ray
    import ray.train.torch
    import torch

    gc.set_threshold(50_000)  # Fewer collections make the imports faster.
    config: _WorkerConfig = ray.get(train_loop_config["reference"])
    run, rank = config.run, ray.train.get_context().get_world_rank()
    last_progress_time = -math.inf

    def send_event(event: TrainingEvent) -> None:
        nonlocal last_progress_time
        if isinstance(event, StepCompleted) and event.step < run.total_steps:
            if time.monotonic() - last_progress_time < _PROGRESS_INTERVAL_SECONDS:
                return
            last_progress_time = time.monotonic()
        if rank == 0:
            _send_message(config.message_queue, event)

    try:
        validate_worker_access(run.marker_uri)
        _prepare_user_imports(config)
        torch.set_num_threads(config.resources.threads)
        device = ray.train.torch.get_device() if config.resources.gpus else torch.device("cpu")
        if model := _train_rank(run, device, config.resources, send_event, config.checkpoint_seconds):
            _send_message(config.message_queue, model)
    except HeadcountError as error:
        _send_message(config.message_queue, error)
    except Exception as error:
        # A collective fails when a peer dies. Gloo reports that as a plain RuntimeError, with its source file's path.
        if isinstance(error, torch.distributed.DistError | ray.exceptions.RayError) or "/gloo/" in str(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        failure = TrainingError(
            f"rank {rank} raised {type(error).__name__} at {frame.filename}:{frame.lineno}: "
            + str(error).strip().partition("\n")[0]
        )
        failure.add_note(traceback.format_exc())
        _send_message(config.message_queue, failure)


def _prepare_user_imports(config: _WorkerConfig) -> None:
    import ray

    module_names = _list_top_level_modules(config.run.recipe)
    if module_names and ray.get_runtime_context().get_node_id() == config.driver_node_id:
        sys.path += [entry for entry in config.driver_sys_path if entry not in sys.path]
    for name in module_names:
        if importlib.util.find_spec(name) is None:
            raise ClusterError(
                f"the node {socket.gethostname()} cannot import {name!r}; install it on every node, "
                "or add it to py_modules or working_dir in the Ray job's runtime_env"
            )


def _train_rank(
    run: TrainingRun,
    device: torch.device,
    resources: WorkerResources,
    callback: TrainingCallback,
    checkpoint_seconds: float,
) -> Model | None:
    import torch

    from headcount.training.trainer import run_training

    try:
        with torch.enable_grad(), _retain_freed_memory():
            return run_training(
                run,
                device,
                callback=callback,
                checkpoint_seconds=checkpoint_seconds,
                loader_workers=resources.loader_workers,
            )
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            f"{device} is out of memory with batch={run.recipe.batch_size} and crops.size={run.recipe.crops.size} "
            f"on workers={resources.workers}; lower --batch, or add workers"
        ) from error


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning each step's large buffers to the kernel, which costs page faults in the next step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_MMAP_THRESHOLD)  # Stays in effect if glibc rejects the next value.
    libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:  # The thresholds cannot be read. These are the values that glibc's dynamic adjustment converges to.
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_MMAP_THRESHOLD)
        libc.malloc_trim(0)
