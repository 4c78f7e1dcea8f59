"""Running the gateway in this process, with its replicas on Ray Serve."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from headcount.devices import Device, Precision
from headcount.errors import ClusterError
from headcount.models.registry import can_load_network
from headcount.runtime import ray_session
from headcount.runtime.capacity import wait_for_capacity
from headcount.runtime.resources import NodeResources, TaskResources, plan_inference_resources
from headcount.serving.app import build_app
from headcount.serving.catalog import load_catalog
from headcount.storage import Location
from headcount.web.server import bind_listener, run_http_server

logger = logging.getLogger(__name__)

# No handler blocks an event loop, so Serve's auxiliary threads would only add two context switches per request.
_SERVE_VARIABLES = {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0", "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}


@contextmanager
def start_server(
    model_locations: Sequence[Location],
    *,
    zones: Location | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    replicas: int | None = None,
    threads: int = 1,
    device: Device = "auto",
    precision: Precision = "auto",
    address: str | None = None,
) -> Iterator[str]:
    """Yield the base URL once the replicas are ready. On exit, drain in-flight requests and delete the replicas."""
    catalog = load_catalog(model_locations, zones)
    if device == "auto" and not all(can_load_network(model, None) for model in catalog.models.values()):
        device = "cpu"  # Such a model has only an ONNX graph, so its replicas must not reserve a GPU.
    with ExitStack() as stack:
        listener = stack.enter_context(bind_listener(host, port, token))
        port = listener.getsockname()[1]
        stack.enter_context(ray_session.preserve_environment())
        os.environ.update(_SERVE_VARIABLES)
        stack.enter_context(ray_session.connect_ray(address))
        from headcount.serving.deployment import deploy_replicas  # Serve reads _SERVE_VARIABLES on import.

        wait_for_capacity({"GPU": 0.5} if device == "cuda" else {"CPU": threads}, replicas or 1)
        resources = plan_replica_resources(ray_session.list_live_nodes(), replicas, threads, device)
        logger.info("Starting %d %s.", resources.count, "replica" if resources.count == 1 else "replicas")
        backend = stack.enter_context(deploy_replicas(catalog.models, resources, precision, port))
        stack.enter_context(run_http_server(build_app(backend, catalog, token, host), listener))
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"


def plan_replica_resources(nodes: NodeResources, replicas: int | None, threads: int, device: Device) -> TaskResources:
    """`replicas` defaults to the number that fit on `nodes`: two per GPU, or else one per `threads` CPUs."""
    capacity = plan_inference_resources(nodes, device)
    if not capacity.gpus:
        capacity = TaskResources(int(sum(node.get("CPU", 0) // threads for node in nodes)), threads)
    replicas = replicas or max(capacity.count, 1)
    if replicas > capacity.count:
        raise ClusterError(
            f"replicas={replicas} with threads={threads} exceeds the cluster's capacity of {capacity.count} replicas"
        )
    return TaskResources(replicas, capacity.cpus, capacity.gpus)
