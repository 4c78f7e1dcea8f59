"""Times `headcount serve` against the library, the batch job and plain Ray Serve: python benchmarks/service.py.

The clients share the machine with the server.
"""

import asyncio
import collections
import io
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image

from headcount import Counter, count_archive, read_counts
from headcount.datasets.synthetic import draw_scene
from headcount.runtime.ray_session import connect_ray
from timing import CPU_COUNT, estimate_steady_interval, run_benchmarks

MODELS = ("mobilenet", "mcnn-b")


def build_jpeg(seed):
    stream = io.BytesIO()
    draw_scene(np.random.default_rng(seed), 200, (768, 1024))[0].save(stream, "JPEG", quality=90)
    return stream.getvalue()


async def post_image(session, url, data):
    async with session.post(url, data=data) as response:
        return response.status, await response.json()


async def measure_latency(session, url, model, images):
    """Interleave a library call and an HTTP request for each image."""
    counter, times = Counter(model, threads=1), []
    for image in images * 20:
        start_time = time.perf_counter()
        count = counter.count(image).count
        middle = time.perf_counter()
        _, response = await post_image(session, f"{url}?model={model}", image)
        times.append((middle - start_time, time.perf_counter() - middle))
        assert abs(response["count"] - count) < 0.05
    in_process, served = np.median(times[8 * len(images) :], axis=0) * 1e3
    print(
        f"{model}, one client: {served:.0f} ms, and {in_process:.0f} ms in process ({served - in_process:+.1f} ms)",
        flush=True,
    )


async def measure_throughput(session, url, images, seconds=20):
    """Three clients for each core, each of which waits for its response."""
    timestamps, end = [], time.perf_counter() + seconds

    async def run_client(image):
        while time.perf_counter() < end:
            assert (await post_image(session, url, image))[0] == 200
            timestamps.append(time.perf_counter())

    await asyncio.gather(*(run_client(images[index % len(images)]) for index in range(3 * CPU_COUNT)))
    return 1 / estimate_steady_interval(timestamps)


def measure_memory(server):
    return sum(process.memory_full_info().pss for process in (server, *server.children(recursive=True))) / 1e6


async def measure_overload(session, url, images, rate, server):
    requests, sizes, start_time = [], [], time.perf_counter()
    for index in range(round(60 * rate)):
        await asyncio.sleep(start_time + index / rate - time.perf_counter())
        requests.append(asyncio.create_task(post_image(session, url, images[index % len(images)])))
        if index % round(10 * rate) == 0:
            sizes.append(asyncio.create_task(asyncio.to_thread(measure_memory, server)))
    statuses = collections.Counter(status for status, _ in await asyncio.gather(*requests))
    sizes = [round(size) for size in (*await asyncio.gather(*sizes), measure_memory(server))]
    print(f"{rate:.0f} requests a second for a minute: {dict(statuses)}; MB every 10 s: {sizes}")


async def measure_oversized_bodies(session, url, server):
    async def iter_body():
        for _ in range(500):
            yield bytes(10**6)
            sizes.append(server.memory_info().rss)

    for headers in ({"Content-Length": str(500 * 10**6)}, {}):
        sizes, start_time = [server.memory_info().rss], time.perf_counter()
        async with session.post(url, data=iter_body(), headers=headers) as response:
            seconds, growth = time.perf_counter() - start_time, (max(sizes) - sizes[0]) / 1e6
        print(f"500 MB, {'declared' if headers else 'chunked'}: {response.status} in {seconds:.2f} s, +{growth:.0f} MB")


@contextmanager
def start_server(*arguments):
    """Yield the server's process and its /count URL."""
    command = [sys.executable, "-m", "headcount", "serve", "--port", "0", *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, f"{server.stdout.readline().split()[-1]}/count"
        finally:
            server.terminate()


async def measure_server(images):
    with start_server(*(argument for name in MODELS for argument in ("--model", name))) as (server, url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)) as session:
            for model in MODELS:
                await measure_latency(session, url, model, images)
            rate = await measure_throughput(session, url, images)
            await measure_overload(session, url, images, 5 * rate, server)
            await measure_latency(session, url, MODELS[0], images)
            await measure_oversized_bodies(session, url, server)
    return rate


def measure_batch_job(images):
    with tempfile.TemporaryDirectory() as directory:
        for index in range(1000 * CPU_COUNT):
            Path(directory, f"{index}.jpg").write_bytes(images[index % len(images)])
        count_archive([directory], f"{directory}/counts")
        return 1 / estimate_steady_interval(
            [scored_at.timestamp() for scored_at in read_counts(f"{directory}/counts")["scored_at"].to_pylist()]
        )


def measure_serve_baseline(images):
    """Serve's own proxy in front of PyTorch eager, with a one-thread replica for each core."""
    from ray import serve

    @serve.deployment(num_replicas=CPU_COUNT, logging_config={"enable_access_log": False})
    class BaselineDeployment:
        def __init__(self):
            from baselines import PlainMCNN

            self.network = PlainMCNN().eval()

        async def __call__(self, request):
            return {"count": self.network.count(np.asarray(Image.open(io.BytesIO(await request.body())).convert("L")))}

    async def generate_load():
        async with aiohttp.ClientSession() as session:
            _, response = await post_image(session, "http://127.0.0.1:8000", images[0])
            np.testing.assert_allclose(response["count"], Counter("mcnn-b").count(images[0]).count, rtol=0.02)
            return await measure_throughput(session, "http://127.0.0.1:8000", images, 25)

    serve.run(BaselineDeployment.bind())
    return asyncio.run(generate_load())


def measure_batching(images):
    counter, times = Counter(threads=1), {1: [], 4: []}
    for counter.batch_size in [1, 4] * 4:
        start_time = time.perf_counter()
        counter.count_many(images[:4])
        times[counter.batch_size].append((time.perf_counter() - start_time) / 4 * 1e3)
    print(", ".join(f"Batches of {size}: {statistics.median(ms):.0f} ms an image" for size, ms in times.items()))


def benchmark_service(directory):
    images = [build_jpeg(seed) for seed in range(10)]
    print(f"{CPU_COUNT} cores; JPEGs of 1024×768 and {len(images[0]) // 1000} kB")
    measure_batching(images)
    served = asyncio.run(measure_server(images))
    with connect_ray("local"):
        batch, baseline_rate = measure_batch_job(images), measure_serve_baseline(images)
    print(f"Under load: {served:.1f} images a second, which is {served / batch:.0%} of the batch job's {batch:.1f}")
    print(f"and {served / baseline_rate:.1f}× the baseline deployment's {baseline_rate:.1f}", flush=True)


def benchmark_request_cost(directory):
    """Compare the CPU time of a request with a library call's, and measure a replica's memory after a huge image."""
    image, counter, request_count = build_jpeg(0), Counter(threads=1), 600

    def measure_library_call(call_count):
        start_time = time.process_time()
        for _ in range(call_count):
            counter.count(image)
        return (time.process_time() - start_time) / call_count * 1e3

    async def post_repeatedly(url, data, count, client_count=1):
        async def run_client():
            for _ in range(count // client_count):
                assert (await post_image(session, url, data))[0] == 200

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(run_client() for _ in range(client_count)))

    with start_server("--replicas", "1") as (server, url):
        measure_library_call(50)  # Both warm-ups include the static compilation.
        asyncio.run(post_repeatedly(url, image, 50))
        children = server.children(recursive=True)
        (replica,) = [child for child in children if ":Replica" in " ".join(child.cmdline())]
        groups = {"client": [psutil.Process()], "gateway": [server], "replica": [replica]}
        groups["Ray"] = [child for child in children if child != replica]

        def read_cpu_seconds():
            return np.array([sum(sum(process.cpu_times()[:2]) for process in group) for group in groups.values()])

        start_seconds = read_cpu_seconds()
        asyncio.run(post_repeatedly(url, image, request_count, client_count=3))
        costs = (read_cpu_seconds() - start_seconds) / request_count * 1e3
        parts = ", ".join(f"{name} {cost:.1f}" for name, cost in zip(groups, costs, strict=True))
        print(f"CPU ms a request: {costs.sum():.1f} ({parts}); a library call: {measure_library_call(200):.1f}")

        stream, initial_bytes = io.BytesIO(), replica.memory_info().rss
        Image.new("1", (12_600, 12_600)).save(stream, "PNG")
        for data in (stream.getvalue(), image):
            asyncio.run(post_repeatedly(url, data, 1))
        sizes = f"{initial_bytes / 1e6:.0f} MB before, and {replica.memory_info().rss / 1e6:.0f} MB after"
        print(f"A replica around one PNG of 12,600×12,600: {sizes}")


if __name__ == "__main__":
    run_benchmarks(benchmark_service, benchmark_request_cost)
