"""Measures a model's error on data that it was not trained on.

DATASETS contains shanghaitech/, ucf_cc_50/, mall/, cameras/NAME/ and no-people/. Without options, the test splits are
evaluated. Select models and settings only by --cameras, --no-people and robustness.py, which read no test split.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from headcount import Counter
from headcount.datasets.dataset import LabelledImages


class Predictions(NamedTuple):
    true: np.ndarray
    predicted: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def is_covered(self):
        return (self.low <= self.true) & (self.true <= self.high)

    @property
    def relative_error(self):
        return np.abs(self.predicted - self.true).sum() / self.true.sum()


def predict_counts(counter, labelled_images):
    """Count whole frames, ignoring any region of interest."""
    results = ((annotation.count, counter.count(image)) for annotation, image in labelled_images)
    rows = [(true, result.count, *(result.interval or (np.nan, np.nan))) for true, result in results]
    return Predictions(*np.array(rows).T)


def print_errors(name, predictions):
    errors = predictions.predicted - predictions.true
    print(
        f"{name:22} {len(errors):4} images, MAE {np.abs(errors).mean():6.2f} ({predictions.relative_error:5.1%}), "
        f"RMSE {np.sqrt(np.mean(errors**2)):5.1f}, bias {errors.mean():+6.1f}, "
        f"correlation {np.corrcoef(predictions.true, predictions.predicted)[0, 1]:.2f}, "
        f"coverage {predictions.is_covered.mean():.1%}, width {np.mean(predictions.high - predictions.low):.1f}",
        flush=True,
    )


def print_scale_errors(counter, images):
    """Compare each image's count with that of an upscaled copy, and each 4×4 mosaic's with the sum of its tiles'."""
    counts = np.array([counter.count(image).count for image in images])
    for width, height in ((2816, 2112), (4032, 3024)):  # The first is the largest size that is never downscaled.
        changes = abs(np.array([counter.count(image.resize((width, height))).count for image in images]) / counts - 1)
        print(f"At {width}×{height}, {len(images)} counts change by {np.median(changes):.1%} (max {max(changes):.1%})")
    for start in range(0, len(images) - 15, 16):
        mosaic = np.vstack([np.hstack(images[row : row + 4]) for row in range(start, start + 16, 4)])
        print(f"A 4×4 mosaic counts {counter.count(mosaic).count / counts[start : start + 16].sum():.1%} of its tiles")


def print_camera_errors(counter, datasets_directory):
    """Camera error is the summed absolute error divided by the summed true count, averaged over the cameras."""
    cameras = []
    for directory in [*sorted(datasets_directory.glob("cameras/*/")), datasets_directory / "mall"]:
        cameras.append(predict_counts(counter, LabelledImages.open(directory)))
        print_errors(directory.name, cameras[-1])
    print(
        f"Camera error {np.mean([camera.relative_error for camera in cameras]):.1%}; interval coverage "
        f"{np.concatenate([camera.is_covered for camera in cameras]).mean():.1%} of all frames, "
        f"and {min(camera.is_covered.mean() for camera in cameras):.1%} on the worst camera"
    )


def print_negative_counts(name, counts):
    print(f"{name}: {len(counts)} images, mean count {np.mean(counts):.2f}, max {np.max(counts):.2f}", flush=True)


def print_rotation_errors(counter, labelled_images):
    """A failure is a result with no flag that is more than 25% from the labelled count."""
    is_failure, is_flagged = [], []
    for annotation, image in labelled_images:
        results = [counter.count(np.ascontiguousarray(np.rot90(image.rgb, turns))) for turns in range(4)]
        is_flagged.append([bool(result.flags) for result in results])
        is_failure.append(
            [not result.flags and abs(result.count - annotation.count) > annotation.count / 4 for result in results]
        )
    for turns, (failed, flagged) in enumerate(zip(np.mean(is_failure, 0), np.mean(is_flagged, 0), strict=True)):
        print(f"Rotated by {90 * turns:3}°: {flagged:6.1%} flagged, {failed:6.1%} over 25% off with no flag")
    print(
        f"All rotations of {len(is_failure)} images: {np.array(is_failure)[:, 1:].mean():.1%} over 25% off with no flag"
    )


def open_shanghaitech(datasets_directory, part, split="test"):
    return LabelledImages.open(datasets_directory / "shanghaitech").filter_entries(
        dataset=f"shanghaitech-{part}", split=split
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, metavar="DATASETS")
    parser.add_argument("--model", default="default", help="a bundled name or a model directory")
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument("--test", action="store_true", help="MAE on ShanghaiTech's test splits and on UCF_CC_50")
    parser.add_argument("--cameras", action="store_true", help="camera error and interval coverage")
    parser.add_argument("--no-people", action="store_true", help="counts on no-people/ and on blank frames")
    parser.add_argument("--negatives", type=Path, help="counts on the test split of tools/negatives.py's output")
    parser.add_argument("--rotated", nargs="?", const="test", choices=("train", "test"), help="rotated Part B images")
    parser.add_argument("--scales", action="store_true", help="upscaled images and mosaics of Part B's test split")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    directory, counter = arguments.datasets, Counter(arguments.model, precision=arguments.precision)
    print(f"{counter.model.name}, {counter.precision} on {counter.device}")
    has_selection = any(getattr(arguments, name) for name in ("cameras", "no_people", "negatives", "rotated", "scales"))
    if arguments.test or not has_selection:
        for part in "ab":
            print_errors(f"shanghaitech-{part}", predict_counts(counter, open_shanghaitech(directory, part)))
        print_errors("ucf_cc_50", predict_counts(counter, LabelledImages.open(directory / "ucf_cc_50")))
    if arguments.cameras:
        print_camera_errors(counter, directory)
    if arguments.no_people:
        paths = [
            path for path in (directory / "no-people").iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        ]
        print_negative_counts("no-people", [counter.count(path).count for path in paths])
        frames = (
            np.full((*size, 3), value, np.uint8) for value in (0, 128, 255) for size in ((480, 640), (1080, 1920))
        )
        print_negative_counts("blank frames", [counter.count(frame).count for frame in frames])
    if arguments.negatives:
        negatives = LabelledImages.open(arguments.negatives).select_test_split()
        print_negative_counts("negatives", predict_counts(counter, negatives).predicted)
    if arguments.rotated:
        print_rotation_errors(counter, open_shanghaitech(directory, "b", arguments.rotated))
    if arguments.scales:
        print_scale_errors(counter, [Image.fromarray(image.rgb) for _, image in open_shanghaitech(directory, "b")])


if __name__ == "__main__":
    main()
