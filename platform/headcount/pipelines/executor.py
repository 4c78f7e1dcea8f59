"""Running a job's tasks, on Ray Data or in this process. Workers commit their own output and return only reports.

Ray's own retries are disabled, because they would repeat a task from its start, and forever if one item always crashes
its worker. The driver instead resubmits an unfinished task from its last commit. Until its first commit, a resubmitted
task records each item's index in storage before processing it, which attributes the next crash to that item.
"""

import logging
import pickle
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple, Protocol

from headcount import storage
from headcount.devices import Device
from headcount.errors import ClusterError, HeadcountError, NotFoundError, WorkerCrashError
from headcount.runtime import capacity, ray_session
from headcount.runtime.resources import TaskResources
from headcount.runtime.storage_checks import validate_worker_access

logger = logging.getLogger(__name__)

COMMIT_SECONDS = 10.0
MAX_WORKER_CRASHES = 3
MAX_LOCAL_FILES = 500  # Up to these limits, starting Ray takes longer than it saves.
MAX_LOCAL_BYTES = 2**26
_FIRST_COMMIT_SECONDS = 1.0
_MAX_FAILED_ITEMS_PER_TASK = 20
_worker_jobs: dict[str, Any] = {}  # At most one entry, so that a worker's tasks share the job's cached properties.


@dataclass(frozen=True)
class TaskAttempt:
    start_index: int = 0  # The number of outputs that earlier attempts committed. This attempt skips them.
    failed_indices: frozenset[int] = frozenset()  # The items that crashed `MAX_WORKER_CRASHES` workers each.
    crash_count: int = 0  # Consecutive crashes at `crash_index`, or before any item if that is None.
    crash_index: int | None = None

    @property
    def is_retry(self) -> bool:
        """If True, the job must not decode ahead, so that a crash is attributed to the item that caused it."""
        return self.crash_count > 0

    @property
    def is_input_failed(self) -> bool:
        """True if skipping the item did not stop the crashes, as when reading a container causes them."""
        return self.crash_index is not None and self.crash_count >= 2 * MAX_WORKER_CRASHES


class Job[Input, Output, Report](Protocol):
    """The picklable work of one run."""

    def process(self, task_input: Input, attempt: TaskAttempt, /) -> Iterator[Output]:
        """Yield one output for each item from `attempt.start_index` on; an error for one in `failed_indices`."""

    def commit(self, task_input: Input, outputs: list[Output], /) -> Report:
        """Store `outputs` and summarize them. After a crash, an output may be committed again."""

    def is_atomic(self, task_input: Input, /) -> bool:
        """Return True if the task's outputs must be committed together, at its end."""


class _Task(NamedTuple):
    task_id: int
    task_input: Any
    attempt: TaskAttempt


class _Checkpoint(NamedTuple):
    task_id: int
    next_index: int | None  # None after the task's last commit.
    report: Any


def make_worker_crash_error(uri: str) -> WorkerCrashError:
    """Return the error for an item in `failed_indices`. The next run retries the item."""
    return WorkerCrashError(
        f"cannot process {storage.escape_non_utf8(uri)}: {MAX_WORKER_CRASHES} consecutive workers crashed on it, "
        "as they do when memory is exhausted"
    )


class LocalExecutor:
    """Runs tasks one after another in this process."""

    worker_count = 1
    thread_count: int | None = None  # For each task. None is every core.

    def __init__(self, device: Device) -> None:
        self.device = device

    def run_tasks[Input, Report](self, job: Job[Input, Any, Report], inputs: Sequence[Input]) -> Generator[Report]:
        """Run one task for each input, and yield the report of each commit."""
        for task_id, task_input in enumerate(inputs):
            for checkpoint in _run_task(job, _Task(task_id, task_input, TaskAttempt()), COMMIT_SECONDS):
                yield checkpoint.report


class RayExecutor:
    """Runs tasks on Ray Data. Each worker first verifies that it can read `required_uris`."""

    def __init__(
        self, resources: TaskResources, scratch_directory: str, required_uris: Sequence[str] = (), thread_count: int = 1
    ) -> None:
        self.worker_count, self.thread_count = resources.count, thread_count
        # Never "auto": a reserved GPU that is unusable must raise instead of falling back to the CPU.
        self.device: Device = "cuda" if resources.gpus else "cpu"
        self._resources, self._scratch_directory, self._required_uris = resources, scratch_directory, required_uris

    def run_tasks[Input, Report](self, job: Job[Input, Any, Report], inputs: Sequence[Input]) -> Generator[Report]:
        """Run one task for each input, and yield the report of each commit, in order of completion."""
        from ray import cloudpickle

        queue = deque(_Task(task_id, task_input, TaskAttempt()) for task_id, task_input in enumerate(inputs))
        runner = _TaskRunner(uuid.uuid4().hex, cloudpickle.dumps(job), self._scratch_directory, self._required_uris)
        max_round_size = max(256, 32 * self.worker_count)  # Ray Data materializes a dataset's inputs up front.
        while queue:
            tasks = {task.task_id: task for task in (queue.popleft() for _ in range(min(len(queue), max_round_size)))}
            with closing(self._run_round(runner, list(tasks.values()))) as checkpoints:
                for task_id, next_index, report in checkpoints:
                    task = tasks.pop(task_id)
                    if next_index is not None:
                        tasks[task_id] = task._replace(attempt=TaskAttempt(next_index, task.attempt.failed_indices))
                    yield report
            queue.extend(task._replace(attempt=_plan_retry(task, runner)) for task in tasks.values())

    def _run_round(self, runner: _TaskRunner, tasks: list[_Task]) -> Generator[_Checkpoint]:
        import ray.data

        dataset = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
        context, resources = dataset.context, self._resources
        context.enable_progress_bars = False
        context.op_resource_reservation_enabled = False  # It leaves CPUs idle, and reports need no backpressure.
        context.target_max_block_size = 1  # Each report is sent at once.
        context.max_errored_blocks = -1
        options: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow", "num_cpus": resources.cpus}

        def run_batch(batch: Any) -> Iterator[dict[str, list[bytes]]]:
            return runner.run_batch(batch)

        class TaskActor:
            def __call__(self, batch: Any) -> Iterator[dict[str, list[bytes]]]:
                yield from runner.run_batch(batch)

        # Ray Data deprecates the retry options, but has no other way to disable its unlimited retries.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if resources.gpus:  # CUDA binds a process to the first GPU that it uses, so GPU tasks run in actors.
                initial_size = min(resources.count, len(tasks))
                pool = ray.data.ActorPoolStrategy(min_size=1, max_size=resources.count, initial_size=initial_size)
                options |= {"compute": pool, "num_gpus": resources.gpus, "max_task_retries": 0}
                results = dataset.map_batches(TaskActor, **options)
            else:
                results = dataset.map_batches(run_batch, max_retries=0, **options)
        try:
            for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for cell in block["result"] if len(block) else ():
                    if isinstance(result := pickle.loads(cell.as_buffer()), Exception):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:  # Such as a report that was lost with its node.
            logger.debug("Resubmitting the unfinished tasks after: %s", error)


Executor = LocalExecutor | RayExecutor


@contextmanager
def open_executor(
    directory: str,
    address: str | None,
    *,
    file_count: int,
    total_bytes: int,
    device: Device = "cpu",
    required_uris: Sequence[str] = (),
    needs_isolation: bool = False,
) -> Iterator[Executor]:
    """Yield the executor for a run that writes to `directory`, and reads `file_count` files or parts of files.

    Ray is skipped for a small run and for a single file, unless a cluster is configured or `needs_isolation` is set.
    """
    is_small = file_count == 1 or (file_count <= MAX_LOCAL_FILES and total_bytes <= MAX_LOCAL_BYTES)
    is_cluster = ray_session.is_cluster_configured(address)
    if is_small and not is_cluster and not needs_isolation:
        yield LocalExecutor(device)
        return
    scratch_directory = f"{directory}/_tasks/{uuid.uuid4().hex[:12]}"
    # A directory of the same name on another node's own disk does not have this file.
    storage.write_bytes(marker_uri := f"{scratch_directory}/marker", b"\n")
    try:
        with ray_session.connect_ray(address):
            resources = capacity.request_task_resources(file_count, device)
            required_uris = (marker_uri, *required_uris)
            _validate_shared_paths([uri for uri in required_uris if not uri.startswith("s3://")])
            # A video or a tar file is one task, so a few of them need several threads each to use every core.
            thread_count = 1 if is_cluster else max(1, resources.count // file_count)
            thread_count = max(thread_count, int(resources.cpus))  # A GPU task reserves several CPUs for decoding.
            yield RayExecutor(resources, scratch_directory, required_uris, thread_count)
    finally:
        with suppress(HeadcountError):
            storage.remove(scratch_directory)


def map_inputs[Input, Result](
    executor: Executor, function: Callable[[Input], Result], inputs: Sequence[Input]
) -> list[Result]:
    """Call the idempotent `function` on each input, in one task each. The results are in no defined order."""
    return [result for results in executor.run_tasks(_FunctionJob(function), inputs) for result in results]


def run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in a daemon thread, which unlike a `ThreadPoolExecutor` thread does not delay exit on SIGINT."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


@dataclass(frozen=True)
class _FunctionJob[Input, Result]:
    function: Callable[[Input], Result]

    def process(self, task_input: Input, attempt: TaskAttempt) -> Iterator[Result]:
        yield self.function(task_input)

    def commit(self, task_input: Input, outputs: list[Result]) -> list[Result]:
        return outputs

    def is_atomic(self, task_input: Input) -> bool:
        return True


class _TaskRunner:
    """The part of `RayExecutor` that is sent to the workers."""

    def __init__(self, job_id: str, pickled_job: bytes, scratch_directory: str, required_uris: Sequence[str]) -> None:
        self._job_id, self._pickled_job, self._commit_seconds = job_id, pickled_job, COMMIT_SECONDS
        self._scratch_directory, self._required_uris = scratch_directory, required_uris

    def get_trace_uri(self, task: _Task) -> str:
        return f"{self._scratch_directory}/{task.task_id}"

    def run_batch(self, batch: Any) -> Iterator[dict[str, list[bytes]]]:
        try:
            if self._job_id not in _worker_jobs:
                validate_worker_access(*self._required_uris)
                _worker_jobs.clear()
                _worker_jobs[self._job_id] = pickle.loads(self._pickled_job)
            for task in map(pickle.loads, batch["task"].to_pylist()):
                trace_uri = self.get_trace_uri(task) if task.attempt.is_retry else None
                for checkpoint in _run_task(_worker_jobs[self._job_id], task, self._commit_seconds, trace_uri):
                    yield {"result": [pickle.dumps(checkpoint)]}
        except Exception as error:  # Returned as a value, because the driver takes a failed task for a crash.
            logger.debug("A task failed", exc_info=True)
            if not isinstance(error, HeadcountError):
                error = ClusterError(f"a Ray task failed: {type(error).__name__}: {' '.join(str(error).split()):.300}")
            yield {"result": [pickle.dumps(error)]}


def _run_task(
    job: Job[Any, Any, Any], task: _Task, commit_seconds: float, trace_uri: str | None = None
) -> Iterator[_Checkpoint]:
    task_id, task_input, attempt = task
    is_atomic, outputs = job.is_atomic(task_input), list[Any]()
    # An early first commit shows progress. A retry must instead stay traced until it has reached the crash.
    commit_time = time.monotonic() + (commit_seconds if trace_uri else min(commit_seconds, _FIRST_COMMIT_SECONDS))
    iterator = job.process(task_input, attempt)
    for index in count(attempt.start_index):
        try:
            if trace_uri:
                storage.write_bytes(trace_uri, str(index).encode())
            outputs.append(next(iterator))
        except StopIteration:
            break
        except BaseException:  # Finished work is kept on an error or a signal.
            if outputs and not is_atomic:
                yield _Checkpoint(task_id, index, job.commit(task_input, outputs))
            raise
        if not is_atomic and (time.monotonic() >= commit_time or index in attempt.failed_indices):
            report, outputs = job.commit(task_input, outputs), []
            if trace_uri:
                storage.remove(trace_uri)
            trace_uri, commit_time = None, time.monotonic() + commit_seconds
            yield _Checkpoint(task_id, index + 1, report)
    yield _Checkpoint(task_id, None, job.commit(task_input, outputs))


def _plan_retry(task: _Task, runner: _TaskRunner) -> TaskAttempt:
    """Return the attempt that follows a crash of `task`."""
    attempt, crash_index = task.attempt, None
    if attempt.is_retry:
        with suppress(NotFoundError):
            crash_index = int(storage.read_bytes(runner.get_trace_uri(task)))
        storage.remove(runner.get_trace_uri(task))
    crash_count = attempt.crash_count + 1 if attempt.crash_index in (None, crash_index) else 1
    failed_indices = attempt.failed_indices
    if crash_index is not None and crash_index == attempt.crash_index and crash_count >= MAX_WORKER_CRASHES:
        failed_indices |= {crash_index}
    if crash_count > 2 * MAX_WORKER_CRASHES or len(failed_indices) > _MAX_FAILED_ITEMS_PER_TASK:
        raise ClusterError("workers crash repeatedly on any input; check Ray's logs and the workers' memory")
    return replace(attempt, failed_indices=failed_indices, crash_count=crash_count, crash_index=crash_index)


def _validate_shared_paths(paths: Sequence[str]) -> None:
    """Raise `ClusterError` unless every other live node that can run tasks has `paths`."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    driver_node_id = ray.get_runtime_context().get_node_id()
    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    validate_paths = ray.remote(num_cpus=0, max_retries=0)(validate_worker_access)
    references = [
        validate_paths.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote(*paths)
        for node_id in node_ids
        if paths and node_id != driver_node_id
    ]
    for reference in references:
        try:
            ray.get(reference)
        except ray.exceptions.RayError as error:  # Any other error is the loss of that node.
            if isinstance(cause := getattr(error, "cause", None), ClusterError):
                raise cause from None
