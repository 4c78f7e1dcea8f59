"""Times reports, video and zones: python benchmarks/reports_and_video.py [report] [scale] [video] [zones].

Reports and videos are whole processes, with their peak memory.
"""

import shutil
import time
from datetime import UTC, datetime, timedelta

import av
import numpy as np
import pyarrow as pa

from headcount import Camera, Counter
from headcount.datasets.synthetic import draw_scene
from headcount.schemas.tables import COUNT_TABLE
from headcount.tables.count_parts import write_count_part
from timing import measure_process, run_benchmarks

START_TIME = datetime(2026, 10, 19, tzinfo=UTC)  # Daylight saving time ends in Berlin on the seventh day.
WEEK_MINUTES = 7 * 1440
ZONE_FRACTIONS = {"queue": 0.2, "hall": 0.5, "stairs": 0.1}
DECODE_ALL_SCRIPT = "import av, sys; sum(1 for _ in av.open(sys.argv[1]).decode(video=0))"


def build_camera_rows(camera, minutes):
    """A frame a minute with up to 5 s of jitter, a daily peak, an outage, dark half hours and a few errors."""
    rng = np.random.default_rng([camera, minutes[0]])
    minutes = minutes[(minutes - 47 * camera) % WEEK_MINUTES >= 300]
    frame_count, zone_count = len(minutes), len(ZONE_FRACTIONS)
    people = rng.gamma(40, (5 + 80 * np.sin(np.pi * minutes / 1440) ** 6) / 40)
    times = (int(START_TIME.timestamp()) + 60 * minutes + rng.integers(6, size=frame_count)) * 10**6
    failed = rng.random(frame_count) < 0.001
    zone_counts = rng.gamma(200, np.outer(people, list(ZONE_FRACTIONS.values())).ravel() / 200)
    zones = pa.StructArray.from_arrays(
        [list(ZONE_FRACTIONS) * frame_count, zone_counts, zone_counts / 20], ["name", "count", "per_m2"]
    )
    columns = {
        "uri": [f"s3://bucket/frames/camera-{camera:03}/{time // 10**6}.jpg" for time in times.tolist()],
        **{name: [rng.bytes(16).hex() for _ in range(frame_count)] for name in ("version", "content_hash")},
        **{
            name: pa.array(people * factor, mask=failed) for name, factor in (("count", 1), ("low", 0.8), ("high", 1.2))
        },
        "flags": [["dark"] * (minute % 1440 < 30) for minute in minutes.tolist()],
        "error": pa.array(np.full(frame_count, "the file is empty"), mask=~failed),
        "zones": pa.ListArray.from_arrays(zone_count * np.arange(frame_count + 1), zones, mask=pa.array(failed)),
        "captured_at": times,
        "scored_at": times,
    }
    constant_columns = {"camera": f"camera-{camera:03}", "timezone": "Europe/Berlin", "model": "default"}
    constant_columns |= dict.fromkeys(("weights_hash", "settings_hash", "geometry_hash"), "0" * 64)
    cells = [
        columns[field.name]
        if field.name in columns
        else pa.repeat(pa.scalar(constant_columns.get(field.name), field.type), frame_count)
        for field in COUNT_TABLE.schema
    ]
    return pa.Table.from_arrays(cells, schema=COUNT_TABLE.schema)


def write_days(table, days, camera_count=200):
    """Append one part for each of `days`, as a compacted table has."""
    for day in days:
        minutes = np.arange(1440 * day, 1440 * (day + 1))
        rows = pa.concat_tables(build_camera_rows(camera, minutes) for camera in range(camera_count))
        write_count_part(str(table), rows)


def measure_page_load(file):
    """Return the time until Chromium has drawn the report's first chart, and its renderer's CPU time, as text."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline_arguments = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_arguments).new_page()
        page.goto(file.as_uri())
        page.wait_for_selector("canvas")
        milliseconds = page.evaluate("new Promise(resolve => requestAnimationFrame(() => resolve(performance.now())))")
        processes = page.context.browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        cpu_seconds = max(process["cpuTime"] for process in processes if process["type"] == "renderer")
        return f"{milliseconds / 1000:.1f} s ({cpu_seconds:.1f} CPU s)"


def benchmark_report(directory):
    """One week of 200 cameras with three zones each, and then the second of two such weeks."""

    def run_report(name, *flags):
        file = directory / name
        measurement = measure_process("-m", "headcount", "report", directory / "counts", file, "--overwrite", *flags)
        load_time = f", opens in {measure_page_load(file)}" if file.suffix == ".html" else ""
        print(f"{name} {' '.join(flags):42} {measurement}, {file.stat().st_size / 1e6:.1f} MB{load_time}", flush=True)

    write_days(directory / "counts", range(7))
    run_report("week.html", "--threshold", "80")
    run_report("week.csv", "--resample", "1h")
    run_report("week.csv", "--periods", "--threshold", "80")
    run_report("week.csv")
    write_days(directory / "counts", range(7, 14))
    run_report("week.html", "--threshold", "80", "--start", f"{START_TIME + timedelta(days=7):%Y-%m-%dT%H:%MZ}")


def benchmark_scale(directory):
    """A week of 20 cameras, then ten times the cameras, and ten times the days."""
    for camera_count, day_count in ((20, 7), (200, 7), (20, 70)):
        write_days(table := directory / f"{camera_count}-{day_count}", range(day_count), camera_count)
        commands = {
            "report, HTML": ["report", table, directory / "report.html", "--overwrite", "--threshold", "80"],
            "report, hourly CSV": ["report", table, directory / "report.csv", "--overwrite", "--resample", "1h"],
            "report, every frame": ["report", table, directory / "report.csv", "--overwrite"],
        }
        for name, arguments in commands.items():
            measurement = measure_process("-m", "headcount", *arguments)
            print(f"{camera_count:3} cameras, {day_count:2} days: {name:20} {measurement}", flush=True)


def benchmark_video(directory):
    """720p H.264 at 25 frames a second, with a keyframe every two, made of one segment that is repeated."""
    scene = np.asarray(draw_scene(np.random.default_rng(0), 200, (720, 1280))[0])
    with av.open(segment := str(directory / "segment.mp4"), "w") as file:
        stream = file.add_stream("libx264", 25, width=1280, height=720, options={"preset": "veryfast"})
        for step in range(50):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, step, 1), format="rgb24")))
        file.mux(stream.encode())
    for minutes in (6, 60):
        with av.open(path := str(directory / f"{minutes}.mp4"), "w") as file:
            for repeat in range(30 * minutes):
                with av.open(segment) as source:
                    stream = stream if repeat else file.add_stream_from_template(source.streams.video[0])
                    for packet in (packet for packet in source.demux() if packet.size):
                        shift = int(2 * repeat / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        file.mux(packet)
        measurement = measure_process("-m", "headcount", "count", path, "--every", "61")
        print(f"{minutes:2} minutes, one frame per 61 s: {measurement}")
    print(f" 6 minutes, only decoding every frame: {measure_process('-c', DECODE_ALL_SCRIPT, directory / '6.mp4')}")


def benchmark_zones(directory):
    counter, scene = Counter(threads=1), np.asarray(draw_scene(np.random.default_rng(0), 200, (768, 1024))[0])
    density = counter.count(scene).density
    for count in (4, 40):
        strips = {
            f"{x}": {"polygon_xy": [(x, 0), (x + 20, 0), (x + 50, 768), (x, 768)]} for x in range(0, 25 * count, 25)
        }
        geometry, start_time = Camera(frame_wh=(1024, 768), zones=strips).geometry, time.perf_counter()
        for _ in range(50):
            geometry.split_density(density, (768, 1024), 4)
        print(f"{count:2} zones add {(time.perf_counter() - start_time) * 20:.1f} ms to an image")


if __name__ == "__main__":
    run_benchmarks(benchmark_report, benchmark_scale, benchmark_video, benchmark_zones)
