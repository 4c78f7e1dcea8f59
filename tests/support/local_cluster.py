"""A Ray cluster of several nodes on this machine, with one `ray start` process for each."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import wait_until

ADDRESS, METRICS_PORT = "127.0.0.1:6379", 8080
RAY = str(Path(sys.executable).with_name("ray"))
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Ray's defaults are too short for several nodes that share a busy machine's cores.
_STARTUP_TIMEOUTS = {
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_raylet_start_wait_time_s": "60",
    "RAY_worker_register_timeout_seconds": "180",
}


def isolate_network():
    """Re-execute this script in new network, mount and PID namespaces, so that `ray start` reaches only loopback."""
    if not os.environ.get("ISOLATED"):
        script = 'ip link set lo up && "$@"; exit $?'
        command = [*UNSHARE, "sh", "-c", script, "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {"ISOLATED": "1"})


class Cluster:
    def __init__(self, head_cpus=0, *, dashboard=False, cwd=None, environment=None, options=()):
        self._temp_directory, self._cwd = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True), cwd
        os.environ.update(
            RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16), RAY_TMPDIR=self._temp_directory.name
        )
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(_STARTUP_TIMEOUTS)
        self._environment, self.log_directory, self.nodes = environment or {}, Path(self._temp_directory.name), []
        self._start_node(
            "--head",
            f"--num-cpus={head_cpus}",
            f"--include-dashboard={dashboard}",
            f"--metrics-export-port={METRICS_PORT}",
            *options,
        )

    def add_node(self):
        self._start_node(f"--address={ADDRESS}", "--num-cpus=1")

    def _start_node(self, *options):
        """On a busy machine, a raylet can exit because its agents start too slowly, so the start is retried."""
        for _ in range(3):
            if (error_output := self._try_start_node(options)) is None:
                return
            self.kill_node(self.nodes[-1])
        raise AssertionError(error_output)

    def _try_start_node(self, options):
        """Return None on success, and otherwise the output of `ray start`."""
        tag = uuid.uuid4().hex
        log_path = self.log_directory / f"{tag}.txt"
        # Port 0 selects a free port. With the default ports, the nodes would conflict.
        ports = ["--min-worker-port=0", "--max-worker-port=0"] + ["--dashboard-agent-listen-port=0"] * bool(self.nodes)
        with log_path.open("w") as stream:
            process = subprocess.Popen(
                [RAY, "start", "--block", "--object-store-memory=500000000", *ports, *options],
                env=os.environ | self._environment | {"NODE_TAG": tag, "SPT_NOENV": "1", "PYTHONUNBUFFERED": "1"},
                cwd=self._cwd or self.log_directory,
                stdout=stream,
                stderr=stream,
            )
        self.nodes.append(tag)
        wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll() is not None)
        return None if process.poll() is None else log_path.read_text()

    def list_processes(self, node, title=""):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("NODE_TAG") == node and " ".join(process.cmdline()).startswith(title):
                    processes.append(process)
        return processes

    def count_raylets(self):
        """Return the number of running nodes, including those that the head's autoscaler has started."""
        return sum(process.name() == "raylet" for node in self.nodes for process in self.list_processes(node))

    def kill_node(self, node):
        self.nodes.remove(node)
        while processes := self.list_processes(node):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for node in list(self.nodes):
            self.kill_node(node)
        self._temp_directory.cleanup()


def start_autoscaling_cluster(directory, autoscaler_version=2, cpu_node_size=2):
    """Start a head node without CPUs. Ray's own autoscaler can add one CPU node and one GPU node on this machine."""
    head_type, head_id = "ray.head.default", "f" * 51 + "00000"  # The node id that FakeMultiNodeProvider expects.
    node_types = {head_type: {"CPU": 0}, "cpu": {"CPU": cpu_node_size}, "gpu": {"CPU": 1, "GPU": 1}}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": head_type,
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": int(name != head_type)}
            for name, resources in node_types.items()
        },
        "auth": {},
        "idle_timeout_minutes": 10,
        "upscaling_speed": 1,
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{step}_commands": [] for step in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    }
    (config_path := directory / "autoscaling.json").write_text(json.dumps(config))
    environment = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": head_id,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_NODE_TYPE_NAME": head_type,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
        "RAY_enable_autoscaler_v2": str(autoscaler_version - 1),
    }
    return Cluster(0, environment=environment, options=[f"--autoscaling-config={config_path}"])
