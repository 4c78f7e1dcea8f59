"""Copies the negative images with the highest predicted counts into a dataset of hard negatives."""

import argparse
import csv
from pathlib import Path, PurePosixPath

from headcount import Counter, storage
from headcount.datasets.dataset import LabelledImages

BATCH_SIZE = 256


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a density table or a dataset")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--fraction", type=float, default=0.15, help="the fraction of the negative images to keep")
    arguments = parser.parse_args()
    annotations = LabelledImages.open(arguments.data).select_split("train").load_annotations()
    negatives = [item for item in annotations if not item.count and item.roi is None]
    uris = [item.uri for item in sorted(negatives, key=lambda item: item.size_hw)]  # A GPU batches equal sizes.
    counter, counts = Counter(arguments.model), []
    for start in range(0, len(uris), BATCH_SIZE):
        counts += [result.count for result in counter.count_many(uris[start : start + BATCH_SIZE])]
    selected = sorted(zip(counts, uris, strict=True), reverse=True)[: round(arguments.fraction * len(uris))]
    arguments.output_directory.mkdir(parents=True)
    rows = [("image", "x", "y")]
    for index, (_, uri) in enumerate(selected):
        name = f"{index}{PurePosixPath(uri).suffix}"
        (arguments.output_directory / name).write_bytes(storage.read_bytes(uri))
        rows.append((name, "", ""))
    with (arguments.output_directory / "labels.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    print(f"Kept {len(selected)} of {len(uris)} images, with counts from {selected[-1][0]:.2f} to {selected[0][0]:.2f}")


if __name__ == "__main__":
    main()
