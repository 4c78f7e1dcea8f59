"""Starting an embedded Ray, or connecting to the cluster that the user names."""

import json
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

import headcount
from headcount.devices import get_available_cpu_count
from headcount.errors import ClusterError
from headcount.runtime import ray_compat
from headcount.runtime.session_directories import claim_session_directory

# Each applies only if the user has not set it.
_DEFAULT_VARIABLES = {
    "GOMP_SPINCOUNT": "10000",  # At the default, torch's threads spin, and a busy core slows training tenfold.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # The handler prints a C++ stack trace on SIGTERM.
    # Ray never stops its OpenTelemetry exporter thread, which can segfault after shutdown. This selects OpenCensus.
    "RAY_enable_open_telemetry": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",  # An autoscaler takes minutes to start a node.
    "RAY_USAGE_STATS_ENABLED": "0",
}
_EMBEDDED_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback on Linux too.
    "RAY_ADDRESS": "local",  # Otherwise Ray Train's state client contacts the last cluster that `ray start` recorded.
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Saves a process, since an embedded Ray's node is not preempted.
}
# Workers must use the driver's S3 settings. Credentials are never forwarded, because Ray displays and logs the values.
_FORWARDED_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_MAX_ATTEMPTS",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "AWS_RESPONSE_CHECKSUM_VALIDATION",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
)
# Workers receive models from the driver, so the bundled weights are not uploaded with the package.
_UPLOAD_EXCLUDES = ["/models/bundled/*/", "__pycache__/"]
_MAX_TMPDIR_LENGTH = 30  # Ray creates its Unix sockets under TMPDIR, and a socket's path is limited to 107 bytes.


def is_cluster_configured(address: str | None = None) -> bool:
    """Return True if this process is connected to Ray, or if `address` or RAY_ADDRESS names a cluster."""
    return _is_connected() or _resolve_address(address) != "local"


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit. Unlike `patch.dict`, this never clears it, so other threads may read it."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})


@contextmanager
def connect_ray(address: str | None = None, module_paths: Sequence[str] = ()) -> Iterator[None]:
    """Run the block on the cluster at `address` or RAY_ADDRESS, or else on an embedded Ray that stops on exit.

    An existing connection is used unchanged. A new connection to a cluster uploads this package and `module_paths`.
    """
    if _is_connected():
        yield
        return
    address = _resolve_address(address)
    with ExitStack() as stack:
        stack.enter_context(preserve_environment())
        import ray
        import ray.data

        for name, value in _DEFAULT_VARIABLES.items():
            os.environ.setdefault(name, value)
        if address == "local":
            _set_embedded_variables()
        ray_compat.reset_auth_token_cache()
        stack.callback(ray_compat.reset_auth_token_cache)
        stack.enter_context(ray_compat.apply_import_time_settings())
        existing_processes, watchdog = _list_ray_processes(), None
        try:
            _initialize_ray(address, module_paths)
            if address == "local":
                stack.enter_context(claim_session_directory(ray_compat.get_session_directory()))
            _silence_console_handlers()
            watchdog = _start_agent_watchdog(_list_ray_processes() - existing_processes)
            yield
        finally:
            started_processes = _list_ray_processes() - existing_processes
            try:
                ray.shutdown()
            finally:  # Ray's workers and agents would otherwise run for several more seconds.
                for process in started_processes:
                    with suppress(psutil.Error):
                        process.kill()
                if watchdog:
                    watchdog.kill()
                    watchdog.communicate()


def list_live_nodes() -> list[dict[str, float]]:
    """Return the resources of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def get_driver_node_affinity() -> Any:
    """Return the scheduling strategy for an actor that must survive the loss of any worker node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def _is_connected() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def _resolve_address(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


def _set_embedded_variables() -> None:
    os.environ.update(_EMBEDDED_VARIABLES)
    os.environ.pop("RAY_API_SERVER_ADDRESS", None)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Otherwise Ray writes one to the home directory.
    if len(os.environ.get("TMPDIR", "")) > _MAX_TMPDIR_LENGTH:
        os.environ.setdefault("RAY_TMPDIR", "/tmp")


def _initialize_ray(address: str, module_paths: Sequence[str]) -> None:
    import ray

    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    try:
        with warnings.catch_warnings(action="ignore"), ray_compat.disable_driver_hooks():
            if address != "local":
                ray.init(address, runtime_env=_build_runtime_env(module_paths), **options)
                return
            cpu_count = max(1, min(get_available_cpu_count(), ray_compat.detect_cpu_count()))
            with ray_compat.disable_auxiliary_processes(), _reraise_interrupt():
                ray.init("local", num_cpus=cpu_count, include_dashboard=False, **options)
    except Exception as error:
        action = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
        reason = str(error).strip().partition("\n")[0]
        raise ClusterError(f"cannot {action}: {reason}") from error


@contextmanager
def _reraise_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt after the block if SIGINT arrived in it, even if the block discarded the exception."""
    is_main_thread, interrupts = threading.current_thread() is threading.main_thread(), []
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def record_interrupt(signal_number: int, frame: Any) -> None:
        interrupts.append(signal_number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt


def _build_runtime_env(module_paths: Sequence[str]) -> dict[str, Any]:
    """Omit the keys and variables that `ray job submit` has set, because Ray rejects a conflict."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    names = [name for name in _FORWARDED_VARIABLES if name in os.environ and name not in submitted.get("env_vars", {})]
    runtime_env: dict[str, Any] = {"env_vars": {name: os.environ[name] for name in names}}
    if "py_modules" not in submitted:
        runtime_env["py_modules"] = [str(Path(headcount.__file__).parent), *module_paths]
        if "excludes" not in submitted:
            runtime_env["excludes"] = _UPLOAD_EXCLUDES
    return runtime_env


def _list_ray_processes() -> set[psutil.Process]:
    """Return the descendants of this process that Ray started, and none that the user's program started."""
    import ray

    package_directory, processes = f"{Path(ray.__file__).parent}{os.sep}", set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(argument.startswith((package_directory, "ray::")) for argument in child.cmdline()[:3]):
                processes |= {child, *child.children(recursive=True)}
    return processes


def _start_agent_watchdog(processes: set[psutil.Process]) -> subprocess.Popen[bytes]:
    """Kill Ray's agents if this process gets SIGKILL. Unlike Ray's other processes, they would run for a minute."""
    agent_pids = []
    for process in processes:
        with suppress(psutil.Error):
            if re.search(r"^ray::\w+Agent|/ray/\S*/agent(/main)?\.py", " ".join(process.cmdline()[:3])):
                agent_pids.append(str(process.pid))
    script = 'read line; kill -KILL "$@" 2>/dev/null'  # `read` returns when this process's end of the pipe closes.
    command = ["sh", "-c", script, "watchdog", *agent_pids]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _silence_console_handlers() -> None:
    """Keep Ray's logs in its session directory, and off the terminal. The caller's own handlers are unchanged."""
    for name in ("ray", "ray.data", "ray.train"):
        for handler in logging.getLogger(name).handlers:
            if type(handler).__name__ in ("PlainRayHandler", "StreamHandler"):
                handler.setLevel(logging.CRITICAL + 1)
