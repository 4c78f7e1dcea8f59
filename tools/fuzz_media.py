"""Fuzzes the parsers of capture times, cameras files, images, archives and video with seeded mutations.

    python tools/fuzz_media.py TARGET [--seconds 600] [--seed 0]

A case fails if it raises anything but a HeadcountError, or exceeds the CPU time or memory limit. Rerun one with
`--seed SEED --case INDEX`. The exit status is 1 if any case failed.
"""

import argparse
import contextlib
import io
import json
import logging
import random
import resource
import signal
import sys
import tarfile
import tempfile
import time
import tomllib
import traceback
import warnings
import zipfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image

from headcount.cameras.config import load_cameras
from headcount.errors import HeadcountError
from headcount.media.discovery import find_files
from headcount.media.h264 import H264GapDetector
from headcount.media.image_decoder import decode_image
from headcount.media.loader import fetch_files
from headcount.media.quality import detect_quality_flags
from headcount.media.series import SeriesChecker
from headcount.media.timestamps import resolve_capture_time
from headcount.schemas.cameras import RecordingConfig

type Case = Callable[[random.Random], None]

MAX_CASE_CPU_SECONDS = 10
MAX_ADDRESS_SPACE_BYTES = 4 * 2**30
PATHS_BY_PATTERN = {
    "%Y-%m-%d/%H/*/%M.%S": "/r/2027-01-31/18/gate/04.05.mp4",
    "%Y-%m-%d/*/*/%H/%H.%M.%S": "/r/2027-01-31/001/dav/18/18.04.05-18.04.08[M][0@0][0].dav",
    "%m-%d-%Y, %I.%M.%S%p": "/r/Gate - 1-31-2027, 11.21.12pm EST.mp4",
    "%Y-%m-%dT%H:%M:%S.%f%z": "/r/2027-01-31T18:04:05.123-05:00.jpg",
    "_%Y%m%d%H%M%S*": "/r/10.0.0.1_01_20270131180405123_UTC+2.jpg",
    "%y/%j/%b*%H_%s%f": "/r/27/031/Jan_18_1801418645123.jpg",
}
CAMERAS_TOML = """timezone = "Europe/Berlin"
time_pattern = "%Y%m%d_%H%M"
zip_encoding = "gbk"
webhook_url = "https://example.org/hook"
[cameras.south]
match = "s_*[0-9].jpg"
frame_rate = 12.5
[cameras.north]
model = "models/north"
frame_wh = [640, 480]
ignore_xy = [[[560, 0], [640, 0], [640, 90]]]
zones.queue.polygon_xy = [[0, 200], [320, 200], [320, 480], [0, 480]]
lines.door.line_xy = [[320, 480], [320, 0]]
[cameras.north.ground]
image_xy = [[105, 410], [560, 395], [430, 160], [200, 165]]
metres_xy = [[0, 0], [6, 0], [6, 10], [0, 10]]
camera_height_m = 6
[groups.central]
members = ["north/queue", "south"]
[alerts.full]
camera = "n*"
threshold = 80
service_hours = "Mon-Fri 08:00-20:00"
"""
ODD_VALUES = [None, True, 0, -1, 1e-320, 1e7, 1e308, 10**30, "", "\0", "\ud800", "/", "..", "[z-a]", "*" * 300, [], {}]
VIDEO_FORMATS = [
    ("mp4", "libx264", {"x264-params": "open-gop=1:cqm=jvt"}),
    ("ts", "libx264", {"x264-params": "intra-refresh=1"}),
    ("h264", "libx264", {}),
    ("mkv", "libx265", {"x265-params": "log-level=none:pools=none"}),
    ("avi", "mpeg4", {"bf": "2"}),
    ("mpg", "mpeg2video", {}),
    ("flv", "libx264", {}),
    ("ogv", "libvpx", {}),
    ("mjpeg", "mjpeg", {}),
]


def mutate(data: bytes, rng: random.Random, alphabet: bytes = bytes(range(256))) -> bytes:
    """Overwrite, insert, delete, repeat or truncate bytes. Half of the offsets are biased toward the header."""
    result = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4, 12))):
        start = int(len(result) * rng.random() ** rng.choice((1, 4)))
        end, replacement = start + rng.choice((1, 1, 2, 4, 16)), bytes(rng.choices(alphabet, k=rng.choice((1, 2, 4))))
        match rng.randrange(12):
            case 0:
                del result[start:]
            case 1:
                del result[start:end]
            case 2:
                result[start:start] = replacement
            case 3:
                result[start:end] *= rng.choice((2, 3, 200))
            case _:
                result[start : start + len(replacement)] = replacement
    return bytes(result)


def mutate_text(text: str, rng: random.Random) -> str:
    return mutate(text.encode(), rng, b"0123456789" * 3 + b'-_.:/ +*%TZUCpmYdHf[]="\n\xe9').decode(
        errors="surrogateescape"
    )


def build_times_case(directory: Path) -> Case:
    def run_case(rng: random.Random) -> None:
        pattern, path = rng.choice(list(PATHS_BY_PATTERN.items()))
        path, checker = mutate_text(path, rng), SeriesChecker()
        checker.add(path)
        checker.list_warnings()
        settings = {
            "time_pattern": rng.choice((None, None, pattern, mutate_text(pattern, rng))),
            "timezone": rng.choice((None, "Europe/Berlin", "Pacific/Kiritimati")),
        }
        metadata_time = rng.choice((None, datetime.min, datetime.max, datetime.fromisoformat("2027-01-31T18:04-05:00")))
        config = RecordingConfig.validate_settings(settings, "the case")
        resolve_capture_time(config, path, metadata_time, rng.choice((None, 0, 1e6, 1e14)))

    return run_case


def build_cameras_case(directory: Path) -> Case:
    def replace_value(node: Any, rng: random.Random) -> None:
        key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
        if node[key] and isinstance(node[key], dict | list) and rng.random() < 0.9:
            replace_value(node[key], rng)
        else:
            node[key] = rng.choice(ODD_VALUES) if rng.random() < 0.7 else rng.uniform(-700, 700)

    def run_case(rng: random.Random) -> None:
        if rng.random() < 0.3:
            path, text = directory / "cameras.toml", mutate_text(CAMERAS_TOML, rng)
        else:
            document = tomllib.loads(CAMERAS_TOML)
            replace_value(rng.choice((document, document["cameras"])), rng)
            path, text = directory / "cameras.json", json.dumps(document)
        path.write_text(text, errors="surrogateescape")
        for camera in load_cameras(path).values():
            if camera.geometry:
                camera.geometry.split_density(np.ones((12, 16), np.float32), (48, 64), 4)

    return run_case


def build_images_case(directory: Path) -> Case:
    pixels = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tags = {"DateTimeOriginal": "2027:01:31 18:04:05", "SubsecTimeOriginal": "25", "OffsetTimeOriginal": "+01:00"}
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    images = [b"P6 32 24 65535 " + (pixels.astype(">u2") * 15).astype(">u2").tobytes()]
    for image, image_format, options in [
        (Image.fromarray(pixels), "JPEG", {"restart_marker_blocks": 1}),
        (Image.fromarray(pixels), "JPEG", {"progressive": True, "restart_marker_blocks": 2}),
        (Image.fromarray(pixels).convert("L"), "JPEG", {}),
        (Image.fromarray(pixels).convert("RGBA"), "PNG", {}),
        (Image.fromarray(pixels[..., 0].astype(np.uint16) * 15), "TIFF", {}),
    ]:
        stream = io.BytesIO()
        image.save(stream, image_format, exif=exif.tobytes(), **options)
        images.append(stream.getvalue().replace(b"\xff\xd1", b"\1" * 12 + b"\xff\xd1"))

    def run_case(rng: random.Random) -> None:
        detect_quality_flags([decode_image(mutate(rng.choice(images), rng)).rgb])

    return run_case


def build_archives_case(directory: Path) -> Case:
    names = ["entrée/1.jpg", "a" * 120 + "/2.png", "notes.txt"]
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, name * 9)
    for compression in ("", "gz", "bz2", "xz"):
        with tarfile.open(directory / f"a.tar.{compression}".rstrip("."), f"w:{compression}") as tar:  # type: ignore[call-overload]
            for name in names:
                tar.add(directory / "a.zip", name)
    return build_container_case(directory)


def build_video_case(directory: Path) -> Case:
    texture = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8) // 8
    for suffix, codec, options in VIDEO_FORMATS:
        with av.open(directory / f"a.{suffix}", "w") as container:
            stream: Any = container.add_stream(codec, 25, {"g": "8"} | options, width=32, height=32)
            stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            for index in range(24):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, index, 1))))
            container.mux(stream.encode())
    with av.open(directory / "a.mp4") as source:
        extradata = bytes(source.streams.video[0].codec_context.extradata or b"")
        packets = [bytes(packet) for packet in source.demux()][1:4]
    run_container_case = build_container_case(directory)

    def run_case(rng: random.Random) -> None:
        detector = H264GapDetector(mutate(extradata, rng))
        for packet in packets:
            detector.detect_gap(mutate(packet, rng))
        run_container_case(rng)

    return run_case


def build_container_case(directory: Path) -> Case:
    """Return a case that mutates one of the files in `directory`, and reads all of its images."""
    data_by_path = {path: path.read_bytes() for path in sorted(directory.iterdir())}
    config = RecordingConfig(frame_rate=25)

    def run_case(rng: random.Random) -> None:
        path = rng.choice(list(data_by_path))
        path.write_bytes(mutate(data_by_path[path], rng))
        for _ in fetch_files(find_files([path]), rng.choice((0.04, 0.5)), lambda uri: config):
            pass

    return run_case


CASE_BUILDERS = {
    "times": build_times_case,
    "cameras": build_cameras_case,
    "images": build_images_case,
    "archives": build_archives_case,
    "video": build_video_case,
}


class CaseTimeout(BaseException):
    """Not an Exception, so that no parser converts it to a HeadcountError."""


def raise_timeout(signal_number: int, frame: object) -> None:
    raise CaseTimeout(f"the case used over {MAX_CASE_CPU_SECONDS} CPU seconds")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=CASE_BUILDERS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    arguments = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    failure_locations: set[str] = set()
    with tempfile.TemporaryDirectory() as directory:
        run_case, deadline = CASE_BUILDERS[arguments.target](Path(directory)), time.monotonic() + arguments.seconds
        case_count = 0
        while not case_count or (arguments.case is None and time.monotonic() < deadline):
            index, case_count = case_count if arguments.case is None else arguments.case, case_count + 1
            signal.setitimer(signal.ITIMER_PROF, MAX_CASE_CPU_SECONDS)
            try:
                with contextlib.suppress(HeadcountError):
                    run_case(random.Random(f"{arguments.seed}-{index}"))
            except (Exception, CaseTimeout) as error:
                if (location := traceback.format_tb(error.__traceback__)[-1]) not in failure_locations:
                    failure_locations.add(location)
                    print(f"case {index}: {traceback.format_exc(-4)}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{arguments.target}: {case_count:,} cases, {len(failure_locations)} distinct failures, "
        f"{time.process_time():.0f} CPU seconds, {peak_megabytes:,.0f} MB peak"
    )
    return int(bool(failure_locations))


if __name__ == "__main__":
    sys.exit(main())
