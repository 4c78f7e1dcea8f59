"""Measure the label check: `python benchmarks/label_check.py DATA [--images N] [--model M]`.

DATA contains cameras/*, mall and shanghaitech. Each dataset's training labels must be accepted. Each camera's labels
are then corrupted in each way, written to a CSV file beside links to its images, and must be refused with the cause.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from headcount import Counter
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.image_loader import load_annotated_image
from headcount.errors import LabelError
from headcount.evaluation.label_check import DensityPredictor, diagnose_labels
from headcount.tables.density_table import ImageAnnotation

Labels = list[np.ndarray]


def list_mistakes(items: list[ImageAnnotation]) -> Iterator[tuple[str, str, Labels]]:
    """Yield the name of each mistake, the words that its message must contain, and the corrupted labels."""
    rng, labels = np.random.default_rng(0), [item.heads_xy for item in items]

    def transform(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Labels:
        return [function(item.heads_xy, np.array(item.size_hw[::-1])) for item in items]

    for factor in (0.5, 0.9, 1.25, 2):
        yield f"scale {factor}", "another image size", [points_xy * factor for points_xy in labels]
    yield "stretched to 640×640", "another image size", transform(lambda xy, size_wh: xy * 640 / size_wh)
    yield "percent", "percent", transform(lambda xy, size_wh: xy * 100 / size_wh)
    yield "fractions", "fractions", transform(lambda xy, size_wh: xy / size_wh)
    flipped = transform(lambda xy, size_wh: xy * (1, -1) + size_wh * (0, 1))
    yield "y from the bottom", "from the bottom", flipped
    yield "y from the bottom in half", "from the bottom", labels[: len(labels) // 2] + flipped[len(labels) // 2 :]
    yield "x from the right", "from the right", transform(lambda xy, size_wh: xy * (-1, 1) + size_wh * (1, 0))
    yield "rotated 180°", "180°", transform(lambda xy, size_wh: size_wh - xy)
    yield "x and y swapped", "swapped", [points_xy[:, ::-1] for points_xy in labels]
    yield "the next image's", "renamed", labels[1:] + labels[:1]
    yield "shuffled", "renamed", [labels[index] for index in rng.permutation(len(labels))]
    yield "each point twice", "twice", [np.tile(points_xy, (2, 1)) for points_xy in labels]
    yield "twice, 1 px apart", "twice", [np.vstack([xy, xy + rng.normal(0, 1, xy.shape)]) for xy in labels]
    yield "one frame's on all", "duplicated", labels[:1] * len(labels)


def check_labels(items: list[ImageAnnotation], labels: Labels, predict_density: DensityPredictor) -> str | None:
    """Write `labels` as a dataset, and return the message with which training would refuse it."""
    with tempfile.TemporaryDirectory() as directory:
        rows = ["image,x,y"]
        for item, points_xy in zip(items, labels, strict=True):
            name = Path(item.uri).name
            Path(directory, name).symlink_to(item.uri)
            rows += [f"{name},,", *(f"{name},{x:.4f},{y:.4f}" for x, y in points_xy)]
        Path(directory, "labels.csv").write_text("\n".join(rows))
        try:
            return diagnose_labels(LabelledImages.open(directory).load_annotations(), predict_density)
        except LabelError as error:
            return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, help="use only the first images of each dataset")
    parser.add_argument("--model", default="default")
    arguments = parser.parse_args()
    counter, densities = Counter(arguments.model), {}

    def predict_density(item: ImageAnnotation) -> np.ndarray:
        if item.sha256 not in densities:
            densities[item.sha256] = counter.count(load_annotated_image(item)).density
        return densities[item.sha256]

    cameras = [*sorted((arguments.data / "cameras").iterdir()), arguments.data / "mall"]
    accepted, refused, diagnosed = [], [], []
    for directory in [*cameras, *sorted((arguments.data / "shanghaitech").glob("part_*"))]:
        images = LabelledImages.open(directory).select_split("train")
        items = LabelledImages(images.items[: arguments.images]).load_annotations()
        start_time = time.process_time()
        message = diagnose_labels(items, predict_density)
        accepted.append(message is None)
        print(f"{directory.name}: {message or 'accepted'}, in {time.process_time() - start_time:.1f} s of CPU time")
        for name, expected_words, labels in list_mistakes(items) if directory in cameras else ():
            message = check_labels(items, labels, predict_density)
            refused.append(message is not None)
            diagnosed.append(expected_words in (message or ""))
            if not diagnosed[-1]:
                print(f"  {name}: {message or 'NOT REFUSED'}")
    print(f"Accepted {sum(accepted)} of {len(accepted)} right sets, and refused {sum(refused)} of {len(refused)} wrong")
    print(f"ones, {sum(diagnosed)} with the right cause.")
    sys.exit(not (all(accepted) and all(refused)))


if __name__ == "__main__":
    main()
