"""Measures `headcount watch` against a real RTSP server: python benchmarks/live.py [NAME...].

It needs mediamtx and mosquitto on PATH. The sources run in this process, and `watch` in another.
"""

import functools
import itertools
import json
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from headcount import Counter, read_counts
from timing import run_benchmarks

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import live_servers as servers
from support.processes import COMMAND, wait_until

INTERVAL_SECONDS = 5


class Site(ExitStack):
    """An RTSP server, its cameras, and a cameras file for them."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.server = self.enter_context(closing(servers.start_mediamtx(self.directory)))
        self.table, self.port, self.cameras, self.settings = self.directory / "counts", servers.find_free_port(), {}, ""

    def add_camera(self, name, video):
        camera = servers.RtspCamera(f"rtsp://127.0.0.1:{self.server.port}/{name}", video)
        self.cameras[name] = self.enter_context(closing(camera))
        return camera

    @contextmanager
    def run_watch(self, *flags):
        path = self.directory / "cameras.toml"
        streams = "".join(f'cameras.{name}.stream_url = "{item.url}"\n' for name, item in self.cameras.items())
        path.write_text(streams + self.settings)
        command = [*COMMAND, "watch", path, "--out", self.table, f"--port={self.port}", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(self.get_status)
                yield psutil.Process(process.pid)
            finally:
                process.send_signal(signal.SIGTERM)

    def get_status(self):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.port}/status") as response:
            return json.load(response)

    def read_timings(self, start_time, cameras=None):
        """Return each count's age, and each interval between a camera's counts, in seconds."""
        rows = read_counts(self.table, ["camera", "captured_at", "scored_at"], cameras=cameras).to_pylist()
        rows = sorted((row["camera"], row["captured_at"].timestamp(), row["scored_at"].timestamp()) for row in rows)
        rows = [row for row in rows if row[1] >= start_time]
        intervals = [later[1] - earlier[1] for earlier, later in itertools.pairwise(rows) if later[0] == earlier[0]]
        return np.array([row[2] - row[1] for row in rows]), np.array(intervals)


def get_cpu_seconds(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def benchmark_faults(directory):
    """A scene fills and empties, while the camera, the broker, the webhook and `watch` are killed in turn."""
    scenes = [servers.draw_frames(count, 20, (240, 320)) for count in (5, 60, 120, 400)]
    videos = [servers.encode_video(frames, keyframe_interval=20) for frames in scenes]
    counts = [Counter().count(frames[0]).count for frames in scenes]
    with Site(directory) as site:
        camera, duration_seconds = site.add_camera("hall", videos[0]), 12
        webhook = site.enter_context(closing(servers.HttpServer()))
        broker = site.enter_context(closing(servers.start_mosquitto(site.directory)))
        subscriber = site.enter_context(closing(servers.MqttSubscriber(broker.port)))
        site.settings = f"""webhook_url = "{webhook.url}"\nmqtt_url = "mqtt://127.0.0.1:{broker.port}"
            [alerts.full]\ncamera = "hall"\nthreshold = {np.mean(counts[2:])}\nmin_duration_seconds = {duration_seconds}
        """
        with site.run_watch() as process:
            for camera.video in videos[1:]:
                time.sleep(7)
            wait_until(lambda: webhook.events)
            delay_seconds = time.time() - camera.switched_at - duration_seconds
            print(f"raised {delay_seconds:.1f} s after its due time, with a period of {INTERVAL_SECONDS} s")
            camera.close()
            wait_until(lambda: len(webhook.events) == 2)
            broker.close()
            camera.video = videos[0]
            camera.start()
            wait_until(lambda: len(webhook.events) == 3)
            webhook.close()
            wait_until(lambda: not site.get_status()["alerts"][0]["raised_at"])
            time.sleep(1)
            committed_uris = set(read_counts(site.table)["uri"].to_pylist())
            process.kill()
        broker.start()
        webhook.start()
        with site.run_watch():
            wait_until(lambda: not any(site.get_status()["pending_events"].values()))
            time.sleep(2 * INTERVAL_SECONDS)
        for name, events in (("webhook", webhook.events), ("MQTT", subscriber.get_documents("headcount/alerts"))):
            print(f"{name}: {[event['event'] for event in events]}, {len({event['id'] for event in events})} ids")
        uris = pq.read_table(site.table)["uri"].to_pylist()
        print(f"{len(uris)} rows, {len(uris) - len(set(uris))} doubled, {len(committed_uris - set(uris))} lost")


@functools.cache
def encode_720p_video():
    """Four seconds of a moving crowd at 25 frames a second and 2 Mbit/s, with a keyframe every two seconds."""
    frames = servers.draw_frames(200, 5, (720, 1280))
    moving_frames = (np.roll(frames[index % 5], 2 * index, axis=1) for index in range(100))
    return servers.encode_video(moving_frames, 25, 50, b="2M", maxrate="2M", bufsize="2M")


def benchmark_capacity(directory, camera_count=40, interval_seconds=INTERVAL_SECONDS, seconds=60):
    video = encode_720p_video()
    with Site(directory) as site:
        # Each camera has its own connection. They share five publishers, which leaves more CPU time for `watch`.
        for index in range(5):
            site.add_camera(f"camera-{index}", video)
            time.sleep(0.4)  # Real cameras' keyframes are not synchronized.
        site.cameras = {f"camera-{index}": site.cameras[f"camera-{index % 5}"] for index in range(camera_count)}
        with site.run_watch(f"--every={interval_seconds}") as process:
            time.sleep(20)
            sources = psutil.Process(), psutil.Process(site.server.process.pid)
            start_time, start_cpu = time.time(), np.array([get_cpu_seconds(process), get_cpu_seconds(*sources)])
            time.sleep(seconds)
            watch_cpu, source_cpu = [get_cpu_seconds(process), get_cpu_seconds(*sources)] - start_cpu
            memory_mb, warnings = process.memory_info().rss / 1e6, site.get_status()["warnings"]
        ages, intervals = site.read_timings(start_time)
    print(f"{camera_count} cameras of 720p every {interval_seconds} s: {len(ages)} counts in {seconds} s")
    if len(intervals):
        print(f"  interval: mean {intervals.mean():.2f} s, max {intervals.max():.2f} s")
    print(f"  warnings: {warnings}")
    print(f"  age: median {np.median(ages):.2f} s, max {ages.max():.2f} s")
    print(
        f"  watch: {watch_cpu / seconds:.2f} cores, {1000 * watch_cpu / len(ages):.0f} ms a count, {memory_mb:.0f} MB"
    )
    print(f"  sources and RTSP server: {source_cpu / seconds:.2f} cores")


def benchmark_overload(directory):
    benchmark_capacity(directory, interval_seconds=1, seconds=30)


def benchmark_soak(directory, minutes=30):
    """Every 20 s, one camera drops, one stalls, and one changes its resolution. A fourth runs steadily."""
    sizes_hw = [(120, 160), (240, 320), (180, 320), (288, 352)]
    videos = [servers.encode_video(servers.draw_frames(60, 23, size_hw), keyframe_interval=10) for size_hw in sizes_hw]
    with Site(directory) as site:
        dropping, stalling, resizing, _ = (site.add_camera(name, videos[0]) for name in ("a", "b", "c", "steady"))
        webhook = site.enter_context(closing(servers.HttpServer()))
        site.settings = f'webhook_url = "{webhook.url}"\n[alerts.any]\ncamera = "*"\nthreshold = 1'
        with site.run_watch("--every=1") as process:
            start_time = time.time()
            for step in range(3 * minutes):
                (dropping.start if step % 2 else dropping.close)()
                stalling.is_stalled = step % 2 == 1
                resizing.close()
                resizing.video = videos[step % len(videos)]
                resizing.start()
                time.sleep(start_time + 20 * (step + 1) - time.time())
                if step % 6 == 5:
                    usage = f"{process.num_threads()} threads, {process.num_fds()} file descriptors"
                    print(f"{(step + 1) // 3:2} min: {process.memory_info().rss / 1e6:.1f} MB, {usage}", flush=True)
        ages, intervals = site.read_timings(start_time + 10, ["steady"])
        print(f"{len(webhook.events)} events; {len(list(site.table.glob('*.parquet')))} parts")
    print(f"steady camera: {len(ages)} counts, interval mean {intervals.mean():.2f} s, max {intervals.max():.2f} s")


if __name__ == "__main__":
    run_benchmarks(benchmark_faults, benchmark_capacity, benchmark_overload, benchmark_soak)
