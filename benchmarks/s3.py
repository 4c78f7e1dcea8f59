"""Counting from and to S3, compared with a local disk. Needs at least two cores, and minio on PATH.

The S3 server and the proxy that adds the latency run on other cores than headcount, as a remote server would.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from headcount import count_archive
from headcount.datasets.synthetic import write_dataset
from headcount.runtime.ray_session import connect_ray
from timing import SIZE_HW, run_benchmarks

LATENCY_SECONDS = 0.03
IMAGES_PER_CORE = 600


def get_worker_cpu_seconds():
    """Return the CPU time of Ray's processes. This process is left out, because it runs the proxy."""
    processes = [process for process in psutil.Process().children(recursive=True) if process.name() != "minio"]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def benchmark_latency(directory):
    """Interleave complete runs from disk and from S3 on one Ray instance."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.s3_server import S3Server

    cores = sorted(os.sched_getaffinity(0))
    server_cores, counting_cores = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    image_count = IMAGES_PER_CORE * len(counting_cores)
    write_dataset(str(directory / "scenes"), train=16, test=0, size_hw=SIZE_HW)
    (local := directory / "frames").mkdir()
    for index in range(image_count):
        shutil.copy(directory / f"scenes/train_data/images/IMG_{index % 16 + 1}.jpg", local / f"{index}.jpg")
    os.sched_setaffinity(0, server_cores)  # It applies to this thread, and to the threads and processes that it starts.
    s3 = S3Server(directory)
    os.environ.update(s3.environment)
    remote, s3.latency_seconds = s3.upload_directory(local, "frames"), LATENCY_SECONDS
    os.sched_setaffinity(0, counting_cores)
    timings = {str(local): [], remote: []}
    try:
        with connect_ray("local"):
            count_archive(f"{remote}/1?.jpg", directory / "warm")
            for run_index, source in enumerate([str(local), remote, remote, str(local)]):
                start = np.array([time.perf_counter(), get_worker_cpu_seconds()])
                assert count_archive(source, f"{source}-counts-{run_index}").succeeded == image_count
                timings[source].append([time.perf_counter(), get_worker_cpu_seconds()] - start)
                print(f"{source}: {timings[source][-1][0]:.1f} s", flush=True)
    finally:
        s3.close()
    (disk_seconds, disk_cpu), (s3_seconds, s3_cpu) = (np.mean(runs, 0) / image_count for runs in timings.values())
    print(f"Disk: {1 / disk_seconds:.1f} images/s, {disk_cpu * 1000:.1f} ms of CPU time for each")
    print(f"S3:   {1 / s3_seconds:.1f} images/s, {s3_cpu * 1000:.1f} ms of CPU time for each")
    print(f"S3 keeps {disk_seconds / s3_seconds:.0%} of the speed; its CPU time allows {disk_cpu / s3_cpu:.0%}")


if __name__ == "__main__":
    run_benchmarks(benchmark_latency)
