"""Evaluates models on the validation images of a density table, unchanged and with simulated camera distortions.

python benchmarks/robustness.py TABLE MODEL...

It reads no test image, so settings may be chosen by it. The models must have been trained on that table.
"""

import io
import sys
from collections import defaultdict

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from accuracy import print_scale_errors
from headcount import Counter, storage
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.image_loader import load_annotated_image
from headcount.datasets.splits import split_annotations


def compress_jpeg(image, quality):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def scale_image(image, factor):
    return image.resize([round(side * factor) for side in image.size])


DISTORTIONS = {
    "plain": lambda image: image,
    "blur and JPEG": lambda image: compress_jpeg(image.filter(ImageFilter.GaussianBlur(0.8)), 40),
    "dim and gray": lambda image: ImageEnhance.Brightness(image.convert("L").convert("RGB")).enhance(0.5),
    "0.7×": lambda image: scale_image(image, 0.7),
    "1.35×": lambda image: scale_image(image, 1.35),
}


def print_robustness(table, model):
    counter, errors, part_b_images = Counter(model), defaultdict(lambda: defaultdict(list)), []
    validation_fraction = counter.model.manifest.provenance.recipe["validation_share"]

    def count_image(image):
        return counter.count(np.asarray(image)).count

    for annotation in split_annotations(LabelledImages.open(table).load_annotations(), validation_fraction).validation:
        image = Image.fromarray(load_annotated_image(annotation).rgb)
        for name, distort in DISTORTIONS.items():
            errors[annotation.group][name].append(abs(count_image(distort(image)) - annotation.count))
        part_b_images += [image] * (annotation.group == "shanghaitech-b")
    print(f"\n{model}: MAE\n{'':24}" + "".join(f"{name:>14}" for name in DISTORTIONS))
    for group, columns in sorted(errors.items()):
        print(
            f"{group:20}{len(columns['plain']):4}" + "".join(f"{np.mean(values):14.1f}" for values in columns.values())
        )
    blank_counts = [round(count_image(Image.new("RGB", (1024, 768), color)), 2) for color in ("black", "white")]
    print(f"Black and white frames: {blank_counts}")
    if part_b_images:
        print_scale_errors(counter, part_b_images)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print_robustness(storage.resolve_uri(sys.argv[1]), name)
