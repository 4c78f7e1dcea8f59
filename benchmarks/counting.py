"""Times counting against baselines.

python benchmarks/counting.py [models] [counter] [limit] [sizes] [gpu] [start] [archive] [scale]

With CROWD_DATASETS, the images are ShanghaiTech's. Otherwise they are synthetic. For `models`, BENCHMARK_MODELS
is a comma-separated list of bundled names or model directories.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from headcount import Counter, read_counts
from headcount.datasets.synthetic import draw_scene
from headcount.pipelines.count import run_counting
from headcount.runtime.ray_session import connect_ray
from timing import (
    CPU_COUNT,
    SIZE_HW,
    estimate_steady_interval,
    measure_process,
    print_timings,
    run_benchmarks,
    time_interleaved,
)

MODELS = ("default", "mcnn-b")
_WARMUP_CALLS = 34  # After this many calls with one input shape, a Counter has compiled a static graph for it.


def prepare_images(directory, part="B", count=32):
    """Part B's are 1024×768. Part A's average half a megapixel, and two in three have a new size."""
    if datasets := os.environ.get("CROWD_DATASETS"):
        return sorted(Path(datasets).glob(f"shanghaitech/part_{part}_final/train_data/images/*.jpg"))[:count]
    rng, paths = np.random.default_rng(0), [directory / f"{part}{index}.jpg" for index in range(count)]
    for path in paths:
        size_hw = SIZE_HW if part == "B" or rng.random() < 0.35 else rng.integers((300, 450), SIZE_HW).tolist()
        draw_scene(rng, 200, size_hw)[0].save(path, quality=90)
    return paths


def write_copies(directory, images, count):
    (target := directory / f"{count}-copies").mkdir()
    for index in range(count):
        path = target / f"{index}.jpg"
        if index < len(images):
            shutil.copy(images[index], path)
        else:
            path.hardlink_to(target / f"{index % len(images)}.jpg")
    return target


def build_warm_counter(model, threads, image):
    counter = Counter(model, device="cpu", threads=threads)
    counter.count_many([image] * _WARMUP_CALLS)
    return counter


def read_gray(path):
    with Image.open(path) as image:
        image.draft("L", None)
        return np.asarray(image)


def benchmark_models(directory):
    """Time only the models in BENCHMARK_MODELS against MCNN in PyTorch eager mode."""
    import torch

    from baselines import PlainMCNN

    names = os.environ.get("BENCHMARK_MODELS", "default").split(",")
    paths, eager = prepare_images(directory, count=8), PlainMCNN().eval()
    for threads in sorted({1, CPU_COUNT}):
        torch.set_num_threads(threads)
        counters = [build_warm_counter(name, threads, paths[0]) for name in names]
        functions = {
            f"{name}, {counter.precision}": lambda path, counter=counter: counter.count(path).count
            for name, counter in zip(names, counters, strict=True)
        }
        functions["mcnn-b in PyTorch eager, float32"] = lambda path: eager.count(read_gray(path))
        print_timings(f"One JPEG, threads: {threads}", "an image", time_interleaved(functions, paths, slice(-1, None)))


def benchmark_counter(directory):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import torch

    from baselines import PlainMCNN

    paths = prepare_images(directory, count=16)
    for threads in sorted({1, CPU_COUNT}):
        torch.set_num_threads(threads)
        counters, options = (
            [build_warm_counter(model, threads, paths[0]) for model in MODELS],
            onnxruntime.SessionOptions(),
        )
        options.intra_op_num_threads = threads
        session, eager = onnxruntime.InferenceSession(counters[1].model.graph, options), PlainMCNN().eval()
        functions = {  # ONNX Runtime's idle threads spin briefly, so it runs just before the slowest function.
            **{
                f"{counter.model.name}, {counter.precision}": lambda path, c=counter: c.count(path).count
                for counter in counters
            },
            "mcnn-b in ONNX Runtime, float32": lambda p, s=session: s.run(
                None, {s.get_inputs()[0].name: read_gray(p)[None, None]}
            )[0].sum(),
            "mcnn-b in PyTorch eager, float32": lambda path, eager=eager: eager.count(read_gray(path)),
        }
        print_timings(f"One JPEG, threads: {threads}", "an image", time_interleaved(functions, paths, slice(1, None)))
    tiles = [Image.open(path) for path in paths]
    mosaic = Image.fromarray(np.vstack([np.hstack(tiles[row::4]) for row in range(4)]))
    functions = {counter.model.name: lambda path, c=counter: c.count(path).count for counter in counters}
    for name, image in (("one photo", tiles[0]), ("16 photos", mosaic)):
        image.resize((4032, 3024)).save(large := directory / "large.jpg", quality=90)
        print_timings(
            f"4032×3024 of {name}, threads: {threads}",
            "an image",
            time_interleaved(functions, [large] * 3, slice(1, None)),
        )


def benchmark_limit(directory):
    """The limit is the rate of one wide convolution that fits the cache, in the same backend and precision."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from baselines import WIDE_MULTIPLY_ADDS, WIDE_SHAPE, build_wide_convolution_model
    from headcount.inference.backends.openvino import OpenVinoBackend
    from headcount.models.registry import load_network

    paths = prepare_images(directory, count=16)
    for counter in (build_warm_counter(model, 1, paths[0]) for model in MODELS):
        with FlopCounterMode(display=False) as flops, torch.no_grad():
            load_network(counter.model).eval()(torch.zeros(1, 3, *SIZE_HW))
        wide = partial(
            OpenVinoBackend(build_wide_convolution_model(counter.model), counter.precision, 1),
            np.ones(WIDE_SHAPE, np.uint8),
        )
        times = time_interleaved(
            {"wide": lambda _, wide=wide: wide().size, "counter": lambda p, c=counter: c.count(p).count},
            paths * 3,
            slice(1, None),
        )
        multiply_adds, peak_rate = flops.get_total_flops() / 2, WIDE_MULTIPLY_ADDS / times["wide"]
        print(
            f"{counter.model.name}: {multiply_adds / 1e9:.1f} G multiply-adds an image, "
            f"at {multiply_adds / times['counter'] / peak_rate:.0%} "
            f"of the {peak_rate / 1e9:.0f} G a second that one core reaches in {counter.precision}"
        )


def benchmark_sizes(directory):
    """Each mixed image is counted once, so the time includes kernel generation for each new size."""
    same_size_paths, mixed_size_paths = prepare_images(directory), prepare_images(directory, "A", 300)
    full_hd_paths = [directory / f"1080p-{path.name}" for path in same_size_paths]
    for source, path in zip(same_size_paths, full_hd_paths, strict=True):
        Image.open(source).resize((1920, 1080), box=(0, 0, 1024, 576)).save(path, quality=90)
    for model in MODELS:
        counter = build_warm_counter(model, 1, same_size_paths[0])
        counter.count_many(full_hd_paths[:1] * _WARMUP_CALLS)
        totals = {name: np.zeros(2) for name in ("one size", "mixed", "1080p")}
        for index, path in enumerate(mixed_size_paths):
            images = {"one size": same_size_paths[index % len(same_size_paths)], "mixed": path}
            if index % 5 == 0:
                images["1080p"] = full_hd_paths[index % len(full_hd_paths)]
            for name, image in images.items():
                start_time = time.perf_counter()
                size_hw = counter.count(image).size_hw
                totals[name] += time.perf_counter() - start_time, np.prod(size_hw) / 1e6
        seconds_by_name = {name: seconds / megapixels for name, (seconds, megapixels) in totals.items()}
        print_timings(f"Sizes, {model}, {counter.precision}", "a megapixel", seconds_by_name)


def benchmark_gpu(directory):
    """Time `count_many` and `count --out` against a loop of PIL and MCNN in PyTorch eager mode, on the same GPU."""
    import torch

    from baselines import PlainMCNN

    if not torch.cuda.is_available():
        print("\nGPU: skipped, because torch finds no CUDA device")
        return
    images, eager = prepare_images(directory), PlainMCNN().eval().cuda()
    counter, paths = Counter(device="cuda"), images * 16
    actual, expected = ([result.count for result in c.count_many(images)] for c in (counter, Counter(device="cpu")))
    np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.5)
    functions = {
        "count_many": lambda batch: len(counter.count_many(batch)),
        "mcnn-b in PyTorch eager": lambda batch: len([eager.count(read_gray(path)) for path in batch]),
    }
    seconds = {name: total / len(paths) for name, total in time_interleaved(functions, [paths] * 3).items()}
    run_counting([write_copies(directory, images, 20_000)], directory / "counts", "default", device="cuda")
    timestamps = [value.timestamp() for value in read_counts(directory / "counts")["scored_at"].to_pylist()]
    seconds["count --out"] = estimate_steady_interval(timestamps)
    print_timings(f"{torch.cuda.get_device_name()}, {counter.precision}", "an image", seconds)


def benchmark_start(directory):
    def build_process_runner(*arguments):
        return lambda _: subprocess.run([sys.executable, *arguments], check=True, capture_output=True).returncode

    functions = {
        "headcount count photo.jpg": build_process_runner(
            "-m", "headcount", "count", *prepare_images(directory, count=1)
        ),
        "headcount --help": build_process_runner("-m", "headcount", "--help"),
        "import torch": build_process_runner("-c", "import torch"),
    }
    print_timings("Whole processes", "each", time_interleaved(functions, range(5)))


@cache
def get_process_counter(model):
    return Counter(model, device="cpu", threads=1)


def count_in_pool(model, path):
    return get_process_counter(model).count(path).count, time.time()


def benchmark_archive(directory):
    images, seconds = prepare_images(directory), {}
    with connect_ray("local"):
        for model, count in zip(MODELS, (1600 * CPU_COUNT, 256 * CPU_COUNT), strict=True):
            source = write_copies(directory, images, count)
            run_counting([source], directory / model, model, device="cpu")
            rows = read_counts(directory / model).to_pylist()
            seconds[f"{model}, count --out"] = estimate_steady_interval([row["scored_at"].timestamp() for row in rows])
            with multiprocessing.get_context("spawn").Pool(CPU_COUNT) as pool:
                counts, timestamps = np.transpose(pool.map(partial(count_in_pool, model), source.iterdir(), 8))
            np.testing.assert_allclose(counts.sum(), sum(row["count"] for row in rows), rtol=0.001)
            seconds[f"{model}, process pool"] = estimate_steady_interval(timestamps)
        source = write_copies(directory, images, len(images) * max(1, CPU_COUNT // 2))
        for actors, threads in sorted(
            {(CPU_COUNT, 1), (max(1, CPU_COUNT // 2), 2), (1, CPU_COUNT), (2 * CPU_COUNT, 1)}
        ):
            baseline_rows = run_ray_data_baseline(source, actors, threads)
            np.testing.assert_allclose(
                *(np.mean([row["count"] for row in table]) for table in (baseline_rows, rows)), rtol=0.02
            )
            seconds[f"mcnn-b, baseline, {actors} actors of {threads} threads"] = estimate_steady_interval(
                [row["timestamp"] for row in baseline_rows]
            )
    print_timings("An archive on Ray Data", "an image", seconds)


def run_ray_data_baseline(source, actors, threads):
    """Ray Data's read_images into PyTorch actors."""
    import ray.data

    class BaselineActor:
        def __init__(self):
            import torch

            from baselines import PlainMCNN

            torch.set_num_threads(threads)
            self.network = PlainMCNN().eval()

        def __call__(self, row):
            return {"count": self.network.count(row["image"].squeeze()), "timestamp": time.time()}

    images = ray.data.read_images(str(source), mode="L", override_num_blocks=len(list(source.iterdir())))
    # Actors that held every CPU would starve the read.
    return images.map(BaselineActor, compute=ray.data.ActorPoolStrategy(size=actors), num_cpus=0.5 / actors).take_all()


def benchmark_scale(directory):
    """Whole commands, at a typical image count and at ten times that."""
    images = prepare_images(directory)
    for count, flags in ((100, []), (1000, []), (1024, ["--out"]), (10_240, ["--out"])):
        arguments = [write_copies(directory, images, count), *flags, *[directory / f"{count}-counts"] * len(flags)]
        print(
            f"{count:6,} images, count {''.join(flags):5} {measure_process('-m', 'headcount', 'count', *arguments)}",
            flush=True,
        )


if __name__ == "__main__":
    run_benchmarks(
        benchmark_models,
        benchmark_counter,
        benchmark_limit,
        benchmark_sizes,
        benchmark_gpu,
        benchmark_start,
        benchmark_archive,
        benchmark_scale,
    )
