"""A stateful property test: after any sequence of file and settings changes, the table equals a reference model.

For more seeds, run `python -m pipelines.test_count_history SEED_COUNT` in tests/.
"""

import itertools
import json
import os
import random
import sys
import tempfile
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from unittest.mock import patch
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from PIL import Image

from headcount import count_archive, read_counts
from headcount.inference import counter_pool
from headcount.inference.records import compute_content_hash
from headcount.models.model_directory import load_model
from headcount.pipelines import executor
from headcount.pipelines.run_summary import RunRecorder
from headcount.tables import compaction
from support.count_tables import assert_documented_sql_matches, get_shared_counter, kill_after_writes
from support.factories import build_tar, build_zip, encode_image, write_file, write_video

CAMERAS = ("north", "south")
POLYGONS = {"left": [[0, 0], [16, 0], [16, 24], [0, 24]], "top": [[0, 0], [32, 0], [32, 12], [0, 12]]}
EXIF_DATE_TIME_ORIGINAL, EXIF_IFD = 0x9003, 0x8769
load_cached_model = cache(load_model)


@dataclass(frozen=True)
class Frame:
    """`content` is an image file's bytes, or the seed of a video frame. `time` is naive unless it is a video's."""

    content: bytes | int
    time: datetime | None
    is_corrupt: bool = False


@dataclass(frozen=True)
class Settings:
    model: str = "mcnn-b"
    timezone: str = "Europe/Berlin"
    zone: str = "left"
    area_m2: float = 10


class ReferenceTable:
    """The identity rules of docs/formats.md, on dictionaries."""

    def __init__(self):
        self.frames = {}  # By (time, content), or by URI: the content, camera, model and zone of the newest count.
        self.error_uris, self.counted_uris = set(), set()
        self.inputs, self.keys = {}, {}  # By (URI, model): what was last counted, and as which frame.
        self.areas = {}

    def get_key(self, uri, frame, settings):
        if frame.time is None:
            return uri
        return frame.time.replace(tzinfo=frame.time.tzinfo or ZoneInfo(settings.timezone)).astimezone(
            UTC
        ), frame.content

    def run(self, images, settings):
        """Return the number of images that need counting."""
        self.areas[settings.zone], new_count = settings.area_m2, 0
        for uri, version, frame in images:
            inputs = (frame if "#t=" in uri else version, settings.timezone, settings.zone)
            if self.inputs.get((uri, settings.model)) == inputs:
                continue
            self.inputs[uri, settings.model] = inputs
            if frame.is_corrupt:
                self.error_uris |= {uri} - self.counted_uris
                continue
            new_count += 1
            self.counted_uris.add(uri)
            self.error_uris.discard(uri)
            key = self.get_key(uri, frame, settings)
            old_keys = [old_key for (other, _), (old, old_key) in self.keys.items() if (other, old) == (uri, frame)]
            cameras = [name for name in CAMERAS if f"/{name}/" in uri]
            cameras += [self.frames.pop(other)[1] for other in (key, *old_keys) if other in self.frames]
            self.frames[key] = (frame.content, cameras[0], settings.model, settings.zone)
            self.keys[uri, settings.model] = (frame, key)
        return new_count

    def list_rows(self):
        rows = [(uri, "error") for uri in self.error_uris]
        for key, (content, camera, model, zone) in self.frames.items():
            content_hash = compute_content_hash(content) if isinstance(content, bytes) else "video"
            rows.append(
                (
                    key if isinstance(key, str) else key[0].isoformat(),
                    content_hash,
                    camera,
                    model,
                    zone,
                    self.areas[zone],
                )
            )
        return sorted(rows)


def list_actual_rows(directory):
    rows = []
    for row in read_counts(directory).to_pylist():
        if row["error"]:
            rows.append((row["uri"], "error"))
            continue
        (zone,) = row["zones"]
        key = row["captured_at"].isoformat() if row["captured_at"] else row["uri"]
        content_hash = row["content_hash"] if row["video_seconds"] is None else "video"
        area_m2 = round(zone["count"] / zone["per_m2"])
        rows.append((key, content_hash, row["camera"], row["model"], zone["name"], area_m2))
    return sorted(rows)


class Simulation:
    def __init__(self, root, seed):
        self.root, self.rng, self.ticks = root, random.Random(seed), itertools.count(1)
        self.files = {}  # By path: its version, and its frames by URI suffix.
        self.settings, self.stored_settings, self.reference = Settings(), None, ReferenceTable()
        self.store_still(root / "in/north/anchor.jpg", None)  # A source must not be empty.
        self.anchor = self.files.popitem()

    def draw_pixels(self, seed):
        return np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)

    def draw_time(self):
        return datetime(2027, 1, 29) + timedelta(hours=5 * next(self.ticks))

    def choose_directory(self):
        return self.root / "in" / self.rng.choice(CAMERAS)

    def choose_files(self, predicate):
        paths = [path for path, (_, frames) in self.files.items() if predicate(path, frames)]
        return self.rng.sample(paths, min(len(paths), 2))

    def choose_counted_stills(self):
        def is_counted(path, frames):
            frame = frames.get("")
            key = frame and frame.time and self.reference.get_key("", frame, self.settings)
            return path.stem.isdecimal() and key in self.reference.frames and not frame.is_corrupt

        return self.choose_files(is_counted)

    def register_file(self, path, frames):
        version = next(self.ticks)
        os.utime(path, (version, version))
        self.files[path] = (version, frames)

    def store_still(self, path, time, *, has_exif=False):
        exif = Image.Exif()
        if has_exif:
            exif.get_ifd(EXIF_IFD)[EXIF_DATE_TIME_ORIGINAL] = f"{time:%Y:%m:%d %H:%M:%S}"
        data = encode_image(Image.fromarray(self.draw_pixels(next(self.ticks))), "JPEG", exif=exif)
        self.register_file(write_file(path, data), {"": Frame(data, time)})

    def store_video(self, path, start_time, seeds):
        timestamps_ms, metadata = range(0, 1000 * len(seeds), 1000), {"creation_time": start_time.isoformat()}
        write_video(path, map(self.draw_pixels, seeds), timestamps_ms, "ffv1", metadata=metadata)
        frames = {
            f"#t=00:00:{i:02}.000": Frame(seed, start_time + timedelta(seconds=i)) for i, seed in enumerate(seeds)
        }
        self.register_file(path, frames)

    def add_still(self):
        time = self.draw_time()
        self.store_still(self.choose_directory() / f"{time:%Y%m%d%H%M%S}.jpg", time)

    def overwrite_still(self):
        for path in self.choose_files(lambda path, frames: path.stem.isdecimal() and "elsewhere" not in path.parts):
            self.store_still(path, self.files[path][1][""].time)

    def overwrite_snapshot(self):
        self.store_still(self.choose_directory() / "snapshot.jpg", self.draw_time(), has_exif=True)

    def overwrite_undated_file(self):
        self.store_still(self.choose_directory() / "plain.jpg", None)

    def add_corrupt_file(self):
        path = write_file(self.choose_directory() / self.rng.choice(["snapshot.jpg", "plain.jpg"]), b"")
        self.register_file(path, {"": Frame(b"", None, is_corrupt=True)})

    def truncate_still(self):
        for path in self.choose_files(lambda path, frames: "" in frames and "elsewhere" not in path.parts):
            frame = self.files[path][1][""]
            self.register_file(write_file(path, frame.content[:100]), {"": replace(frame, is_corrupt=True)})

    def replace_video(self):
        seeds = [0, next(self.ticks)]  # Every recording starts with the same pixels.
        self.store_video(self.choose_directory() / "slot.mkv", self.draw_time().replace(tzinfo=UTC), seeds)

    def resize_video(self):
        for path in self.choose_files(lambda path, frames: path.suffix == ".mkv"):
            frames = list(self.files[path][1].values())
            seeds = [frame.content for frame in frames]
            self.store_video(path, frames[0].time, self.rng.choice([seeds[:1], [*seeds, next(self.ticks)]]))

    def move_stills(self):
        for path in self.choose_counted_stills():
            directory = self.rng.choice([path.parent, self.root / "in/elsewhere"]) / f"moved-{next(self.ticks)}"
            directory.mkdir(parents=True)
            self.files[path.rename(directory / path.name)] = self.files.pop(path)

    def archive_stills(self):
        frames = {path: self.files[path][1][""] for path in self.choose_counted_stills()}
        suffix, build_archive = self.rng.choice([(".zip", build_zip), (".tgz", lambda items: build_tar(items, "gz"))])
        has_directories = self.rng.random() < 0.5
        members = {str(path.relative_to(self.root)) if has_directories else path.name: f for path, f in frames.items()}
        path = self.root / f"in/elsewhere/archive-{next(self.ticks)}{suffix}"
        write_file(path, build_archive([(name, frame.content) for name, frame in members.items()]))
        self.register_file(path, {f"!/{name}": frame for name, frame in members.items()})

    def delete_files(self):
        for path in self.choose_files(lambda path, frames: True):
            path.unlink()
            del self.files[path]

    def change_model(self):
        self.settings = replace(self.settings, model="mcnn-a" if self.settings.model == "mcnn-b" else "mcnn-b")

    def change_settings(self):
        choices = {"timezone": ["Europe/Berlin", "Asia/Tokyo"], "zone": list(POLYGONS), "area_m2": [10, 20, 30]}
        name = self.rng.choice(list(choices))
        value = self.rng.choice([value for value in choices[name] if value != getattr(self.settings, name)])
        self.settings = replace(self.settings, **{name: value})

    def run_step(self):
        """Change something, kill a run or not, and complete a run."""
        action = self.rng.choice(ACTIONS)
        action(self)
        settings, output = self.settings, self.root / "out"
        zones = {settings.zone: {"polygon_xy": POLYGONS[settings.zone], "area_m2": settings.area_m2}}
        document = {"cameras": {name: {"frame_wh": [32, 24], "zones": zones} for name in CAMERAS}}
        arguments = {"zones": write_file(self.root / "zones.json", json.dumps(document)), "timezone": settings.timezone}
        if self.stored_settings and replace(self.stored_settings, model=settings.model) == settings:
            arguments = {name: value for name, value in arguments.items() if self.rng.random() < 0.5}
        self.stored_settings = settings

        def run_count():
            return count_archive(self.root / "in", output, model=settings.model, max_failed_fraction=1, **arguments)

        kills, previous_rows = [], self.reference.list_rows()
        images = [
            (f"{path}{suffix}", version, frame)
            for path, (version, frames) in (self.anchor, *self.files.items())
            for suffix, frame in frames.items()
        ]
        new_count = self.reference.run(images, settings)
        if is_attempted := bool(previous_rows and self.rng.random() < 0.4):
            with kill_after_writes(self.rng.randrange(12)) as kills:
                run_count()
            row_counts = [
                sum(row[1] != "error" for row in rows) for rows in (previous_rows, self.reference.list_rows())
            ]
            assert min(row_counts) <= sum(row[1] != "error" for row in list_actual_rows(output)) <= max(row_counts)
        summary = run_count()
        assert list_actual_rows(output) == self.reference.list_rows(), (action.__name__, kills)
        assert is_attempted or summary.succeeded == new_count, action.__name__


ACTIONS = [
    *[Simulation.add_still, Simulation.change_settings] * 3,
    *[Simulation.move_stills, Simulation.archive_stills, Simulation.resize_video, Simulation.overwrite_snapshot] * 2,
    Simulation.overwrite_still,
    Simulation.overwrite_undated_file,
    Simulation.add_corrupt_file,
    Simulation.truncate_still,
    Simulation.replace_video,
    Simulation.delete_files,
    Simulation.change_model,
]


def run_simulation(root, seed, step_count):
    with (
        patch.object(counter_pool, "load_model", load_cached_model),
        patch.object(counter_pool, "Counter", get_shared_counter),
        patch.object(RunRecorder, "was_previous_run_killed", return_value=False),  # That would start Ray.
        patch.object(executor, "COMMIT_SECONDS", seed % 2 * 10),
        patch.object(compaction, "MIN_PART_COUNT", 8),
    ):
        simulation = Simulation(root, seed)
        for _ in range(step_count):
            simulation.run_step()
    assert_documented_sql_matches(root / "out")


@pytest.mark.parametrize("seed", range(2))
def test_current_rows_equal_the_reference_model(tmp_path, seed):
    run_simulation(tmp_path, seed, 60)


if __name__ == "__main__":
    for seed_argument in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as temp_directory:
            run_simulation(Path(temp_directory), seed_argument, 60)
        print(f"seed {seed_argument}: passed", flush=True)
