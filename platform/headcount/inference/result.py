"""The result of counting one image."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.cameras.config import Camera
from headcount.media.image_decoder import DecodedImage, ImageSource, load_image
from headcount.schemas.flags import QualityFlag


class ZoneCount(NamedTuple):
    count: float  # type: ignore[assignment]
    per_m2: float | None  # None if the zone's area is not known.


@dataclass(frozen=True, eq=False)
class CountResult:
    count: float
    density: NDArray[np.float32] = field(repr=False)  # People in each cell; it sums to `count`.
    stride: int  # Pixels along the side of a cell.
    size_hw: tuple[int, int]
    captured_at: datetime | None
    interval: tuple[float, float] | None  # The lower and upper bounds; None if the model has not been calibrated.
    flags: tuple[QualityFlag, ...]  # Warnings that the count may be unreliable.
    zones: dict[str, ZoneCount]
    video_seconds: float | None  # From the video's first frame.
    camera: Camera = field(repr=False)
    # The path or the bytes, or a thumbnail, so that a list of results does not retain every image.
    background: ImageSource = field(repr=False)

    @cached_property
    def points_xy(self) -> NDArray[np.float64]:
        """Likely head positions in pixels, of shape (round(count), 2)."""
        from headcount.density.localization import localize_heads  # Slow to import.

        return localize_heads(self.density, self.size_hw, self.stride)

    def picture(self, image: ImageSource | DecodedImage | None = None) -> Image.Image:
        """Draw the heat map, the zones and a legend. Pass the counted array for a full-resolution background."""
        from headcount.inference.heatmap import render_overlay  # Slow to import.

        settings = self.camera.settings
        outlines = {
            f"{name}: {self.zones[name].count:.0f}": (np.array(zone.polygon_xy) / settings.frame_wh).tolist()
            for name, zone in settings.zones.items()
        }
        caption = f"Count: {self.count:,.0f}" + (
            " ({:,.0f} to {:,.0f})".format(*self.interval) if self.interval else ""
        )
        background = load_image(self.background if image is None else image)
        return render_overlay(background.rgb, self.density, outlines, ", ".join([caption, *self.flags]))

    def _repr_jpeg_(self) -> bytes:
        """Display the heat map in a notebook."""
        from headcount.inference.heatmap import encode_jpeg

        return encode_jpeg(self.picture())
