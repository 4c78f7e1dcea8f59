"""Every use of Ray's private API. Ray is pinned to one minor version, and test_network_isolation guards upgrades."""

import ipaddress
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch


class AutoscalerStatus(NamedTuple):
    is_autoscaling: bool
    has_pending_nodes: bool  # True while a node is being launched or set up.


@contextmanager
def apply_import_time_settings() -> Iterator[None]:
    """Apply the variables that Ray reads only on import, since the caller may have imported it already."""
    from ray._private import auto_init_hook, ray_constants

    def is_enabled(name: str, *, default: bool) -> bool:
        return bool(ray_constants.env_bool(name, default))  # type: ignore[attr-defined,no-untyped-call]

    constants = {
        "ENABLE_RAY_CLUSTER": is_enabled("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", default=ray_constants.ENABLE_RAY_CLUSTER),
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": is_enabled("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", default=True),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": is_enabled("RAY_ENABLE_UV_RUN_RUNTIME_ENV", default=False),
    }
    # This is not restored. A background thread's call after shutdown would start another Ray, on every interface.
    auto_init_hook.enable_auto_connect = False
    with patch.multiple(ray_constants, **constants):  # type: ignore[call-overload]
        yield


def reset_auth_token_cache() -> None:
    """Make Ray read RAY_AUTH_TOKEN again. It otherwise keeps the first token that the process loaded."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def disable_driver_hooks() -> Iterator[None]:
    """Stop `ray.init` from printing worker errors on stdout, and from replacing the SIGTERM handler."""
    with patch("ray._private.worker.listen_error_messages"), patch("ray._private.utils.set_sigterm_handler"):
        yield


@contextmanager
def disable_auxiliary_processes() -> Iterator[None]:
    """Stop `ray.init` from starting processes that an embedded Ray does not need."""
    with ExitStack() as stack:
        # With include_dashboard=False this process still starts, and queries the cloud metadata services.
        stack.enter_context(patch("ray._private.services.start_api_server", return_value=("", None)))
        # Each takes a second to start, and there are no nodes to add and no logs to forward.
        stack.enter_context(patch("ray._private.node.Node.start_monitor"))
        stack.enter_context(patch("ray._private.node.Node.start_log_monitor"))
        yield


def get_session_directory() -> Path:
    from ray._private.worker import global_worker

    assert global_worker.node is not None
    return Path(global_worker.node.get_session_dir_path())


def detect_cpu_count() -> int:
    """Return the number of CPUs that Ray detects, which reflects cgroup v1 and v2 quotas."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


def get_autoscaler_status() -> AutoscalerStatus:
    """Read what `ray status` shows. Ray exposes neither an autoscaler's node types nor its limits."""
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        node_types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
        has_pending_nodes = bool(status.pending_launches or status.pending_nodes)
    else:
        report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report", {})
        node_types = list(report.get("active_nodes", ()))
        has_pending_nodes = bool(report.get("pending_launches") or report.get("pending_nodes"))
    # A node that no autoscaler manages has no type, or one that Ray derives from its id.
    is_autoscaling = any(name and not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in node_types)
    return AutoscalerStatus(is_autoscaling, has_pending_nodes)


def create_torch_config(backend: str, rendezvous_directory: str, validate_worker: Callable[[], None]) -> Any:
    """Return a `TorchConfig` that calls `validate_worker` on each worker before it creates the process group.

    If Ray is bound to loopback, the rendezvous is a `FileStore` in `rendezvous_directory`. Ray Train's `TCPStore`
    would listen on every interface, and make DNS queries.
    """
    import ray
    from ray.train.torch.config import TorchConfig, _TorchBackend

    is_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback

    class LoopbackBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(validate_worker)
            if not is_loopback:
                super().on_start(worker_group, backend_config)
            elif len(worker_group) > 1:
                store_path = f"{rendezvous_directory}/rendezvous-{uuid.uuid4().hex}"  # A restart needs a new file.
                worker_group.execute(_init_process_group, backend, store_path, backend_config.timeout_s)

    class LoopbackTorchConfig(TorchConfig):
        backend_cls = LoopbackBackend

    return LoopbackTorchConfig(backend=backend)


def _init_process_group(backend: str, store_path: str, timeout_seconds: int) -> None:
    import ray.train
    import torch.distributed as dist

    context = ray.train.get_context()
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As Ray Train's own backend does.
    dist.init_process_group(
        backend,
        f"file://{store_path}",
        timedelta(seconds=timeout_seconds),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )


def create_controller_callback(send_handle: Callable[[Any], None]) -> Any:
    """Return a Ray Train callback that passes the controller's actor handle to `send_handle` when it starts."""
    import ray
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class SendHandleCallback(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            send_handle(ray.get_runtime_context().current_actor)

    return SendHandleCallback()


def abort_train_controller(controller: Any, timeout_seconds: float) -> None:
    """Stop a Ray Train run's workers and release their resources. Ray Train itself does so only on SIGINT."""
    import ray

    with suppress(ray.exceptions.RayError):  # `abort` exits the actor, so the call raises ActorDiedError.
        ray.get(controller.abort.remote(), timeout=timeout_seconds)
    ray.kill(controller)


def bind_replica_to_node_address() -> None:
    """Bind this Serve replica's gRPC port to its node's address. Serve's default is every interface."""
    import ray
    from ray.serve._private import replica

    add_port: Any = replica.add_port_to_grpc_server  # type: ignore[attr-defined]
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)  # type: ignore[attr-defined]


def reset_serve_client() -> None:
    """Discard Serve's cached controller handle, which is invalid after `ray.shutdown`."""
    from ray.serve import context

    context._set_global_client(None)
