"""Runs the jobs on real clusters. In tests/, run `python -m integration.cluster_scenarios [SCENARIO...]`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import requests

from headcount import Counter, read_counts
from headcount.datasets.synthetic import draw_scene, write_dataset
from headcount.devices import has_cuda
from headcount.models.model_directory import load_model
from headcount.runtime.capacity import request_task_resources
from headcount.runtime.ray_session import connect_ray
from headcount.tables.density_table import read_index
from support.factories import encode_image, write_file, write_table
from support.local_cluster import ADDRESS, METRICS_PORT, RAY, Cluster, isolate_network, start_autoscaling_cluster
from support.processes import COMMAND, wait_until
from support.s3_server import ACCESS_KEY_ID, SECRET_ACCESS_KEY, S3Server

ROOT = Path(__file__).parents[2]
NODE_IP = "192.0.2.2"  # Assigned to the namespace's loopback device, so that Ray's address is not a loopback address.
USER_NETWORK = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 1, 1), nn.Softplus())
"""


def copy_checkout(temp_directory):
    """Copy the files that a job needs, and link this virtual environment as .venv."""
    directory = temp_directory / "checkout"
    for name in ("jobs", "platform"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / ".gitignore", directory)
    (directory / ".venv").symlink_to(sys.prefix)
    return directory


def submit_job(line, cwd):
    arguments = [RAY, *shlex.split(line.replace("\\\n", ""), comments=True)[1:]]
    result = subprocess.run(arguments, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout


def check_local_head(temp_directory, s3):
    """Run `ray job submit jobs/preprocess.py`, on ShanghaiTech if CROWD_DATASETS is set."""
    directory, datasets_root = copy_checkout(temp_directory), os.environ.get("CROWD_DATASETS")
    if datasets_root:
        (directory / "data").mkdir()
        (directory / "data/shanghaitech").symlink_to(Path(datasets_root, "shanghaitech").resolve())
    else:
        write_dataset(str(directory / "data/shanghaitech"), train=12, test=4, size_hw=(96, 128))
    image_count = 1198 if datasets_root else 16
    environment = {"PATH": os.defpath, "RAY_metrics_report_interval_ms": "1000"}
    with Cluster(2, dashboard=True, cwd=directory, environment=environment):
        status, output = submit_job("ray job submit jobs/preprocess.py", directory)
        assert status == 0, output
        assert len(read_index(str(directory / "data/density"))) == image_count

        def is_metric_exported():
            headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
            request = urllib.request.Request(f"http://127.0.0.1:{METRICS_PORT}/metrics", headers=headers)
            with urllib.request.urlopen(request) as response:
                values = re.findall(
                    r"^ray_headcount_images_succeeded_total\{.*\} (\S+)", response.read().decode(), re.M
                )
            return sum(map(float, values)) == image_count

        wait_until(is_metric_exported, 30)


def check_remote_cluster(temp_directory, s3):
    """Run the commands of docs/clusters.md against a head node that cannot import headcount."""
    directory, site_directory = copy_checkout(temp_directory), temp_directory / "site_directory"
    # Remove the editable install from sys.path, and keep its dependencies.
    write_file(
        site_directory / "sitecustomize.py",
        f"import sys\nsys.path[:] = [p for p in sys.path if p != {str(ROOT / 'platform')!r}]",
    )
    environment = {"PYTHONPATH": str(site_directory), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    assert subprocess.run([sys.executable, "-c", "import headcount"], env=environment, capture_output=True).returncode
    write_dataset(str(temp_directory / "scenes"), train=12, test=4, size_hw=(96, 128))
    s3.upload_directory(temp_directory / "scenes", "remote/dataset")
    s3.upload_directory(temp_directory / "scenes", "remote/frames")
    write_file(directory / "jobs/train.toml", '[train]\nrecipe = "demo"')
    docs_page = (ROOT / "docs/clusters.md").read_text()
    lines = re.findall(r"^ray job submit --working-dir .*", docs_page, re.MULTILINE)
    assert len(lines) == 3
    with Cluster(2, dashboard=True, environment=environment):
        for line in lines:
            status, output = submit_job(line.replace("s3://bucket", "s3://crowds/remote"), directory)
            assert status == 0, output
        status, output = submit_job(
            "ray job submit --working-dir . -- python jobs/count.py s3://crowds/remote", directory
        )
        assert (status, "Ray deletes after the job" in output) == (1, True), output
    assert read_counts("s3://crowds/remote/counts")["count"].null_count == 0
    assert len(read_counts("s3://crowds/remote/counts")) == 16


def check_serve_deploy(temp_directory, s3):
    """Deploy jobs/serve.yaml with a token. Its replicas scale up under load, and Serve's HTTP proxy is disabled."""
    image = encode_image(draw_scene(np.random.default_rng(0), 100, (768, 1024))[0], "JPEG")
    post = partial(requests.post, "http://127.0.0.1:8000/count", image, headers={"Authorization": "Bearer secret"})
    with Cluster(2, dashboard=True, environment={"HEADCOUNT_TOKEN": "secret"}) as cluster:
        subprocess.run([Path(RAY).with_name("serve"), "deploy", "jobs/serve.yaml"], cwd=ROOT, check=True)

        def is_ready():
            with suppress(requests.ConnectionError):
                return requests.get("http://127.0.0.1:8000/healthz").ok

        wait_until(is_ready)
        assert abs(post().json()["count"] - Counter().count(image).count) < 0.05
        assert post(headers={}).status_code == 401
        assert not cluster.list_processes(cluster.nodes[0], "ray::ProxyActor")
        with ThreadPoolExecutor(8) as pool:
            title = "ray::ServeReplica:headcount:Replica"
            wait_until(
                lambda: (
                    all(pool.map(lambda _: post().ok, range(24)))
                    and cluster.list_processes(cluster.nodes[0], title)[1:]
                )
            )


def build_node_killer(cluster, process_title, trigger_method, trigger_suffix, request_count):
    """Return an S3 hook that kills a worker node running `process_title`, after `request_count` matching requests."""
    matching_paths, killed_nodes = [], []

    def kill_node_once(method, path):
        if method == trigger_method and path.endswith(trigger_suffix):
            matching_paths.append(path)
        if len(matching_paths) >= request_count and not killed_nodes:
            killed_nodes.extend([node for node in cluster.nodes[1:] if cluster.list_processes(node, process_title)][:1])
            if killed_nodes and killed_nodes[0] in cluster.nodes:
                cluster.kill_node(killed_nodes[0])

    return kill_node_once


def check_user_network(temp_directory, s3):
    """Train a network whose module is only in the driver's working directory, with a TCPStore rendezvous."""
    write_dataset(str(temp_directory / "scenes"), train=12, test=4, size_hw=(96, 128))
    write_file(temp_directory / "project/user_networks.py", USER_NETWORK)
    recipe = write_file(
        temp_directory / "recipe.toml", 'architecture = "user_networks:Net"\npasses = 2\nquantize = false'
    )
    subprocess.run(["ip", "address", "replace", f"{NODE_IP}/32", "dev", "lo"], check=True)
    with Cluster(2, options=[f"--node-ip-address={NODE_IP}"]) as cluster:
        arguments = ["train", temp_directory / "scenes", temp_directory / "model", "--recipe", recipe, "--workers", "2"]
        command = [Path(RAY).with_name("headcount"), *arguments, "--address", f"{NODE_IP}:6379"]
        result = subprocess.run(command, cwd=temp_directory / "project", capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        uploaded_names = {path.name for path in cluster.log_directory.glob("**/py_modules_files/**/*")}
        assert {"user_networks.py", "train.py"} <= uploaded_names
        assert not [name for name in uploaded_names if name.endswith((".onnx", ".safetensors"))]
    assert load_model(temp_directory / "model").manifest.network.architecture == "user_networks:Net"


def check_node_loss(temp_directory, s3):
    """Preprocess, train with two workers and count, from S3 to S3. A node is killed during each job."""
    write_dataset(str(temp_directory / "scenes"), train=150, test=10, size_hw=(192, 256))
    data, table, model, out = (
        s3.upload_directory(temp_directory / "scenes", "scenes"),
        *(f"s3://crowds/{name}" for name in "tmc"),
    )
    train = ["train", table, model, "--recipe", "demo", "--workers", "2", "--passes", "2", "--checkpoint-seconds", "1"]
    with Cluster(1) as cluster:
        for arguments, trigger, title, expected_text in (
            (["preprocess", data, table], ("GET", ".mat", 60), "ray::MapBatches", "Preprocessed 160 images"),
            (train, ("PUT", "checkpoint.pt", 3), "ray::RayTrainWorker", "Resuming after step"),
            (["count", data, "--model", model, "--out", out], ("GET", ".jpg", 60), "ray::MapBatches", "in 160 images"),
        ):
            while len(cluster.nodes) < 3:
                cluster.add_node()
            s3.inject_fault = build_node_killer(cluster, title, *trigger)
            result = subprocess.run([*COMMAND, *arguments, "--address", ADDRESS], capture_output=True, text=True)
            assert (result.returncode, len(cluster.nodes)) == (0, 2), result.stderr
            assert expected_text in result.stdout + result.stderr, result.stdout + result.stderr
            print(f"  {arguments[0]} lost a node, and finished", flush=True)
        for log in cluster.log_directory.rglob("*"):
            assert not log.is_file() or not re.search(
                f"{ACCESS_KEY_ID}|{SECRET_ACCESS_KEY}".encode(), log.read_bytes()
            ), log
    assert len({row.uri for row in read_index(table)}) == 160
    assert load_model(model).manifest.provenance.metrics["validation_mae"] > 0
    assert (len(read_counts(out)), read_counts(out)["count"].null_count) == (160, 0)


def run_on_cluster(*arguments, expected_status=0):
    """Run a headcount command, and return its stderr."""
    result = subprocess.run([*COMMAND, *map(str, arguments), "--address", ADDRESS], capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    return result.stderr


def upload_training_inputs(temp_directory, s3):
    """Return the URIs of a dataset and of its density table, and the path of a short recipe."""
    write_dataset(str(temp_directory / "scenes"), train=12, test=4, size_hw=(96, 128))
    write_table(temp_directory / "scenes", temp_directory / "density")
    recipe = write_file(temp_directory / "recipe.toml", 'extends = "demo"\npasses = 3\nquantize = false')
    uris = (
        s3.upload_directory(temp_directory / name, f"{temp_directory.name}/{name}") for name in ("scenes", "density")
    )
    return *uris, recipe


def check_first_job(temp_directory, s3):
    """Train from S3 to S3 as the first job. As in cluster.yaml, the head has no CPUs, and there are no workers."""
    _, table, recipe = upload_training_inputs(temp_directory, s3)
    with start_autoscaling_cluster(temp_directory) as cluster:
        output = run_on_cluster("train", table, f"{table}-model", "--recipe", recipe)
        assert "Waiting for the cluster to add nodes" in output
        assert "on 1 CPU worker" in output
        assert cluster.count_raylets() == 2, "expected the head and one CPU node"
    assert load_model(f"{table}-model").manifest.provenance.metrics["validation_mae"] > 0


def check_first_count(temp_directory, s3, autoscaler_version):
    """Count as the first job, and then request more training workers than the autoscaler can provide."""
    dataset, table, recipe = upload_training_inputs(temp_directory, s3)
    with start_autoscaling_cluster(temp_directory, autoscaler_version):
        run_on_cluster("count", dataset, "--out", f"{dataset}-counts")
        arguments = ["train", table, f"{table}-model", "--recipe", recipe, "--device", "cuda", "--workers", "2"]
        output = run_on_cluster(*arguments, expected_status=1)
    assert "is not adding nodes for 2 GPU" in output
    assert "workers=2 needs one GPU for each worker" in output
    assert (len(counts := read_counts(f"{dataset}-counts")), counts["count"].null_count) == (16, 0)


def check_mixed_nodes(temp_directory, s3):
    """Training starts a GPU node from zero. Counting then prefers ten CPUs to that node's GPU and one CPU."""
    dataset, table, recipe = upload_training_inputs(temp_directory, s3)
    with start_autoscaling_cluster(temp_directory, cpu_node_size=9) as cluster:
        arguments = ["train", table, f"{table}-model", "--recipe", recipe, "--device", "cuda"]
        output = run_on_cluster(*arguments, expected_status=0 if has_cuda() else 2)
        assert "on 1 GPU worker" in output
        # Without CUDA, this error shows that the autoscaler started the GPU node, and that the worker ran there.
        assert has_cuda() or "cannot use its reserved GPU" in output
        assert cluster.count_raylets() == 2, "expected the head and one GPU node"
        with connect_ray(ADDRESS):
            assert request_task_resources(10, "auto").gpus, "a short job must not wait for CPU nodes"
            assert not request_task_resources(10_000, "auto").gpus
        run_on_cluster("count", f"{dataset}/test_data", "--out", f"{dataset}-counts")
    assert (len(counts := read_counts(f"{dataset}-counts")), counts["count"].null_count) == (4, 0)


def main():
    isolate_network()
    checks = {
        "local-head": check_local_head,
        "remote-cluster": check_remote_cluster,
        "serve-deploy": check_serve_deploy,
        "user-network": check_user_network,
        "node-loss": check_node_loss,
        "first-job": check_first_job,
        "first-count": partial(check_first_count, autoscaler_version=2),
        "first-count-v1": partial(check_first_count, autoscaler_version=1),
        "mixed-nodes": check_mixed_nodes,
    }
    with tempfile.TemporaryDirectory() as directory:
        s3 = S3Server(Path(directory))
        os.environ.update(s3.environment)
        for name in sys.argv[1:] or checks:
            with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temp_directory:
                checks[name](Path(temp_directory), s3)
            print(f"{name}: passed", flush=True)
        s3.close()


if __name__ == "__main__":
    main()
