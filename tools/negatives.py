"""Builds a dataset of negative images: python tools/negatives.py OUT [--root /].

The photos are those of Debian's plasma-workspace-wallpapers (CC BY-SA 4.0 and LGPL 3) and lomiri-wallpapers-16.04
(CC BY 4.0, CC BY-SA 4.0 and CC0); each package names their authors. Every third photo is in the test split, at its
original size. The train split has the others, and synthetic blank, noise and texture images.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image

EXCLUDED_PHOTOS = {"Autumn", "SafeLanding"}  # Each contains an illustrated person.
SYNTHETIC_IMAGE_COUNT = 48
SIZE_HW = (384, 512)  # Of a synthetic image.


def find_photos(root):
    paths_by_name = {path.stem: path for path in root.glob("usr/share/backgrounds/*_by_*.jpg")}
    for directory in root.glob("usr/share/wallpapers/*/contents/images"):
        paths_by_name[directory.parts[-3]] = max(directory.iterdir(), key=lambda path: path.stat().st_size)
    return sorted((name, path) for name, path in paths_by_name.items() if name not in EXCLUDED_PHOTOS)


def generate_pixels(index):
    """Return, by `index % 4`: a constant color, Gaussian noise, power-law noise, or a periodic pattern."""
    rng = np.random.default_rng(index)
    base = rng.choice([0, 255, *rng.uniform(0, 255, 4)]) + rng.normal(0, 20, 3) * rng.integers(2)
    if index % 4 < 2:
        return base + rng.normal(0, rng.uniform(1, 70), (*SIZE_HW, rng.choice([1, 3]))) * (index % 4)
    if index % 4 == 2:
        frequency = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, SIZE_HW), indexing="ij")) + rng.uniform(0.002, 0.1)
        field = np.fft.ifft2(np.fft.fft2(rng.normal(size=(3, *SIZE_HW))) / frequency ** rng.uniform(1, 4)).real
        field = field.transpose(1, 2, 0)
    else:
        waves = np.sin(np.indices(SIZE_HW).transpose(1, 2, 0) @ rng.normal(0, rng.uniform(0.05, 0.6), (2, 3)))
        field = np.tanh(4 * (waves + waves.prod(axis=2, keepdims=True) - rng.random()))
    field = field @ (rng.normal(size=(3, 1)) + rng.normal(0, 0.3, (3, 3)))
    return 0.5 * base + 64 + (field - field.mean()) / field.std() * rng.uniform(10, 70)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the packages are installed or unpacked")
    arguments = parser.parse_args()
    if len(photos := find_photos(arguments.root)) != 43:
        parser.error(f"expected the 43 photos of Debian 12's two packages under {arguments.root}, not {len(photos)}")
    arguments.output_directory.mkdir(parents=True)
    rows = []

    def save_image(name, image, split, scene):
        image.save(arguments.output_directory / f"{name}.jpg", quality=92)
        rows.append((f"{name}.jpg", "", "", split, scene))

    for index, (name, path) in enumerate(photos):
        with Image.open(path) as source_image:
            image = source_image.convert("RGB")
        if index % 3 != 2:
            image.thumbnail((1280, 1280))
        save_image(name, image, "test" if index % 3 == 2 else "train", "photos")
    for index in range(SYNTHETIC_IMAGE_COUNT):
        pixels = np.broadcast_to(generate_pixels(index), (*SIZE_HW, 3)).round().clip(0, 255).astype(np.uint8)
        save_image(f"drawn-{index}", Image.fromarray(pixels), "train", "drawn")
    with (arguments.output_directory / "labels.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("image", "x", "y", "split", "scene"), *rows])


if __name__ == "__main__":
    main()
