"""Procedural negative images. Networks mistake fine, irregular or repeating textures for crowds."""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

Plane = NDArray[np.float32]
_TILE_SIZE = 256
_SPRITE_SIZE = 64
_SPRITE_VARIANTS = 12
_MAX_SPRITES = 1500


def is_smooth(pixels: NDArray[np.uint8]) -> bool:
    """Return True if the RGB image has too little detail to be mistaken for people."""
    gray = np.asarray(Image.fromarray(pixels).convert("L").reduce(2), np.float32)
    return gray.shape[1] < 2 or bool(np.abs(np.diff(gray)).mean() < 2)


def overlay_textures(background: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Add one to three textures to an RGB image, each with a random perspective, tint and amplitude."""
    pixels = background.astype(np.float32)
    if rng.random() < 0.5:
        pixels += rng.uniform(-1, 1) * rng.choice([40, 160])
    generators = (_generate_filtered_noise, _generate_overlapping_shapes, _generate_lattice)
    for _ in range(rng.integers(1, 4)):
        texture = _project_tile(generators[rng.integers(len(generators))](rng), background.shape[:2], rng)
        tint = rng.choice([-1, 1]) + rng.normal(0, rng.choice([0.05, 0.4]), 3)
        pixels += texture[..., None] * (tint * np.exp(rng.uniform(np.log(3), np.log(80)))).astype(np.float32)
    return pixels.clip(0, 255).astype(np.uint8)


def scatter_discs(background: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Cover a negative RGB image with shaded discs that are cut from it, like pebbles, fruit, rivets or bubbles."""
    size_hw = background.shape[:2]
    median_radius, spread = np.exp(rng.uniform(0.8, 2.9)), rng.uniform(0, 0.7)
    diameters = 2 * median_radius * np.exp(rng.normal(0, spread, _SPRITE_VARIANTS))
    diameters = np.sort(diameters.clip(3, 2 * _SPRITE_SIZE).astype(int))[::-1]
    gain, offset = _generate_disc_shading(rng)
    source_box, has_one_source = _sample_box(size_hw, rng), rng.random() < 0.5
    margin, allows_overlap = int(diameters[0]), rng.random() < 0.5
    pixels = cv2.GaussianBlur(background, (0, 0), 4) if rng.random() < 0.5 else background
    pixels = np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)])
    is_covered, area_fraction = np.zeros(pixels.shape[:2], bool), np.exp(rng.uniform(-2.5, 1))
    for diameter in diameters:
        patch = background[source_box if has_one_source else _sample_box(size_hw, rng)]
        sprite = cv2.resize(np.ascontiguousarray(patch), gain.shape[:2]) * gain + offset
        sprite = cv2.resize(sprite.clip(0, 255).astype(np.uint8), (diameter, diameter), interpolation=cv2.INTER_AREA)
        mask = np.hypot(*_get_unit_grid(diameter)) <= 1
        disc_count = min(area_fraction * is_covered.size / diameter**2, _MAX_SPRITES) / _SPRITE_VARIANTS
        for top, left in rng.integers(np.add(size_hw, margin), size=(int(disc_count) + 1, 2)).tolist():
            box = np.s_[top : top + diameter, left : left + diameter]
            if allows_overlap or not is_covered[box][mask].any():
                np.copyto(pixels[box], sprite, where=mask[..., None])
                is_covered[box] |= mask
    return np.asarray(cv2.GaussianBlur(pixels[margin:-margin, margin:-margin], (3, 3), rng.uniform(0.3, 0.8)))


def _generate_disc_shading(rng: np.random.Generator) -> tuple[Plane, Plane]:
    """Return a gain for directional light, and an offset for rings and highlights, each (size, size, 1)."""
    x, y = _get_unit_grid(_SPRITE_SIZE)
    radius = np.hypot(x, y)
    light_x, light_y = rng.normal(0, 0.35, 2)
    gain = np.exp(rng.normal(0, 0.4) + light_x * x + light_y * y - rng.uniform(0, 1.2) * radius**4)
    offset = np.interp(radius, (0, 0.45, 0.7, 0.85, 1), rng.normal(0, rng.uniform(0, 70), 5))
    for center_x, center_y in rng.uniform(-0.55, 0.55, (rng.integers(3), 2)):
        offset += rng.uniform(40, 220) * np.exp(-((x - center_x) ** 2 + (y - center_y) ** 2) / rng.uniform(0.01, 0.1))
    return gain[..., None].astype(np.float32), offset[..., None].astype(np.float32)


def _get_unit_grid(size: int) -> tuple[Plane, Plane]:
    """Return the x and y of the pixel centers of a square that spans -1 to 1."""
    centers = np.linspace(1 / size - 1, 1 - 1 / size, size, dtype=np.float32)
    return centers[None], centers[:, None]


def _sample_box(size_hw: tuple[int, ...], rng: np.random.Generator) -> tuple[slice, slice]:
    side = min(*size_hw, int(np.exp(rng.uniform(1, 5))))
    top, left = rng.integers(np.subtract(size_hw, side) + 1)
    return np.s_[top : top + side, left : left + side]


def _project_tile(tile: Plane, size_hw: tuple[int, ...], rng: np.random.Generator) -> Plane:
    """Repeat `tile` on a rotated, receding plane. The result has mean 0 and a standard deviation of about 1."""
    x, y = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in size_hw[::-1]), sparse=True)
    depth = (1 + y * (rng.uniform(0, 1.5) * rng.integers(2) / size_hw[0])) * rng.choice([1, rng.uniform(0.6, 2)])
    angle = rng.uniform(0, 2 * np.pi) * rng.integers(2)
    tile_x, tile_y = (x * np.cos(angle) - y * np.sin(angle)) / depth, (x * np.sin(angle) + y * np.cos(angle)) / depth
    plane = tile[tile_y.astype(np.int32) % tile.shape[0], tile_x.astype(np.int32) % tile.shape[1]]
    image = Image.fromarray((255 * (plane - plane.min()) / (np.ptp(plane) + 1e-6)).astype(np.uint8))
    plane = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2))), np.float32)
    return np.asarray((plane - plane.mean()) / (plane.std() + 1))


def _generate_filtered_noise(rng: np.random.Generator, size: int = _TILE_SIZE) -> Plane:
    """Band-pass noise with a random nonlinearity, which resembles sand, bark, ripples, clouds or cracks."""
    frequency_y, frequency_x = np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size) * np.exp(rng.normal(0, 0.5))
    octaves = np.log2(np.hypot(frequency_y, frequency_x) + 1 / size)
    gain = np.exp(-(((octaves - rng.uniform(-5, -1.5)) / rng.uniform(0.3, 3)) ** 2) - rng.uniform(0, 0.7) * octaves)
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(size, size))) * gain, (size, size))
    noise = (noise - noise.mean()) / (noise.std() + 1e-9)
    variants = (noise, np.abs(noise), np.tanh(4 * (noise - rng.uniform(0, 1.8))), np.roll(noise, 1, 0) - noise)
    return np.asarray(variants[rng.integers(len(variants))], np.float32)


def _generate_overlapping_shapes(rng: np.random.Generator, size: int = _TILE_SIZE) -> Plane:
    """Shapes that occlude each other, which resemble leaves, twigs, pebbles or windows."""
    image = Image.new("L", (size, size))
    draw, median_radius = ImageDraw.Draw(image), min(np.exp(rng.uniform(0.5, 2.7)), size / 3)
    shape_count = int(min(1500, 1 + (size / median_radius) ** 2 * rng.uniform(0.02, 0.6)))
    shape_index, first_layer = rng.integers(4), int(rng.integers(2))  # Layer 0 is a drop shadow.
    centers = rng.uniform(0, size, (shape_count, 2))
    radii = median_radius * np.exp(rng.normal(0, rng.uniform(0, 0.8), (shape_count, 2)))
    shades = rng.integers(rng.integers(40, 250), 256, shape_count)
    for center, radius, shade in zip(centers, radii, shades, strict=True):
        outline = rng.normal(size=(3, 2)) * radius if shape_index > 1 else np.array([-radius, radius]) * 0.7
        for offset_y, fill in ((median_radius / 4, 0), (0, int(shade)))[first_layer:]:
            points = (center + outline + (0, offset_y)).ravel().tolist()
            (draw.ellipse, draw.rectangle, draw.polygon, draw.line)[shape_index](points, fill=fill)
    return np.asarray(image, np.float32)


def _generate_lattice(rng: np.random.Generator) -> Plane:
    """One small motif, which when repeated resembles seats, tiles, mesh or fabric."""
    generate = (_generate_filtered_noise, _generate_overlapping_shapes)[rng.integers(2)]
    motif = generate(rng, round(np.exp(rng.uniform(np.log(4), np.log(48)))))
    return np.vstack([motif, np.roll(motif, len(motif) // 2 * rng.integers(2), axis=1)])
