"""Spreads cameras over Ray actors, behind the interface of a single `CameraWorker`."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from headcount.errors import ClusterError, HeadcountError
from headcount.live.config import CameraTask
from headcount.live.messages import CameraErrorMessage, Message
from headcount.live.worker import CameraWorker, WorkerOptions
from headcount.runtime.capacity import request_worker_resources
from headcount.runtime.ray_session import list_live_nodes
from headcount.runtime.resources import sum_resource

logger = logging.getLogger(__name__)

_CAMERAS_PER_ACTOR = 20  # For the default number of actors.
_MAX_ACTOR_CPUS = 4
_START_TIMEOUT_SECONDS = 300
_CLOSE_TIMEOUT_SECONDS = 10
_RESTART_DELAY_SECONDS = 2


@dataclass(eq=False)
class _Shard:
    actor: Any = None
    tasks: dict[str, CameraTask] = field(default_factory=dict)
    sample_requests: list[tuple[str, float]] = field(default_factory=list)
    pending_call: Any = None
    restart_time: float = 0.0


class RayWorkerPool:
    """Requires a Ray connection. An actor that dies is replaced, and its cameras are offline until then."""

    def __init__(self, options: WorkerOptions, worker_count: int | None, camera_count: int) -> None:
        nodes = list_live_nodes()
        if worker_count is None:
            capacity = (options.device != "cpu" and sum_resource(nodes, "GPU")) or sum_resource(nodes, "CPU")
            worker_count = max(1, min(math.ceil(camera_count / _CAMERAS_PER_ACTOR), int(capacity)))
        resources = request_worker_resources(worker_count, options.device)
        cpus = min(resources.cpus, _MAX_ACTOR_CPUS)
        self._options = replace(options, cpu_count=max(1, int(cpus)))
        self._actor_class: Any = ray.remote(num_cpus=cpus, num_gpus=resources.gpus)(CameraWorker)
        self._shards = [_Shard() for _ in range(worker_count)]
        self._has_started = False

    def set_tasks(self, tasks: Mapping[str, CameraTask]) -> None:
        """Keep each camera on its actor, and give each new camera to the actor that has the fewest."""
        for shard in self._shards:
            shard.tasks = {name: tasks[name] for name in shard.tasks if name in tasks}
        for name, task in tasks.items():
            if not any(name in shard.tasks for shard in self._shards):
                min(self._shards, key=lambda shard: len(shard.tasks)).tasks[name] = task
        calls = [self._configure_actor(shard) for shard in self._shards]
        # On a reload, waiting for an actor that is being replaced would delay the other actors' alerts.
        if not self._has_started:
            try:
                ray.get(calls, timeout=_START_TIMEOUT_SECONDS)
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, HeadcountError):
                    raise error.cause from None
                raise ClusterError(f"cannot start the camera workers: {type(error).__name__}") from error
            self._has_started = True

    def exchange_messages(self, sample_requests: Sequence[tuple[str, float]], timeout_seconds: float) -> list[Message]:
        for shard in self._shards:
            shard.sample_requests += [request for request in sample_requests if request[0] in shard.tasks]
            if shard.pending_call is None and time.monotonic() >= shard.restart_time:
                if shard.actor is None:
                    shard.pending_call = self._configure_actor(shard)
                else:
                    shard.pending_call = shard.actor.exchange_messages.remote(shard.sample_requests, timeout_seconds)
                shard.sample_requests = []
        shards_by_call = {shard.pending_call: shard for shard in self._shards if shard.pending_call is not None}
        if not shards_by_call:
            time.sleep(timeout_seconds)
            return []
        ready_calls, _ = ray.wait(list(shards_by_call), timeout=timeout_seconds)
        return [message for call in ready_calls for message in self._collect_messages(shards_by_call[call])]

    def close(self) -> list[Message]:
        shards = [shard for shard in self._shards if shard.actor is not None]
        messages: list[Message] = []
        for call in [shard.pending_call for shard in shards] + [shard.actor.close.remote() for shard in shards]:
            with suppress(RayError):
                messages += (call and ray.get(call, timeout=_CLOSE_TIMEOUT_SECONDS)) or []
        for shard in shards:
            ray.kill(shard.actor)
            shard.actor = None
        return messages

    def _configure_actor(self, shard: _Shard) -> Any:
        shard.actor = shard.actor or self._actor_class.remote(self._options)
        return shard.actor.set_tasks.remote(shard.tasks)

    def _collect_messages(self, shard: _Shard) -> list[Message]:
        call, shard.pending_call = shard.pending_call, None
        try:
            return ray.get(call) or []
        except RayError as error:
            logger.warning("A camera worker failed with %s. Starting another.", type(error).__name__)
            ray.kill(shard.actor)
            shard.actor, shard.restart_time = None, time.monotonic() + _RESTART_DELAY_SECONDS
            return [CameraErrorMessage(name, time.time(), "its worker process is restarting") for name in shard.tasks]
