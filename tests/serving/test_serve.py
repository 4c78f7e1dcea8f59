"""The real command, on Ray Serve."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import requests

from headcount import Counter
from headcount.errors import ClusterError
from headcount.runtime.resources import TaskResources
from headcount.serving.server import plan_replica_resources
from support.factories import encode_image, write_file
from support.processes import start_command, wait_until

MANUAL_PATH = Path(__file__).parents[2] / "docs/serving.md"


def filter_processes_by_title(processes, title):
    matches = []
    for process in processes:
        with suppress(psutil.Error):
            matches += [process] * (title in " ".join(process.cmdline()))
    return matches


def test_the_server_under_load_after_a_kill_and_through_sigterm(tmp_path, photo):
    counter = Counter("mcnn-b")  # Slow enough for the queue to fill.
    small, large = encode_image(photo, "JPEG"), encode_image(photo.resize((1280, 960)), "JPEG")
    with (
        start_command("serve", "--port", 0, "--replicas", 1, "--model", "mcnn-b") as run,
        ThreadPoolExecutor(60) as pool,
    ):
        url = run.stdout.readline().split()[-1]
        post = partial(requests.post, f"{url}/count", timeout=120)
        assert requests.get(f"{url}/healthz").status_code == 200
        valid, truncated, repeated = pool.map(post, [small, small[:2000], small])
        assert [response.status_code for response in (valid, truncated, repeated)] == [200, 422, 200]
        assert valid.json()["count"] == pytest.approx(counter.count(small).count, abs=0.05)
        listen_addresses = [
            c.laddr.ip for p in run.list_child_processes() for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {address.removeprefix("::ffff:") for address in listen_addresses} <= {"127.0.0.1", "::1"}

        write_file(tmp_path / "crowd.jpg", small)
        blocks = re.findall(r"```(sh|python)\n((?:curl|import base64).*?)```", MANUAL_PATH.read_text(), re.DOTALL)
        assert len(blocks) == 2
        for language, code in blocks:
            program = [sys.executable, "-c"] if language == "python" else [shutil.which("sh"), "-ec"]
            example = [*program, code.replace("http://127.0.0.1:8000", url)]
            assert f"{valid.json()['count']}" in subprocess.check_output(example, cwd=tmp_path, text=True)

        overload_responses = list(pool.map(post, [large] * 60))
        assert {(response.status_code, response.headers.get("Retry-After")) for response in overload_responses} == {
            (200, None),
            (429, "1"),
        }

        (replica,) = filter_processes_by_title(run.list_child_processes(), ":Replica")
        replica.kill()
        wait_until(lambda: requests.get(f"{url}/healthz").status_code == 503, 60)
        assert post(small).status_code == 200
        wait_until(lambda: requests.get(f"{url}/healthz").status_code == 200, 60)

        in_flight_futures = [pool.submit(post, large) for _ in range(8)]
        wait_until(lambda: any(future.done() for future in in_flight_futures))
        run.terminate_through_background_thread()
        assert [future.result().status_code for future in in_flight_futures] == [200] * 8
        assert (run.communicate(timeout=90), run.returncode) == (("", "Starting 1 replica.\n"), 0)
        assert run.list_child_processes() == []


SERVE_TWICE_SCRIPT = '''
import os, signal, sys, time
import psutil, requests
import headcount
from headcount.models.model_directory import Model, load_model
from headcount.serving import catalog

class FaultyModel(Model):
    """Fails every count in the process that finds the marker file, as a failed CUDA context does."""
    def __getattribute__(self, name):
        if name == "manifest" and os.path.exists(MARKER_PATH):
            os.rename(MARKER_PATH, f"{MARKER_PATH}.{os.getpid()}")
        if name == "manifest" and os.path.exists(f"{MARKER_PATH}.{os.getpid()}"):
            raise RuntimeError("CUDA error: unspecified launch failure")
        return super().__getattribute__(name)

MARKER_PATH = f"{sys.argv[1]}.fault"
catalog.load_model = lambda location: FaultyModel(**vars(load_model(location)))

def get_process_state():
    return dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

expected_state = get_process_state()
for has_fault in (True, False):
    with headcount.serve_models(port=0, replicas=1) as url, open(sys.argv[1], "rb") as image:
        if has_fault:
            open(MARKER_PATH, "w").close()
            assert requests.post(f"{url}/count", image).status_code == 500
            while requests.get(f"{url}/healthz").status_code == 200:
                time.sleep(0.2)
            image.seek(0)
        print(requests.post(f"{url}/count", image).json()["count"])
    assert get_process_state() == expected_state
    open_ports = {entry.laddr.port for entry in psutil.Process().net_connections() if entry.status == "LISTEN"}
    assert int(url.rpartition(":")[2]) not in open_ports
'''


def test_a_script_serves_twice_keeps_its_state_and_gets_a_failed_replica_replaced(tmp_path, photo, counter):
    path = write_file(tmp_path / "crowd.jpg", encode_image(photo, "JPEG"))
    result = subprocess.run(
        [sys.executable, "-c", SERVE_TWICE_SCRIPT, path], capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    assert list(map(float, result.stdout.split())) == pytest.approx([counter.count(path).count] * 2, abs=0.05)


def test_replicas_fill_the_cpus_or_share_the_gpus():
    nodes = [{"CPU": 5}, {"CPU": 8, "GPU": 1}]
    assert plan_replica_resources(nodes, None, 2, "cpu") == TaskResources(6, 2, 0)
    assert plan_replica_resources(nodes, None, 1, "auto") == TaskResources(2, 4, 0.5)
    with pytest.raises(ClusterError, match="capacity of 6"):
        plan_replica_resources(nodes, 7, 2, "cpu")


def test_a_replica_with_a_reserved_gpu_requires_cuda():
    from headcount.serving.deployment import select_replica_device

    assert select_replica_device("auto", has_reserved_gpu=True) == "cuda"
    assert select_replica_device("auto", has_reserved_gpu=False) == "cpu"
    assert select_replica_device("cpu", has_reserved_gpu=True) == "cpu"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--host", "0.0.0.0"), "needs a token"),
        (("--host", "::", "--token", ""), "non-empty"),
        (("--model", "mcnn-c"), "mcnn-a, mcnn-b"),
    ],
)
def test_invalid_options_are_reported_before_ray_starts(headcount, options, expected_message):
    assert headcount("serve", *options).matches_error(expected_message)
