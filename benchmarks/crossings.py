"""Accuracy, false crossings, invariance and speed of `headcount crossings`.

    python benchmarks/crossings.py [--model MODEL] [--split train] [accuracy variants photos false invariance speed]

CROWD_DATASETS must contain shanghaitech/, videos/campus.mp4 and videos/campus.csv (PETS 2009 S2L1 with its tracks).
`--split test`, the default, uses the video's second half in `accuracy` and ShanghaiTech's test split in `photos`.
Tune only with `--split train`. The other benchmarks always use training data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import av
import cv2
import numpy as np
from scipy.io import loadmat

from headcount.api.crossings import count_crossings
from headcount.tracking.lines import CountingLine

CAMPUS_FPS, CAMPUS_WH, HALF_FRAME_COUNT = 7, (768, 576), 397
CAMPUS_LINES = {f"x{x}": [[x, 576], [x, 0]] for x in range(150, 700, 100)}
CAMPUS_LINES |= {"y200": [[0, 200], [768, 200]], "diagonal": [[450, 400], [700, 80]]}
_SPEED_SCRIPT = """
import os, sys, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
from headcount.api.crossings import count_crossings
count_crossings(sys.argv[1], zones=sys.argv[2], model=sys.argv[3])
print(time.process_time(), next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def get_data_path(name):
    return Path(os.environ["CROWD_DATASETS"], name)


def iter_campus_frames(start=0, stop=HALF_FRAME_COUNT):
    with av.open(get_data_path("videos/campus.mp4")) as container:
        for frame in islice(container.decode(video=0), start, stop):
            yield frame.to_ndarray(format="rgb24")


def read_campus_tracks(start=0, stop=HALF_FRAME_COUNT):
    rows = np.loadtxt(get_data_path("videos/campus.csv"), delimiter=",", skiprows=1)
    rows = rows[(rows[:, 0] >= start) & (rows[:, 0] < (stop or np.inf))]
    return [rows[rows[:, 1] == person, 2:] for person in np.unique(rows[:, 1])]


def read_photo(split, number):
    """Return a ShanghaiTech Part A image, cropped to even sides, and its number of labelled heads."""
    directory = next(get_data_path("shanghaitech").glob(f"part_A*/{split}_data"))
    rgb = cv2.imread(directory / f"images/IMG_{number}.jpg", cv2.IMREAD_COLOR_RGB)
    heads_xy = loadmat(next(directory.glob(f"*/GT_IMG_{number}.mat")))["image_info"][0, 0][0, 0][0]
    return rgb[: len(rgb) // 2 * 2, : rgb.shape[1] // 2 * 2], len(heads_xy)


def write_video(path, frames, fps, crf=18):
    with av.open(path, "w") as container:
        stream = None
        for rgb in frames:
            size = {"width": rgb.shape[1], "height": rgb.shape[0]}
            stream = stream or container.add_stream("libx264", fps, {"crf": str(crf), "preset": "superfast"}, **size)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))))
        container.mux(stream.encode())
    return path


def write_cameras(directory, frame_wh, lines):
    camera = {"frame_wh": frame_wh, "lines": {name: {"line_xy": np.array(xy).tolist()} for name, xy in lines.items()}}
    (path := directory / "cameras.json").write_text(json.dumps({"cameras": {"camera": camera}}))
    return path


def count_totals(paths, frame_wh, lines, model, output_uri=None):
    """Return `in` and `out` for each line, summed over `paths`."""
    cameras_path = write_cameras(paths[0].parent, frame_wh, lines)
    records = count_crossings(paths, output_uri, zones=cameras_path, model=model).records
    return np.array([np.sum([(r.entries, r.exits) for r in records if r.line == name], axis=0) for name in lines])


def count_true_totals(tracks, lines):
    """Return `in` and `out` for each line: every intersection of a track with it, without hysteresis."""
    totals = np.zeros((len(lines), 2), int)
    for index, line in enumerate(CountingLine.from_points(*item) for item in lines.items()):
        for positions, distances in map(line.project_points, tracks):
            signs = np.diff((distances > 0).astype(int))[(positions[1:] >= 0) & (positions[1:] <= line.length)]
            totals[index] += (signs > 0).sum(), (signs < 0).sum()
    return totals


def print_error(title, totals, expected):
    error = np.abs(totals - expected).sum()
    pairs = " ".join(f"{a}/{b}" for a, b in zip(totals.ravel(), expected.ravel(), strict=True))
    print(f"{title:32} {error:3} of {expected.sum():3} = {error / expected.sum():5.1%}   {pairs}", flush=True)


def benchmark_accuracy(directory, model, split):
    span = (HALF_FRAME_COUNT, None) if split == "test" else (0, HALF_FRAME_COUNT)
    paths = [write_video(directory / "campus.mp4", iter_campus_frames(*span), CAMPUS_FPS)]
    expected = count_true_totals(read_campus_tracks(*span), CAMPUS_LINES)
    print(f"Counted/true, in and out, on {', '.join(CAMPUS_LINES)}")
    print_error(f"{split}, all lines in one run", count_totals(paths, CAMPUS_WH, CAMPUS_LINES, model), expected)
    totals = [count_totals(paths, CAMPUS_WH, {name: xy}, model)[0] for name, xy in CAMPUS_LINES.items()]
    print_error(f"{split}, one run for each line", np.array(totals), expected)


def benchmark_variants(directory, model, split):
    """Larger people, other frame rates, and groups that are made by pasting shifted copies of each person."""
    left, top, right, bottom = 420, 70, 720, 350
    frames = [frame[top:bottom, left:right].copy() for frame in iter_campus_frames()]
    background = np.median(frames[::20], axis=0).astype(np.uint8)
    tracks = [track - (left, top) for track in read_campus_tracks()]

    def paste_copies(rgb, offsets_xy):
        mask = cv2.morphologyEx(np.uint8(cv2.absdiff(rgb, background).max(2) > 35), cv2.MORPH_OPEN, np.ones((2, 2)))
        mask, output = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((5, 5))), rgb.copy()
        for offset_xy in offsets_xy:
            cv2.copyTo(np.roll(rgb, offset_xy, (1, 0)), np.roll(mask, offset_xy, (1, 0)), output)
        return output

    for title, zoom, fps, offsets_xy in (
        ("people 2× larger", 2, 7, []),
        ("people 3.5× larger", 3.5, 7, []),
        ("3 frames per second", 1, 3, []),
        ("25 frames per second", 1, 25, []),
        ("groups of 3, heads apart", 1, 7, [(20, 2), (-4, 22)]),
        ("pairs, heads touching", 1, 7, [(13, 5)]),
    ):
        indices = np.arange(0, len(frames), CAMPUS_FPS / fps).astype(int)
        images = (cv2.resize(paste_copies(frames[index], offsets_xy), None, fx=zoom, fy=zoom) for index in indices)
        lines = {str(x): [[x, bottom - top], [x, 0]] for x in (70, 130, 200)}
        expected = count_true_totals([track + xy for track in tracks for xy in [(0, 0), *offsets_xy]], lines)
        paths = [write_video(directory / "variant.mp4", images, fps)]
        print_error(title, count_totals(paths, (right - left, bottom - top), lines, model), expected)


def translate_photo(rgb, width, step):
    """Yield frames in which `rgb` moves to the right, from entirely left of the center to entirely right of it."""
    canvas = np.pad(rgb, ((0, 0), (width, width), (0, 0)), constant_values=115)
    for x in range(rgb.shape[1] + width // 2 + 40, width // 2 - 40, -step):
        yield canvas[:, x : x + width]


def benchmark_photos(directory, model, split):
    from headcount import Counter

    counter = Counter(model)
    for number, step in enumerate((4, 6, 8, 10, 12, 16), 1):
        rgb, head_count = read_photo(split, number)
        paths, height = [write_video(directory / "photo.mp4", translate_photo(rgb, 320, step), 10)], len(rgb)
        entries, exits = count_totals(paths, (320, height), {"line": [[160, height], [160, 0]]}, model)[0]
        print(
            f"{split} IMG_{number} at {step * 10:3} px/s: {entries:4} in and {exits} out, {head_count:4} labelled "
            f"({entries / head_count - 1:+.0%}); `count` gives {counter.count(rgb).count:.0f}",
            flush=True,
        )


def benchmark_false(directory, model, split):
    """One minute of each scene, with sensor noise."""
    rng, times = np.random.default_rng(0), np.arange(0, 60, 1 / CAMPUS_FPS)
    crowd, campus = read_photo("train", 5)[0][200:520, 300:620], list(iter_campus_frames(100, 151))
    empty = np.median(campus[::5], axis=0).astype(np.uint8)[140:380, 480:720]
    scene = campus[-1][140:380, 480:720]  # One person, whose head is at (122, 94).
    is_person = cv2.dilate(np.uint8(cv2.absdiff(scene, empty).max(2) > 35), None)[..., None] > 0
    noise = rng.normal(0, 3, (5, 320, 320, 3))

    def shift_image(image, x, y=0):
        return np.roll(image, (round(x), round(y)), (1, 0))

    def draw_lingering(seconds):
        offset = 8 * np.sin(1.3 * seconds) + 3 * np.sin(3.1 * seconds)
        return np.where(shift_image(is_person, offset), shift_image(scene, offset), empty)

    def get_gain(seconds):
        return (0.55 if seconds % 14 > 7 else 1) * (1 + 0.25 * np.sin(seconds))

    for title, draw_frame in {
        "a still crowd": lambda seconds: crowd,
        "a crowd that sways by 6 px": lambda seconds: shift_image(crowd, 6 * np.sin(2 * seconds), rng.normal()),
        "a person who lingers": draw_lingering,
        "lighting changes on a crowd": lambda seconds: crowd * get_gain(seconds),
        "lighting changes on a person": lambda seconds: scene * get_gain(seconds),
    }.items():
        size = len(draw_frame(0))
        frames = (np.uint8((draw_frame(t) + noise[rng.integers(5), :size, :size]).clip(0, 255)) for t in times)
        paths = [write_video(directory / "false.mp4", frames, CAMPUS_FPS, crf=23)]
        totals = count_totals(paths, (size, size), {"line": [[122, size], [122, 0]]}, model)
        print(f"{title:32} {totals.sum()} false crossings in a minute", flush=True)


def benchmark_invariance(directory, model, split):
    """The files are lossless, so that the parts have the same pixels as the whole."""
    campus = [frame[64:352, 400:720].copy() for frame in iter_campus_frames()]
    crowd = list(translate_photo(read_photo("train", 5)[0][:384], 320, 8))
    for title, frames, fps, columns in (("campus", campus, CAMPUS_FPS, (90, 150, 220)), ("crowd", crowd, 10, (160,))):
        height, width = frames[0].shape[:2]
        arguments = (width, height), {str(x): [[x, height], [x, 0]] for x in columns}, model
        whole = count_totals([write_video(directory / "whole.mp4", frames, fps, 0)], *arguments)
        reverse = count_totals([write_video(directory / "reverse.mp4", frames[::-1], fps, 0)], *arguments)
        print_error(f"{title}, reversed", reverse[:, ::-1], whole)
        for cuts in ([len(frames) // 3], [len(frames) // 2], list(range(37, len(frames) - 2, 37))):
            paths = [
                write_video(directory / f"part{start}.mp4", frames[start:stop], fps, 0)
                for start, stop in pairwise([0, *cuts, None])
            ]
            together = count_totals(paths, *arguments)
            table_path = directory / f"table-{title}-{cuts[0]}"
            separate = sum(count_totals([path], *arguments, table_path) for path in paths)
            changes = [np.abs(totals - whole).max() for totals in (together, separate)]
            print(f"{title}, {len(paths)} files: a total changes by {changes[0]} in one run, {changes[1]} separately")


def repeat_video(source_path, output_path, repeat_count, duration_seconds):
    with av.open(output_path, "w") as output:
        stream = None
        for index in range(repeat_count):
            with av.open(source_path) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                    offset = round(index * duration_seconds / packet.time_base)
                    packet.stream, packet.pts, packet.dts = stream, packet.pts + offset, packet.dts + offset
                    output.mux(packet)
    return output_path


def benchmark_speed(directory, model, split):
    """720p at 25 frames per second, on one core. The rate is from the CPU time that 30 more seconds of video add."""
    keyframes = [cv2.resize(frame[:432], (1280, 720)) for frame in iter_campus_frames(120, 192)]
    positions = (divmod(index * CAMPUS_FPS / 25, 1) for index in range(250))
    campus = (cv2.addWeighted(keyframes[int(i)], 1 - t, keyframes[int(i) + 1], t, 0) for i, t in positions)
    photo = cv2.resize(read_photo("train", 5)[0], (1280, 720))
    crowd = (np.roll(photo, 2 * index, (0, 1)) for index in range(250))
    for title, frames in (("campus", campus), ("dense crowd", crowd)):
        short_path = write_video(directory / "short.mp4", frames, 25, crf=23)
        paths = short_path, repeat_video(short_path, directory / "long.mp4", 4, 10)
        for orientation, line_xy in (("vertical", [[900, 720], [900, 0]]), ("horizontal", [[0, 330], [1280, 330]])):
            cameras = write_cameras(directory, (1280, 720), {"line": line_xy})
            commands = ([sys.executable, "-c", _SPEED_SCRIPT, path, cameras, model] for path in paths)
            short, long = (np.array(subprocess.check_output(command).split(), float) for command in commands)
            print(
                f"{title}, {orientation} line: {30 / (long[0] - short[0]):.1f}× real time, {40 / long[0]:.1f}× with "
                f"startup; peak memory {short[1] / 1e3:.0f} MB for 10 s and {long[1] / 1e3:.0f} MB for 40 s",
                flush=True,
            )


if __name__ == "__main__":
    benchmarks = {name.removeprefix("benchmark_"): f for name, f in globals().items() if name.startswith("benchmark_")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=benchmarks)
    parser.add_argument("--model", default="default")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    options = parser.parse_args()
    for benchmark_name in options.names or benchmarks:
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmarks[benchmark_name](Path(temp_directory), options.model, options.split)
