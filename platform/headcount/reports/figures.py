"""Plots and annotated photos, returned as encoded images."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from headcount.evaluation.results import ImageScore
from headcount.inference.heatmap import encode_jpeg

_HEAD_MARK_COLOR = "#ffe600"
_TRUE_COLOR = "#555555"
_MODEL_STYLES = (("#d95f02", "o"), ("#1f5fa8", "^"), ("#1b9e77", "D"), ("#7570b3", "v"), ("#e7298a", "P"))
_ERROR_COLOR_MAP = "bwr"
_PLOT_SIZE = (5, 3.75)


@dataclass(frozen=True)
class Panel:
    title: str
    pixels: NDArray[np.uint8] | NDArray[np.float32]  # An RGB image or a density map.


def render_gallery(rows: Sequence[Sequence[Panel]], image_format: str = "png") -> bytes:
    """Arrange images and density maps in a grid. All density maps use the same color scale."""
    aspect_ratio = np.clip(rows[0][0].pixels.shape[0] / rows[0][0].pixels.shape[1], 0.3, 1.5)
    figure = Figure((3.8 * len(rows[0]), (3.7 * aspect_ratio + 0.35) * len(rows)), layout="constrained")
    panels = [panel for row in rows for panel in row]
    max_density = max(float(np.quantile(panel.pixels, 0.999)) for panel in panels if panel.pixels.ndim == 2) or 1
    for axes, panel in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False).flat, panels, strict=True):
        axes.imshow(panel.pixels, cmap="inferno", vmin=0, vmax=max_density)
        axes.set_title(panel.title, parse_math=False)
        axes.set_axis_off()
    return _encode_figure(figure, image_format)


def plot_decile_means(scores_by_model: Mapping[str, Sequence[ImageScore]]) -> bytes:
    """Plot the mean true and predicted counts for each decile of the true count, as the MCNN paper does."""
    figure = Figure(_PLOT_SIZE, layout="constrained")
    axes = figure.subplots()
    true_counts = np.array([score.true for score in next(iter(scores_by_model.values()))])
    groups = np.array_split(true_counts.argsort(kind="stable"), min(10, len(true_counts)))
    numbers = np.arange(1, len(groups) + 1)
    lines = axes.plot(numbers, [true_counts[group].mean() for group in groups], "s--", color=_TRUE_COLOR)
    for scores, (color, marker) in zip(scores_by_model.values(), cycle(_MODEL_STYLES)):
        means = [np.mean([scores[index].predicted for index in group]) for group in groups]
        lines += axes.plot(numbers, means, color=color, marker=marker)
    axes.set(xlabel="group, by increasing true count", ylabel="mean count", xticks=numbers, ylim=0)
    _add_legend(axes, lines, ["ground truth", *scores_by_model])
    return _encode_figure(figure, "png")


def plot_true_vs_predicted(scores_by_model: Mapping[str, Sequence[ImageScore]]) -> bytes:
    figure = Figure(_PLOT_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color=_TRUE_COLOR, linewidth=1)
    handles = [
        axes.scatter([score.true for score in scores], [score.predicted for score in scores], 18, color, marker=marker)
        for scores, (color, marker) in zip(scores_by_model.values(), cycle(_MODEL_STYLES))
    ]
    axes.set(xlabel="true count", ylabel="predicted count", xlim=0, ylim=0)
    _add_legend(axes, handles, list(scores_by_model))
    return _encode_figure(figure, "png")


def render_head_marks(image: Image.Image, heads_xy: NDArray[np.float64]) -> bytes:
    """Return a JPEG of `image` with a two-color dot on each head, which is visible on any background."""
    marked = image.copy()
    draw, radius = ImageDraw.Draw(marked), 5 if len(heads_xy) < 100 else 4 if len(heads_xy) < 1000 else 3
    for center_xy in heads_xy.tolist():
        draw.circle(center_xy, radius, fill=_HEAD_MARK_COLOR, outline="black")
    return encode_jpeg(marked)


def render_error_map(image: Image.Image, errors: NDArray[np.float64], max_error: float) -> bytes:
    """Return a JPEG of a grid of `errors` over `image` in gray. The color scale ends at ±`max_error`."""
    colors = colormaps[_ERROR_COLOR_MAP](0.5 + errors / (2 * max_error), bytes=True)[..., :3]
    overlay = Image.fromarray(colors).resize(image.size, Image.Resampling.NEAREST)
    blended = Image.blend(image.convert("L").convert("RGB"), overlay, 0.55)
    cell_width, cell_height = image.width / errors.shape[1], image.height / errors.shape[0]
    draw, font = ImageDraw.Draw(blended), ImageFont.load_default(max(8, min(cell_width / 3.3, cell_height / 2)))
    for (row, column), error in np.ndenumerate(errors):
        if abs(error) >= 0.1 * max_error:
            center_xy = ((column + 0.5) * cell_width, (row + 0.5) * cell_height)
            text = f"{error:+.{0 if max_error >= 10 else 1 if max_error >= 1 else 2}f}"
            left, top, right, bottom = draw.textbbox(center_xy, text, font, "mm")
            draw.rounded_rectangle((left - 3, top - 3, right + 3, bottom + 3), 4, "white")
            draw.text(center_xy, text, "black", font, "mm")
    return encode_jpeg(blended)


def list_error_colors() -> list[str]:
    """Return the color scale of `render_error_map` for a legend, from undercounted to overcounted."""
    return [to_hex(color) for color in colormaps[_ERROR_COLOR_MAP](np.linspace(0, 1, 7))]


def _add_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    for text in axes.legend(handles, labels, frameon=False).get_texts():
        text.set_parse_math(False)  # A model's name may contain dollar signs.


def _encode_figure(figure: Figure, image_format: str) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=image_format, dpi=110)
    return stream.getvalue()
