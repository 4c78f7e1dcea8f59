"""The Ray Serve deployments: the replicas, and the gateway that a Serve config runs in front of them."""

import asyncio
import logging
import os
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from pydantic import Field
from ray import serve
from ray.serve.exceptions import RayServeException

from headcount.devices import Device, Precision
from headcount.errors import ClusterError
from headcount.models.model_directory import Model
from headcount.runtime import ray_compat
from headcount.runtime.resources import TaskResources
from headcount.schemas.http import CountResponse, ErrorResponse
from headcount.schemas.validation import StrictModel
from headcount.serving.app import Backend, build_app
from headcount.serving.catalog import Catalog, load_catalog
from headcount.serving.local_transport import LocalReplicas, remove_socket, start_listener
from headcount.serving.replica import CountHandler, CountRequest
from headcount.web.server import DRAIN_TIMEOUT_SECONDS, bind_listener, build_http_server

_REQUEST_TIMEOUT_SECONDS = 120
_BASE_MAX_IN_FLIGHT = 16  # The gateway returns 429 above this, plus _MAX_IN_FLIGHT_PER_REPLICA for each replica.
_MAX_IN_FLIGHT_PER_REPLICA = 3
_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 0.2,
    "graceful_shutdown_timeout_s": DRAIN_TIMEOUT_SECONDS + 5,
}


def select_replica_device(device: Device, *, has_reserved_gpu: bool) -> Device:
    """Resolve "auto" by the reservation, so that an unusable GPU is an error and an unreserved one is not used."""
    if device != "auto":
        return device
    return "cuda" if has_reserved_gpu else "cpu"


@serve.deployment(name="Replica", max_ongoing_requests=2 * _BASE_MAX_IN_FLIGHT, **_DEPLOYMENT_OPTIONS)
class _Replica:
    def __init__(
        self,
        models: Mapping[str, Model],
        device: Device,
        precision: Precision,
        threads: int,
        socket_directory: Path | None = None,
    ) -> None:
        ray_compat.bind_replica_to_node_address()
        warnings.filterwarnings("ignore", module=r"PIL\.")  # The decoder handles corrupt EXIF and large images.
        device = select_replica_device(device, has_reserved_gpu=bool(ray.get_gpu_ids()))
        self._handler = CountHandler(models, device, precision, threads)
        self._executor, self._socket_directory = ThreadPoolExecutor(1), socket_directory
        if socket_directory:
            start_listener(socket_directory, self._handler.count_image)

    async def count_image(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse:
        return await asyncio.wrap_future(self._executor.submit(self._handler.count_image, request, image_bytes))

    async def check_health(self) -> None:
        """Serve replaces the replica after three consecutive failures."""
        try:
            await asyncio.to_thread(self._handler.check_health)  # The executor would make it wait for the queue.
        except Exception:
            if self._socket_directory:  # Otherwise calls would arrive after Serve has stopped routing to this replica.
                remove_socket(self._socket_directory)
            raise


class _ServeBackend:
    """Forwards requests to the replicas.

    It limits in-flight requests below the replicas' total `max_ongoing_requests`, because Serve's router can leave a
    request pending indefinitely after a replica rejects it under load.
    """

    def __init__(self, handle: Any, local_replicas: LocalReplicas | None = None) -> None:
        self._handle, self._local_replicas = handle, local_replicas
        self._in_flight_count = 0
        self._replica_count = 1
        self._last_refresh_time = 0.0

    async def count_image(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse:
        if self._in_flight_count >= _BASE_MAX_IN_FLIGHT:
            await self._refresh_replica_count()
            if self._in_flight_count >= _BASE_MAX_IN_FLIGHT + _MAX_IN_FLIGHT_PER_REPLICA * self._replica_count:
                return ErrorResponse(
                    code="busy", error=f"the queue is full: {self._in_flight_count} requests are in flight"
                )
        self._in_flight_count += 1
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                response = await self._call_replica(request, image_bytes)
        except TimeoutError:
            return ErrorResponse(code="unavailable", error=f"no replica responded within {_REQUEST_TIMEOUT_SECONDS} s")
        except ray.exceptions.RayActorError, RayServeException, ConnectionError:
            # Not retried: the image may have caused the crash.
            return ErrorResponse(code="unavailable", error="the replica exited while handling this request")
        finally:
            self._in_flight_count -= 1
        return response

    async def is_ready(self) -> bool:
        await self._refresh_replica_count()
        return self._replica_count > 0

    async def _call_replica(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse:
        response: CountResponse | ErrorResponse | None = None
        if self._local_replicas:
            response = await self._local_replicas.call(request, image_bytes)
        return response or await self._handle.count_image.remote(request, image_bytes)

    async def _refresh_replica_count(self) -> None:
        if time.monotonic() - self._last_refresh_time > 1:
            self._last_refresh_time = time.monotonic()
            try:
                status = await asyncio.wait_for(asyncio.to_thread(serve.status), 10)
                states = status.applications[self._handle.app_name].deployments["Replica"].replica_states
                self._replica_count = states.get("RUNNING", 0)  # type: ignore[call-overload]
            except TimeoutError, KeyError, ray.exceptions.RayError, RayServeException:
                self._replica_count = 0


@contextmanager
def deploy_replicas(
    models: Mapping[str, Model], resources: TaskResources, precision: Precision, port: int
) -> Iterator[Backend]:
    """Run replicas for a gateway in this process, and delete them on exit. `port` makes the application name unique."""
    name = f"headcount-{socket.gethostname()}-{port}"
    deployment = _Replica.options(  # type: ignore[attr-defined]
        num_replicas=resources.count,
        ray_actor_options={"num_cpus": resources.cpus, "num_gpus": resources.gpus},
        max_constructor_retry_count=2,
    )
    serve_logger = logging.getLogger("ray.serve")
    serve_logger.addFilter(_drop_log_record)  # Serve would print a line for each rejected request.
    temporary_directory = tempfile.TemporaryDirectory(prefix="headcount-", ignore_cleanup_errors=True)
    socket_directory = Path(temporary_directory.name)
    try:
        try:
            serve.start(proxy_location="Disabled")
            bound_deployment = deployment.bind(models, "auto", precision, max(1, int(resources.cpus)), socket_directory)
            handle = serve.run(bound_deployment, name=name, route_prefix=None)
        except RuntimeError as error:
            raise ClusterError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        yield _ServeBackend(handle, LocalReplicas(socket_directory, resources.count))
    finally:
        with suppress(Exception):  # The cluster may already be unreachable.
            serve.delete(name)
        temporary_directory.cleanup()
        ray_compat.reset_serve_client()
        serve_logger.removeFilter(_drop_log_record)


def _drop_log_record(record: logging.LogRecord) -> bool:
    return False


class _ApplicationArguments(StrictModel):
    models: tuple[str, ...] = Field(default=("default",), min_length=1)
    zones: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    device: Device = "auto"
    precision: Precision = "auto"
    threads: int = Field(default=1, ge=1)


@serve.deployment(name="Gateway", max_replicas_per_node=1, ray_actor_options={"num_cpus": 0}, **_DEPLOYMENT_OPTIONS)
class _Gateway:
    async def __init__(self, handle: Any, catalog: Catalog, host: str, port: int) -> None:  # type: ignore[misc]
        ray_compat.bind_replica_to_node_address()
        token = os.environ.get("HEADCOUNT_TOKEN") or None  # Not an argument, because Ray displays and logs those.
        listener = bind_listener(host, port, token)
        self._server = build_http_server(build_app(_ServeBackend(handle), catalog, token, host))
        # The public `serve` method would replace Ray's signal handlers.
        self._server_task = asyncio.create_task(self._server._serve([listener]))

    def check_health(self) -> None:
        if self._server_task.done():
            raise RuntimeError("the HTTP server has stopped")

    async def __del__(self) -> None:
        if hasattr(self, "_server_task"):
            self._server.should_exit = True
            await self._server_task


def application(arguments: dict[str, Any]) -> Any:
    """Build the Serve application. Users' Serve configs, such as jobs/serve.yaml, import this name."""
    config = _ApplicationArguments.validate_settings(arguments, "the Serve config's args")
    catalog = load_catalog(config.models, config.zones)
    replicas = _Replica.bind(catalog.models, config.device, config.precision, config.threads)  # type: ignore[attr-defined]
    return _Gateway.bind(replicas, catalog, config.host, config.port)  # type: ignore[attr-defined]
