"""Synthetic crowd images with known head positions, for the demo and for tests."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter
from scipy.io import savemat

from headcount import storage


def draw_scene(
    rng: np.random.Generator, head_count: int, size_hw: tuple[int, int]
) -> tuple[Image.Image, NDArray[np.float64]]:
    """Draw clusters of people on a ground plane in perspective. Return the image and `heads_xy`."""
    height, width = size_hw
    background = rng.normal(rng.uniform(150, 200), 10, (6, 8, 1)) + rng.uniform(-10, 10, 3)
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for x in np.linspace(-width, 2 * width, 16) + rng.uniform(0, 40):
        draw.line([(width / 2 + (x - width / 2) / 3, 0), (x, height)], fill=(135, 135, 135))
    cluster_centers_xy = rng.uniform(0, (width, height), (5, 2))
    heads_xy = cluster_centers_xy[rng.integers(5, size=head_count)] + rng.normal(0, height / 5, (head_count, 2))
    heads_xy %= (width, height)
    for x, y in heads_xy[heads_xy[:, 1].argsort()]:
        radius = 2.5 + 3 * y / height
        body_color, hair_level = tuple(rng.integers(60, 240, 3).tolist()), int(rng.integers(10, 60))
        head_box = [x - radius, y - radius, x + radius, y + radius]
        body_box = [x - 1.4 * radius, y + 0.7 * radius, x + 1.4 * radius, y + 5 * radius]
        draw.rounded_rectangle(body_box, radius, fill=body_color)
        draw.ellipse(head_box, fill=(226, 182, 150))
        draw.chord(head_box, 170, 370, fill=(hair_level + 15, hair_level, hair_level))
    return image.filter(ImageFilter.GaussianBlur(0.5)), heads_xy


def write_dataset(
    directory: str, *, train: int, test: int, size_hw: tuple[int, int] = (256, 384), seed: int = 0
) -> None:
    """Write synthetic images in ShanghaiTech's layout. `train` and `test` are the image counts of those splits."""
    rng = np.random.default_rng(seed)
    max_head_count = max(2, size_hw[0] * size_hw[1] // 600)
    for split, image_count in (("train", train), ("test", test)):
        for number in range(1, image_count + 1):
            image, heads_xy = draw_scene(rng, int(rng.integers(max_head_count // 10, max_head_count)), size_hw)
            image_buffer, label_buffer = io.BytesIO(), io.BytesIO()
            image.save(image_buffer, "JPEG", quality=92)
            savemat(label_buffer, {"image_info": [[{"location": heads_xy, "number": len(heads_xy)}]]})
            storage.write_bytes(f"{directory}/{split}_data/images/IMG_{number}.jpg", image_buffer.getvalue())
            storage.write_bytes(f"{directory}/{split}_data/ground_truth/GT_IMG_{number}.mat", label_buffer.getvalue())
