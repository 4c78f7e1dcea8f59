"""Times the batch jobs at scale: python benchmarks/batch.py [small] [driver] [table] [preprocess]."""

import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headcount import storage
from headcount.datasets.discovery import discover_dataset
from headcount.datasets.synthetic import write_dataset
from headcount.datasets.validation import build_density_row
from headcount.inference.count_options import CameraArguments, CountOptions
from headcount.inference.counter_pool import CameraModels
from headcount.pipelines import count
from headcount.pipelines.count_targets import CountTargets
from headcount.pipelines.count_task import CountOutput
from headcount.pipelines.count_worker import CountJob
from headcount.runtime.ray_session import connect_ray
from headcount.schemas.count_record import CountRecord
from headcount.schemas.kernel import KernelConfig
from headcount.schemas.tables import COUNT_TABLE, DENSITY_TABLE
from headcount.tables.count_parts import write_count_part
from headcount.tables.parquet import write_part
from timing import CPU_COUNT, run_benchmarks

PREPROCESS_CASES = ((10_000, (240, 320)), (100_000, (240, 320)), (100_000, (480, 640)))
DRIVER_IMAGE_COUNT = 500_000
CAMERA_COUNT, TABLE_ROW_COUNT = 500, 10_000_000  # One frame a minute from each camera, for two weeks.
PART_ROW_COUNT = 120 * CAMERA_COUNT  # As compaction leaves them: 16 MB of consecutive rows from every camera.
START_TIME = datetime(2027, 1, 1, tzinfo=UTC)
READ_SCRIPT = """
import sys, time, headcount
read_counts, start_time, start_cpu = headcount.read_counts, time.perf_counter(), time.process_time()
assert len(read_counts(sys.argv[1], cameras=["camera-250"], start="2027-01-05", end="2027-01-06")) == 1440
peak_mb = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3
print(f"{time.perf_counter() - start_time:.2f} s ({time.process_time() - start_cpu:.2f} s of CPU), {peak_mb:.0f} MB")
"""


def benchmark_small(directory):
    """Whole processes on 20 frames, with and without a table."""
    write_dataset(str(directory / "scenes"), train=20, test=0, size_hw=(480, 640))
    command, seconds = [sys.executable, "-m", "headcount", "count", directory / "scenes/train_data/images"], []
    for index in range(3):
        for options in ([], ["--out", directory / f"counts-{index}"]):
            start_time, start_cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([*command, *options], check=True, capture_output=True)
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu
            seconds.append((time.perf_counter() - start_time, cpu_seconds))
    for name, plain, table in zip(
        ("Wall", "CPU"), np.median(seconds[::2], 0), np.median(seconds[1::2], 0), strict=True
    ):
        print(f"{name} time of count on 20 frames: {plain:.2f} s, and {table:.2f} s with --out ({table / plain:.2f}×)")


class NoOpJob(CountJob):
    """Writes a row for each image without reading it."""

    def process(self, chunk, attempt):
        for uri, version in zip(chunk.uris, chunk.versions, strict=True):
            record = CountRecord(uri, "model", count=1.0, version=version, captured_at=START_TIME, content_hash=uri)
            yield CountOutput(record, [record.to_row("weights", "settings")])


def benchmark_driver(directory):
    """The driver's CPU time for a whole run on real files, from the listing to the compaction, with Ray running."""
    for index in range(DRIVER_IMAGE_COUNT):
        camera_directory = f"{directory}/frames/camera-{index // 5000:03d}"
        if index % 5000 == 0:
            Path(camera_directory).mkdir(parents=True)
            Path(camera_directory, "0.jpg").write_bytes(b"0")
        else:
            os.link(f"{camera_directory}/0.jpg", f"{camera_directory}/{index}.jpg")
    start_cpu = time.process_time()
    sum(1 for _ in storage.expand_location(directory / "frames"))
    listing_seconds = time.process_time() - start_cpu
    with connect_ray("local"), patch.object(count, "CountJob", NoOpJob):
        count.run_counting([directory / "frames/camera-000/0.jpg"], directory / "warm")
        start_cpu = time.process_time()
        summary = count.run_counting([directory / "frames"], directory / "counts")
        cpu_seconds = time.process_time() - start_cpu
    assert summary.succeeded == len(pq.read_table(directory / "counts", columns=["count"])) == DRIVER_IMAGE_COUNT
    for name, seconds in (("with", cpu_seconds), ("without", cpu_seconds - listing_seconds)):
        microseconds, rate = seconds / DRIVER_IMAGE_COUNT * 1e6, DRIVER_IMAGE_COUNT / seconds
        print(f"Driver CPU time {name} the listing: {microseconds:.1f} µs for each image, or {rate:,.0f} images/s")


def benchmark_table(directory):
    """The table's images are in a simulated listing, and the 100 new ones are real. Each step is a new process."""
    write_dataset(str(directory / "new"), train=100, test=0, size_hw=(96, 128))
    cameras = "".join(f"[cameras.camera-{index:03d}]\n" for index in range(CAMERA_COUNT))
    (directory / "zones.toml").write_text(f'timezone = "UTC"\n{cameras}')
    run_in_new_process(fill_table, directory)
    output = subprocess.check_output([sys.executable, "-c", READ_SCRIPT, directory / "counts"], text=True)
    print(f"Reading one camera-day from {TABLE_ROW_COUNT:,} rows: {output}", end="", flush=True)
    run_in_new_process(measure_planning, directory)


def run_in_new_process(function, directory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(function, directory).result()


def build_existing_files(start):
    """Return the camera, minute, URI and version of `PART_ROW_COUNT` frames."""
    indices = np.arange(start, min(start + PART_ROW_COUNT, TABLE_ROW_COUNT))
    cameras = pa.array([f"camera-{index:03d}" for index in range(CAMERA_COUNT)]).take(indices % CAMERA_COUNT)
    numbers = pa.array(indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).cast(pa.string())
    uris = pc.binary_join_element_wise("s3://city-cameras/frames/", cameras, "/2027/", numbers, ".jpg", "")
    return cameras, indices // CAMERA_COUNT, uris, pc.binary_join_element_wise(numbers, "1234567890ab", "")


def fill_table(directory):
    options, rng = (
        CountOptions(cameras=CameraArguments(directory / "zones.toml").load_cameras()),
        np.random.default_rng(0),
    )
    targets = CountTargets(CameraModels.load("default", options.cameras), "auto", options)
    hashes = pa.array(targets.get_target("a.jpg", camera).settings_hash for camera in options.cameras.values())
    for start in range(0, TABLE_ROW_COUNT, PART_ROW_COUNT):
        cameras, minutes, uris, versions = build_existing_files(start)
        row_count, times = len(uris), np.datetime64("2027-01-01", "us") + minutes * np.timedelta64(1, "m")
        signatures = pa.Array.from_buffers(pa.binary(200), row_count, [None, pa.py_buffer(rng.bytes(200 * row_count))])
        constants = {"model": "m", "weights_hash": targets.get_target("a.jpg").weights_hash, "timezone": "UTC"}
        columns = {name: pa.repeat(value, row_count) for name, value in constants.items()} | {
            "uri": uris,
            "version": versions,
            "settings_hash": hashes.take(np.arange(row_count) % CAMERA_COUNT),
            "camera": cameras,
            "content_hash": pc.utf8_slice_codeunits(versions, 0, 16),
            "view_signature": signatures,
            **dict.fromkeys(("captured_at", "scored_at"), pa.array(times)),
            **{name: pa.array(rng.uniform(0, 300, row_count)) for name in ("count", "low", "high")},
        }
        arrays = [columns.get(field.name) or pa.nulls(row_count, field.type) for field in COUNT_TABLE.schema]
        write_count_part(f"{directory}/counts", pa.Table.from_arrays(arrays, schema=COUNT_TABLE.schema))


def measure_planning(directory):
    def list_files(source, prefix, expand_location=storage.expand_location):
        for start in range(0, TABLE_ROW_COUNT, PART_ROW_COUNT):
            _, _, uris, versions = build_existing_files(start)
            for uri, version in zip(uris.to_pylist(), versions.to_pylist(), strict=True):
                yield storage.FileInfo(uri, version, 150_000, 0)
        yield from expand_location(source)

    arguments, start_cpu = CameraArguments(directory / "zones.toml"), time.process_time()
    with patch.object(storage, "expand_location", list_files):
        summary = count.run_counting(
            [directory / "new"], directory / "counts", camera_arguments=arguments, dry_run=True
        )
    peak_mb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3
    assert (summary.new_images, summary.unchanged) == (100, TABLE_ROW_COUNT)
    print(f"Planning 100 new images among them: {time.process_time() - start_cpu:.0f} s of CPU, peak {peak_mb:.0f} MB")


def benchmark_preprocess(directory):
    """Whole processes, from listing the files to the last part."""
    for size, size_hw in PREPROCESS_CASES:
        write_dataset(str(directory / f"scenes-{size}-{size_hw[0]}"), train=100, test=0, size_hw=size_hw)
        data = directory / f"data-{size}-{size_hw[0]}"
        for name in ("images/IMG_{}.jpg", "ground_truth/GT_IMG_{}.mat"):
            (data / "train_data" / name).parent.mkdir(parents=True)
            for index in range(size):
                source = directory / f"scenes-{size}-{size_hw[0]}/train_data" / name.format(index % 100 + 1)
                (data / "train_data" / name.format(index)).hardlink_to(source)
        result = measure_command(
            [sys.executable, "-m", "headcount", "preprocess", data, directory / "out"], directory / "out", size
        )
        pool_result = measure_command(
            [sys.executable, __file__, "--pool", data, directory / "out"], directory / "out", size
        )
        print(f"{size:,} label files of {size_hw}: preprocess has {pool_result[0] / result[0]:.0%} of the pool's speed")
        for name, (seconds, driver, worker) in (("preprocess", result), ("process pool", pool_result)):
            print(
                f"  {name:13}{seconds:6.1f} s; peak of the driver {driver:.0f} MB, of any other process {worker:.0f} MB"
            )


def measure_command(command, output_directory, rows):
    start_time, process, peaks = time.perf_counter(), psutil.Popen(command, stdout=subprocess.DEVNULL), {}
    while True:
        try:
            assert process.wait(1) == 0
            break
        except psutil.TimeoutExpired:
            for child in (process, *process.children(recursive=True)):
                with suppress(psutil.Error):
                    peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_info().rss / 1e6)
    seconds = time.perf_counter() - start_time
    assert len(pq.read_table(output_directory, columns=["count"])) == rows
    shutil.rmtree(output_directory)
    return seconds, peaks.pop(process.pid), max(peaks.values())


def run_pool_baseline(data, output_directory):
    entries = discover_dataset(data)[0]
    with multiprocessing.Pool(CPU_COUNT) as workers:
        chunks = [(start, entries[start : start + 500]) for start in range(0, len(entries), 500)]
        list(workers.imap_unordered(partial(write_chunk, output_directory), chunks))


def write_chunk(output_directory, chunk):
    kernel = KernelConfig()
    write_part(
        f"{output_directory}/{chunk[0]}.parquet",
        DENSITY_TABLE,
        [build_density_row(entry, kernel)[0] for entry in chunk[1]],
    )


if __name__ == "__main__":
    run_pool_baseline(*sys.argv[2:]) if sys.argv[1:2] == ["--pool"] else run_benchmarks(
        benchmark_small, benchmark_driver, benchmark_table, benchmark_preprocess
    )
