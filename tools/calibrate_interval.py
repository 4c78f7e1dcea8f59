"""Calibrates a model's interval across cameras, and reports leave-one-camera-out coverage.

Each DATASET is one labelled camera. Images of the test split, and images that the model was trained on, are skipped.
"""

import argparse
from dataclasses import replace

import numpy as np

from headcount import Counter
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.image_loader import load_annotated_image
from headcount.evaluation.calibration import CameraCounts, calibrate_across_cameras
from headcount.inference.uncertainty import compute_unresolved_counts
from headcount.models.model_directory import save_model


def count_camera(counter, dataset):
    annotations = LabelledImages.open(dataset).load_annotations()
    skipped_hashes = {item.sha256[:12] for item in annotations if item.split == "test"}
    skipped_hashes.update(counter.model.manifest.provenance.training_image_hashes)
    rows = []
    for annotation in annotations:
        if annotation.sha256[:12] not in skipped_hashes:
            result = counter.count(load_annotated_image(annotation))
            rows.append((annotation.count, result.count, compute_unresolved_counts(result.density, result.stride)))
    return CameraCounts(*np.array(rows).T)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", help="its manifest is rewritten")
    parser.add_argument("datasets", nargs="+", metavar="DATASET")
    arguments = parser.parse_args()
    counter = Counter(arguments.model_directory, precision="float32")
    cameras = {dataset: count_camera(counter, dataset) for dataset in arguments.datasets}
    for name, camera in cameras.items():
        interval = calibrate_across_cameras([other for other in cameras.values() if other is not camera])
        low, high = np.array(list(map(interval.get_bounds, camera.predicted, camera.unresolved, strict=True))).T
        coverage = np.mean((low <= camera.true) & (camera.true <= high))
        print(f"{name}: {len(low)} images, held-out coverage {coverage:.1%}, mean width {np.mean(high - low):.1f}")
    interval = calibrate_across_cameras(list(cameras.values()))
    manifest = counter.model.manifest.model_copy(update={"interval": interval})
    save_model(counter.model.name, replace(counter.model, manifest=manifest))
    print(interval)


if __name__ == "__main__":
    main()
