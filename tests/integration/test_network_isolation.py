"""Every command, with default settings, in a new network namespace.

The namespace has an address and a default route on an unconnected veth pair, so libraries do attempt connections.
strace records every address that any process binds, connects or sends to.
"""

import ipaddress
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from support.factories import write_file
from support.processes import COMMAND, get_user_environment

NAMESPACE = ["unshare", "--net", "--map-root-user", "sh", "-ec"]
NETWORK = """
ip link set lo up
ip link add veth0 type veth peer name veth1
ip addr add 192.0.2.2/24 dev veth0
ip link set veth0 up
ip link set veth1 up
ip route add default dev veth0
"""
# strace waits for every descendant, so the server is stopped even if the request fails.
SERVE_ONE_REQUEST = """
until grep -qs Serving served; do sleep 1; kill -0 $!; done
curl -fsS --noproxy '*' -o response --data-binary @headcount-demo/result.png '127.0.0.1:8000/count?overlay=1' ||
    echo curl failed >&2
kill $!; wait $!"""
# http.server's own server class would look up this host's name.
CAMERA = "import http.server as h, socketserver as s; s.TCPServer(('127.0.0.1', 8002), h.SimpleHTTPRequestHandler)"
START_CAMERA = f"""{shlex.join([sys.executable, "-c", f"{CAMERA}.serve_forever()"])} 2> camera.log &
trap "kill $!" EXIT"""
TRACE = "strace -f -qq --seccomp-bpf -e signal=none -e trace=bind,connect,sendto,sendmsg,sendmmsg -s0 -o trace "


def run_traced(script, directory):
    """Run a shell script, and return its result and the system calls that used a non-loopback address."""
    has_tools = all(map(shutil.which, ("unshare", "ip", "strace", "curl")))
    if not has_tools or subprocess.run([*NAMESPACE, NETWORK], capture_output=True).returncode:
        pytest.skip("needs unshare, ip, strace, curl and permission to create a network namespace")
    command = [*NAMESPACE, f"{NETWORK}{TRACE} sh -ec {shlex.quote(script)}"]
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        # An earlier `ray start` leaves this file.
        write_file(Path(ray_directory, "ray/ray_current_cluster"), "192.0.2.2:6379")
        environment = get_user_environment() | {"HOME": str(directory), "RAY_TMPDIR": ray_directory}
        environment.pop("CI", None)  # Some libraries disable their telemetry if it is set.
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    calls = re.findall(r'(\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (directory / "trace").read_text())
    assert calls
    return result, {call for call in calls if not ipaddress.ip_address(call[1].removeprefix("::ffff:")).is_loopback}


def test_trace_detects_a_non_loopback_listener_and_connection(tmp_path):
    code = (
        "import socket; s = socket.create_server(('', 0)); socket.create_connection(('192.0.2.2', s.getsockname()[1]))"
    )
    _, external_calls = run_traced(shlex.join([sys.executable, "-c", code]), tmp_path)
    assert external_calls == {("bind", "0.0.0.0"), ("connect", "192.0.2.2")}


def test_every_command_uses_only_loopback(tmp_path, single_cpu):
    write_file(tmp_path / "short.toml", "passes = 0.2\nquantize = false")  # The demo has already quantized a model.
    stream_url = "http://127.0.0.1:8002/headcount-demo/scenes/test_data/images/IMG_1.jpg"
    write_file(tmp_path / "cameras.toml", f'cameras.north.stream_url = "{stream_url}"')
    commands = [
        "demo",
        "finetune headcount-demo/density tuned --model headcount-demo/model --recipe short.toml --workers 2",
        "count headcount-demo/scenes/test_data/images/IMG_1.jpg",
        "evaluate headcount-demo/density --model headcount-demo/model --report report.html",
        "baseline headcount-demo/density",
        "serve --replicas 1 > served & " + SERVE_ONE_REQUEST,
        "watch cameras.toml --out live --every 1 --duration 3 2> watched",
        "report live counts.html",
        "model list",
        "model export tuned tuned.onnx",
    ]
    lines = [START_CAMERA, *(f"{shlex.join(COMMAND)} {command}" for command in commands)]
    result, external_calls = run_traced("\n".join(lines), tmp_path)
    assert external_calls == set()
    expected_line = r"Generating 48 |\$ headcount |Starting 1 replica|Training on |Step [\d,]+: "
    expected_line += r"|[\d,]+ of [\d,]+ (steps|images)"
    assert [line for line in result.stderr.splitlines() if not re.match(expected_line, line)] == []
    assert '.jpg HTTP/1.1" 200' in (tmp_path / "camera.log").read_text()
    assert not re.search(r"\bray\b|\x1b", result.stdout, re.IGNORECASE)

    counts = re.findall(r"^IMG_\d.jpg +(\d+) +([\d.]+)$", result.stdout, re.MULTILINE)
    assert len(counts) == 8
    true_total = sum(int(true) for true, _ in counts)
    assert sum(abs(float(predicted) - int(true)) for true, predicted in counts) < 0.1 * true_total
    with Image.open(tmp_path / "headcount-demo/result.png") as image:
        assert image.width > 1000


def test_embedded_ray_restarts_on_loopback_if_ray_was_imported_first(tmp_path):
    script = """
import os
import ray
import ray.data
from headcount.runtime.ray_session import connect_ray

original_environment = dict(os.environ)
for _ in range(2):
    with connect_ray():
        print(ray.get(ray.remote(lambda: ray.util.get_node_ip_address()).remote()))
    assert dict(os.environ) == original_environment
    assert not ray.is_initialized()
"""
    result, external_calls = run_traced(shlex.join([sys.executable, "-c", script]), tmp_path)
    assert (result.stdout.split(), external_calls) == (["127.0.0.1"] * 2, set())
