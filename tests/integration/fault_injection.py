"""Injects faults into `count --out` on three nodes.

In tests/, run `python -m integration.fault_injection [--rounds N] [--seed S] [FAULT...]`.
A seeded choice of the run's S3 requests triggers each fault, so it occurs during the run on a machine of any speed.
After a rerun, the table must equal a clean run's.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from headcount import read_counts
from headcount.datasets.synthetic import draw_scene
from headcount.tables import count_reader
from support.count_tables import append_rows
from support.factories import build_count_row, encode_image, write_file
from support.local_cluster import ADDRESS, Cluster, isolate_network
from support.processes import wait_until
from support.s3_server import ACCESS_KEY_ID, SECRET_ACCESS_KEY, S3Server

FAULTS = ("driver", "worker", "node", "s3-restart", "s3-errors", "full-disk", "compaction", "two-runs")
TOLERATED_FAULTS = ("worker", "node", "s3-restart", "s3-errors", "two-runs")  # The run must still succeed.
# The headcount command with no delay between commits, so that a short run has as many as a long one.
COMMAND = "from headcount import cli; import headcount.pipelines.executor as e; e.COMMIT_SECONDS = 0; cli.main()"


def write_images(directory):
    scene = draw_scene(np.random.default_rng(0), 100, (120, 280))[0]
    images = (encode_image(scene.crop((left, 0, left + 160, 120)), "JPEG") for left in itertools.count())
    for index in range(90):
        write_file(directory / f"camera-{index % 3}/{index // 3}.jpg", next(images))
    write_file(directory / "empty.jpg", b"")
    write_file(directory / "truncated.jpg", next(images)[:1000])
    with tarfile.open(directory / "day.tar.gz", "w:gz") as tar, zipfile.ZipFile(directory / "day.zip", "w") as archive:
        tar.add(directory / "camera-0", "frames")
        for index in range(20):
            archive.writestr(f"{index}.jpg", next(images))
    return directory


class FaultInjector:
    def __init__(self, temp_directory, s3, cluster):
        self.temp_directory, self.s3, self.cluster = temp_directory, s3, cluster
        self.source = s3.upload_directory(write_images(temp_directory / "images"), "images")
        self.table_indices = itertools.count()
        table_uri = self.create_table()
        assert self.wait_for_run(self.start_run(table_uri)) == 0
        self.expected_rows = self.read_rows(table_uri)
        assert len(self.expected_rows) == 40 + 142
        assert sum(row["error"] is not None for row in self.expected_rows) == 2

    def create_table(self, parent_uri="s3://crowds"):
        """Create a table with enough parts, from another model, to trigger compaction."""
        self.s3.inject_fault, table_uri = lambda *request: None, f"{parent_uri}/counts-{next(self.table_indices)}"
        for index in range(40):
            append_rows(table_uri, [build_count_row(f"old/{index}.jpg")])
        return table_uri

    def start_run(self, table_uri):
        command = [sys.executable, "-c", COMMAND, "count", self.source, "--out", table_uri, "--address", ADDRESS]
        command += ["--model", "mcnn-b"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def wait_for_run(self, run):
        self.output = run.communicate(timeout=600)[0]
        assert not any(text in self.output for text in ("Traceback", ACCESS_KEY_ID, SECRET_ACCESS_KEY)), self.output
        return run.returncode

    def read_rows(self, table_uri):
        return read_counts(table_uri).drop_columns("scored_at").to_pylist()

    def choose_trigger(self, fault, rng):
        """Return a predicate on requests, and the index of the matching request that triggers `fault`."""
        if fault == "compaction":
            return lambda method, path: method == "DELETE" or (method == "PUT" and "merged" in path), rng.randrange(30)
        if fault == "driver":
            return lambda method, path: "/images" in path or method == "PUT", rng.randrange(100)
        return lambda method, path: method == "GET" and path.startswith("/crowds/images/camera"), rng.randrange(70)

    def run_trial(self, fault, rng):
        disk = self.temp_directory / "disk"
        if fault == "full-disk":
            disk.mkdir(exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
        table_uri = self.create_table(disk if fault == "full-disk" else "s3://crowds")
        (is_match, trigger_index), match_indices, triggered = (
            self.choose_trigger(fault, rng),
            itertools.count(),
            threading.Event(),
        )

        def trigger_fault(method, path):
            if is_match(method, path) and next(match_indices) == trigger_index:
                if fault in ("driver", "compaction"):
                    runs[0].kill()
                triggered.set()
            if fault == "s3-errors" and triggered.is_set() and rng.random() < 0.2:
                return rng.choice([(503, "SlowDown"), "truncate", "drop"])
            return None

        self.s3.inject_fault, runs = trigger_fault, [self.start_run(table_uri)]
        assert triggered.wait(300), "the run ended before the fault"
        self.inject_fault(fault, rng, runs, table_uri)
        statuses = [self.wait_for_run(run) for run in runs]
        assert (statuses == [0] * len(runs)) == (fault in TOLERATED_FAULTS), (statuses, self.output)
        self.s3.inject_fault = lambda *request: None
        if fault == "full-disk":
            assert "No space left on device" in self.output
            (disk / "filler").unlink()
        if fault == "node":
            self.cluster.add_node()

        row_count = len(self.read_rows(table_uri)) - 40
        assert self.wait_for_run(self.start_run(table_uri)) == 0, self.output
        assert self.read_rows(table_uri) == self.expected_rows, "the table differs from a clean run's"
        duplicate_count = len(pa.concat_tables(count_reader.scan_rows(table_uri))) - len(self.expected_rows)
        assert duplicate_count == 0 or fault in ("two-runs", "s3-errors"), f"{duplicate_count} keys are stored twice"
        rows = f"{row_count:3} rows before the rerun, {duplicate_count} superseded"
        return f"at request {trigger_index:3}: status {statuses}, {rows}"

    def inject_fault(self, fault, rng, runs, table_uri):
        cluster = self.cluster
        if fault == "worker":
            workers = wait_until(
                lambda: [p for node in cluster.nodes for p in cluster.list_processes(node, "ray::MapBatches")]
            )
            with suppress(psutil.Error):
                rng.choice(workers).kill()
        elif fault == "node":
            cluster.kill_node(rng.choice(cluster.nodes[1:]))
        elif fault == "s3-restart":
            self.s3.kill()
            time.sleep(rng.uniform(0, 5))
            self.s3.start()
        elif fault == "full-disk":
            with suppress(OSError):
                write_file(self.temp_directory / "disk/filler", bytes(2**23))
        elif fault == "two-runs":
            self.s3.latency_seconds = 0.5  # Keeps the first run active until the second has its plan.
            runs.append(self.start_run(table_uri))
            wait_until(lambda: len(list(self.s3.bucket.objects.filter(Prefix=f"{table_uri[12:]}/_runs/2"))) == 2)
            self.s3.latency_seconds = 0


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("faults", nargs="*", default=FAULTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    isolate_network()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
        s3 = S3Server(Path(temp_directory))
        assert s3.is_minio or "s3-restart" not in options.faults, "moto does not persist data; add minio to PATH"
        os.environ.update(s3.environment)
        with Cluster() as cluster:
            cluster.add_node()
            cluster.add_node()
            injector = FaultInjector(Path(temp_directory), s3, cluster)
            for index, fault in enumerate(list(options.faults) * options.rounds, 1):
                outcome = injector.run_trial(fault, random.Random(f"{options.seed} {index}"))
                print(f"{index:2} {fault:11}{outcome}", flush=True)
        s3.close()
    print("Every table equals the clean run's.")


if __name__ == "__main__":
    main()
