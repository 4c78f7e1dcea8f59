"""Fits the default model to some of a camera's frames, and evaluates it on the others.

`finetune` gets the labels of every fourth frame, up to 20. `adapt` gets every second frame, up to 40, and no labels.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from accuracy import predict_counts, print_errors
from headcount import Counter
from headcount.datasets.dataset import LabelledImages


def write_labels(path, entries):
    with path.open("w", newline="") as stream:
        (writer := csv.writer(stream)).writerow(("image", "x", "y"))
        for entry in entries:
            name = Path(entry.image.uri).name
            writer.writerows((name, x, y) for x, y in entry.read_annotation(entry.label_uri).points_xy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="one labelled camera, such as Mall")
    parser.add_argument("--command", choices=("finetune", "adapt"), default="finetune")
    arguments = parser.parse_args()
    entries, is_labelled = LabelledImages.open(arguments.dataset).items, arguments.command == "finetune"
    training_entries = entries[::4][:20] if is_labelled else entries[::2][:40]
    held_out = LabelledImages([entry for entry in entries if entry not in training_entries])
    with tempfile.TemporaryDirectory() as directory:
        (frames := Path(directory, "frames")).mkdir()
        for entry in training_entries:
            shutil.copy(entry.image.uri, frames)
        if is_labelled:
            write_labels(frames / "labels.csv", training_entries)
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "headcount", arguments.command, frames, f"{directory}/model"], check=True)
        print(f"The whole command took {time.perf_counter() - start_time:.0f} s")
        for name, model in (("before", "default"), ("after", f"{directory}/model")):
            print_errors(name, predict_counts(Counter(model), held_out))


if __name__ == "__main__":
    main()
