"""Fuzz the label parsers: `python tools/fuzz_labels.py [PARSER...] [--seconds 600] [--seed 0]`.

Each iteration mutates one file of a valid dataset, then discovers and validates the dataset. Anything but success or a
`HeadcountError` is a finding, as is a warning, or exceeding the CPU time or memory limit. Its input is saved.
"""

import argparse
import faulthandler
import json
import random
import re
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from headcount.datasets.head_estimation import KEYPOINT_NAMES
from headcount.errors import HeadcountError
from support.factories import read_rows, write_file, write_image
from support.label_files import LABEL_FILES

MAX_CPU_SECONDS = 5
MAX_RSS_MEGABYTES = 1000
HANG_TIMEOUT_SECONDS = 300  # Wall-clock time, after which the process dumps its stack and exits.
HEADS, SIZE_WH = [(30, 20), (10.5, 20.25), (59, 39)], (80, 60)
TOKENS = [
    *("", "0", "-1", "1e308", "-1e308", "1e-320", "99999999", "9" * 5000, "nan", "inf", "0.5", "1,5", "1_0", "²", "٣"),
    *("null", "true", "[]", "{}", '"', "'", "\0", "\n", "\r", "\ufeff", "\\ud800", ",", ";", "\t", "../", "/", "\\"),
    *("Total", "test", "a b.jpg", "&a [*a]", "&amp;", "<a>", "#", "[" * 3000, " " * 20000, "," * 20000, "a/" * 10000),
]
JSON_VALUES = [None, True, 0, -1, 0.5, 1e8, 1e308, 10**400, "", "x", "nan", "\ud800", [], [[]], [0] * 51, {}, {"x": 1}]
FORMATS_BY_PARSER = {
    "csv": ["csv", "makesense"],
    "coco": ["coco"],
    "cvat": ["cvat"],
    "label-studio": ["label-studio"],
    "labelme": ["labelme"],
    "createml": ["createml"],
    "voc": ["voc"],
    "yolo": ["yolo"],
    "via": ["via", "via-csv"],
    "point-files": ["point-text", "point-csv", "cclabeler", "npy"],
    "matlab": ["mat", "mat-7.3"],
}


def build_seed_datasets(parser: str) -> list[dict[str, str | bytes]]:
    """Return valid datasets, each as the content of its label files by path."""
    datasets = [
        {LABEL_FILES[name][0]: LABEL_FILES[name][1](HEADS, use_boxes, SIZE_WH)}
        for name in FORMATS_BY_PARSER[parser]
        for use_boxes in (False, True)
    ]
    if parser == "yolo":
        config = "train: ../images\nval: [images/val]\nnames:\n  0: person\nkpt_shape: [17, 3]\n"
        datasets.append({"labels/a b.txt": "0 0.5 0.5 0.4 0.8" + " 0.5 0.2 2" * 17, "data.yaml": config})
        datasets.append({"labels/a b.txt": "0 .1 .1 .2 .1 .2 .2 .1 .2", "obj.names": "head", "test.txt": "a b.jpg"})
    if parser == "coco":
        person = {"image_id": 1, "category_id": 1, "bbox": [9, 9, 30, 40], "keypoints": [20, 15, 2] * 17}
        document = {
            "info": {"contributor": "Label Studio"},
            "images": [{"id": 1, "file_name": "a b.jpg", "width": 80, "height": 60}],
            "categories": [{"id": 1, "name": "person", "keypoints": KEYPOINT_NAMES}],
            "annotations": [person, person | {"iscrowd": 1}],
        }
        datasets += [{path: json.dumps(document)} for path in ("a.json", "annotations/person_keypoints_val2017.json")]
    if parser == "point-files":
        datasets.append({"test/gt/a b.txt": "10 20 4 4 1 0\n30 40 4 4 1 0\n"})  # JHU-Crowd++.
    return datasets


def mutate_json(value: object, rng: random.Random) -> object:
    """Replace, delete or repeat one node."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return json.loads(json.dumps(rng.choice(JSON_VALUES)))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (choice := rng.random()) < 0.08:
        del value[key]
    elif choice < 0.16 and isinstance(value, list):
        value += [value[key]] * rng.choice([1, 30])
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate_file(path: str, data: bytes, rng: random.Random) -> bytes:
    if path.lower().endswith(".json") and rng.random() < 0.6:
        document = json.loads(data)
        for _ in range(rng.randint(1, 3)):
            document = mutate_json(document, rng)
        return json.dumps(document).encode()
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        end, operation = min(len(data), start + rng.choice([1, 1, 4, 40, len(data)])), rng.randrange(6)
        if operation < 3 and (words := list(re.finditer(rb"[\w.]+", data))):
            start, end = rng.choice(words).span()
        replacement = rng.choice(TOKENS).encode()
        if operation == 4:
            replacement = rng.randbytes(end - start)
        elif operation == 5:
            replacement = data[start:end] * rng.choice([0, 2, 20])
        data = (data[:start] + replacement + data[end:])[: 2**18]
    return data


def fuzz_parser(parser: str, seconds: float, seed: int, work_directory: Path) -> int:
    """Fuzz one parser, print its statistics, and return the number of distinct findings."""
    rng, datasets = random.Random(f"{seed} {parser}"), []
    for index, files in enumerate(build_seed_datasets(parser)):
        directory = work_directory / f"{parser}-{index}"
        image_directory = "val2017" if "2017" in min(files) else "test/images" if "/gt/" in min(files) else "images"
        write_image(directory / image_directory / "a b.jpg", SIZE_WH[::-1])
        datasets.append((directory, {path: write_file(directory / path, files[path]).read_bytes() for path in files}))
        read_rows(directory)
    findings, input_count, accepted_count = set(), 0, 0
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    while time.monotonic() - start_time < seconds:
        directory, files = rng.choice(datasets)
        path, finding = rng.choice(list(files)), None
        write_file(directory / path, mutate_file(path, files[path], rng))
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True)
        input_count, cpu_time, rss_megabytes = input_count + 1, time.process_time(), get_peak_rss_megabytes()
        try:
            read_rows(directory)
            accepted_count += 1
        except HeadcountError:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            finding = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        if time.process_time() - cpu_time > MAX_CPU_SECONDS:
            finding = f"over {MAX_CPU_SECONDS} s of CPU time"
        if get_peak_rss_megabytes() > max(rss_megabytes, MAX_RSS_MEGABYTES):
            finding = f"over {MAX_RSS_MEGABYTES} MB of memory"
        if finding and finding not in findings:
            findings.add(finding)
            print(f"{finding}: {shutil.copytree(directory, work_directory / f'finding-{parser}-{input_count}')}")
        write_file(directory / path, files[path])
    print(
        f"{parser}: {input_count:,} inputs ({accepted_count:,} accepted) in {time.monotonic() - start_time:.0f} s, "
        f"{time.process_time() - start_cpu_time:.0f} s of CPU time, peak {get_peak_rss_megabytes()} MB, "
        f"{len(findings)} findings"
    )
    return len(findings)


def get_peak_rss_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", choices=FORMATS_BY_PARSER)
    parser.add_argument("--seconds", type=float, default=600, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    work_directory = Path(tempfile.mkdtemp(prefix="fuzz-labels-"))
    print(f"Inputs are in {work_directory}")
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    names = arguments.parsers or FORMATS_BY_PARSER
    if sum(fuzz_parser(name, arguments.seconds, arguments.seed, work_directory) for name in names):
        sys.exit(1)
    shutil.rmtree(work_directory)


if __name__ == "__main__":
    main()
