"""Timing functions for the benchmarks. Run them on an otherwise idle machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CPU_COUNT = len(os.sched_getaffinity(0))
SIZE_HW = (768, 1024)
# A child inherits its parent's peak RSS, so a small intermediate process starts the command.
_PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_benchmarks(*functions):
    """Run each `benchmark_NAME` that the command line names, or all of them, with an empty temporary directory."""
    benchmarks_directory = str(Path(__file__).parent.resolve())  # Ray's workers import the baselines.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (benchmarks_directory, os.environ.get("PYTHONPATH"))))
    functions_by_name = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    if unknown_names := set(sys.argv[1:]) - functions_by_name.keys():
        sys.exit(f"unknown benchmark {min(unknown_names)!r}; expected one of: {', '.join(functions_by_name)}")
    for name in sys.argv[1:] or functions_by_name:
        with tempfile.TemporaryDirectory() as directory:
            functions_by_name[name](Path(directory))


def print_timings(title, unit, seconds_by_name):
    """Print each time, and its ratio to the first."""
    print(f"\n{title}")
    reference = next(iter(seconds_by_name.values()))
    for name, seconds in seconds_by_name.items():
        ratio = f"  {seconds / reference:5.1f}×" if seconds != reference else ""
        print(f"  {name:44} {seconds * 1e3:9.2f} ms {unit}{ratio}", flush=True)


def time_interleaved(functions, inputs, compared=slice(None)):
    """Return each function's median time. Calls are interleaved, so that drift in CPU speed affects all equally.

    The results of the functions in the slice `compared` must equal the last function's.
    """
    durations = {name: [] for name in functions}
    for item in (inputs[0], *inputs):
        results = []
        for name, function in functions.items():
            start_time = time.perf_counter()
            results.append(function(item))
            durations[name].append(time.perf_counter() - start_time)
        np.testing.assert_allclose(results[compared], results[-1], rtol=0.01, atol=0.5)
    return {name: statistics.median(values[1:]) for name, values in durations.items()}


def estimate_steady_interval(timestamps):
    """Return the seconds between results, excluding the first 20% and the last 10% of `timestamps`."""
    timestamps = sorted(timestamps)[len(timestamps) // 5 : -len(timestamps) // 10]
    return np.polyfit(range(len(timestamps)), timestamps, 1)[0]


def measure_process(*arguments):
    """Run Python with `arguments`. Return its wall time and the peak RSS of its largest process, as text."""
    start_time = time.perf_counter()
    command = [sys.executable, "-c", _PEAK_RSS_SCRIPT, sys.executable, *map(os.fspath, arguments)]
    kilobytes = int(subprocess.check_output(command))
    return f"{time.perf_counter() - start_time:5.1f} s {kilobytes / 1e3:6.0f} MB"
