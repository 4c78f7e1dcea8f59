"""Renders a density map over its image. The color scale is fixed, so that any two heat maps are comparable."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import distribution

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

_LONG_SIDE_RANGE = (480, 1600)  # Of the output, in pixels.
_MAX_GRID_SIDE = 400  # A larger density map is downsampled before smoothing.
_BLURRED_LONG_SIDE = 24  # The resolution that `blur_background` keeps. A face needs about 16 pixels to be recognized.
_SIGMA_FRACTION = 0.008  # Of the geometric mean of the width and the height.
# The color scale is logarithmic, in people per 1% of the image area.
_SCALE_MIN, _SCALE_MAX = 0.3, 50
_LEGEND_TICKS = (0.5, 1, 2, 5, 10, 20, 50)
_COLOR_STOPS = {0: (60, 0, 120, 0), 70: (120, 20, 150, 120), 170: (240, 80, 50, 190), 255: (255, 250, 150, 230)}  # RGBA

Outlines = Mapping[str, Sequence[tuple[float, float]]]  # Polygons by label, in fractions of the width and the height.


def render_overlay(
    rgb: NDArray[np.uint8], density: NDArray[np.float32], outlines: Outlines, caption: str
) -> Image.Image:
    """Draw `density`, the zone `outlines` and a legend with `caption` over a resized copy of `rgb`."""
    size_wh = _get_output_size(rgb)
    overlay = Image.fromarray(rgb).resize(size_wh, Image.Resampling.BILINEAR, reducing_gap=2)
    heatmap = _colorize_density(density, size_wh)
    overlay.paste(heatmap, mask=heatmap)
    font_size = max(12, min(max(size_wh) // 64, size_wh[1] // 16))
    draw = ImageDraw.Draw(overlay, "RGBA")
    draw.font = _load_font(font_size)
    for label, normalized_xy in outlines.items():
        vertices = np.clip(normalized_xy, 0, 1) * size_wh
        draw.polygon(vertices.ravel().tolist(), outline="cyan", width=2)
        draw.text(vertices.mean(axis=0).tolist(), label, "cyan", anchor="mm", stroke_width=2, stroke_fill="black")
    _draw_legend(draw, size_wh[1], font_size, caption)
    return overlay


def blur_background(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `rgb` with no recognizable face, at the size at which `render_overlay` draws it.

    The whole image is blurred, because blurring only detected heads would expose each head that the model misses.
    """
    scale = _BLURRED_LONG_SIDE / max(rgb.shape[:2])
    size_wh = (max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale)))
    downsampled = Image.fromarray(rgb).resize(size_wh, Image.Resampling.BILINEAR, reducing_gap=2)
    return np.asarray(downsampled.resize(_get_output_size(rgb), Image.Resampling.BICUBIC))


def encode_jpeg(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=88)
    return stream.getvalue()


def _get_output_size(rgb: NDArray[np.uint8]) -> tuple[int, int]:
    long_side = max(rgb.shape[:2])
    scale = np.clip(long_side, *_LONG_SIDE_RANGE) / long_side
    return max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))


def _colorize_density(density: NDArray[np.float32], size_wh: tuple[int, int]) -> Image.Image:
    downsampled = np.asarray(Image.fromarray(density).reduce(math.ceil(max(density.shape) / _MAX_GRID_SIDE)))
    smoothed = gaussian_filter(downsampled, _SIGMA_FRACTION * math.sqrt(downsampled.size))
    palette_indices = (255 * _normalize_density(smoothed * (density.size / 100))).astype(np.uint8)
    heatmap = Image.fromarray(palette_indices).resize(size_wh, Image.Resampling.BILINEAR)
    heatmap.putpalette(_build_palette().tobytes(), "RGBA")
    return heatmap.convert("RGBA")


@cache
def _build_palette() -> NDArray[np.uint8]:
    """Interpolate `_COLOR_STOPS` to a (256, 4) RGBA palette."""
    channels = np.transpose(list(_COLOR_STOPS.values()))
    palette = np.column_stack([np.interp(np.arange(256), list(_COLOR_STOPS), channel) for channel in channels])
    return palette.astype(np.uint8)


def _normalize_density(people_per_percent: NDArray[np.float32] | float) -> NDArray[np.float32]:
    """Map people per 1% of the image area to a position in [0, 1] on the color scale."""
    clipped = np.clip(people_per_percent, _SCALE_MIN, _SCALE_MAX)
    return np.asarray(np.log(clipped / _SCALE_MIN) / math.log(_SCALE_MAX / _SCALE_MIN))


def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans without importing matplotlib. Pillow's default font covers only ASCII."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), font_size)


def _draw_legend(draw: ImageDraw.ImageDraw, bottom: int, font_size: int, caption: str) -> None:
    left, top, bar_width = font_size // 2, bottom - 5 * font_size, 15 * font_size
    draw.rectangle((0, top, max(bar_width + font_size, draw.textlength(caption)) + font_size, bottom), (0, 0, 0, 190))
    draw.text((left, top + 0.3 * font_size), caption, "white")
    draw.text((left, top + 1.6 * font_size), "people in 1% of the image", "silver")
    for x in range(bar_width):
        color = tuple(_build_palette()[255 * x // bar_width].tolist())
        draw.line((left + x, top + 3 * font_size, left + x, top + 3.6 * font_size), color)
    for tick in _LEGEND_TICKS:
        tick_x = left + bar_width * float(_normalize_density(tick))
        draw.text((tick_x, top + 3.8 * font_size), str(tick), "white", anchor="mt")
