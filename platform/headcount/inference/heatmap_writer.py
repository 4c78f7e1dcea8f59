"""Writes heat maps to a directory tree that mirrors the source images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount import storage
from headcount.inference.result import CountResult
from headcount.media.discovery import HEATMAP_SUFFIX
from headcount.media.image_decoder import DecodedImage


@dataclass(frozen=True)
class HeatmapWriter:
    output_directory: str
    source_prefix: str  # Removed from each image URI to get its path relative to `output_directory`.
    show_faces: bool = False

    @classmethod
    def from_sources(cls, output_directory: str, sources: Sequence[str], *, show_faces: bool = False) -> Self:
        """Create a writer for the images in `sources`. All locations must be absolute."""
        literal_prefixes = [
            f"{source}/" if storage.is_directory(source) else re.split(r"[*?\[]", source)[0] for source in sources
        ]
        common_prefix = commonprefix(literal_prefixes)  # noqa: RUF071 (truncated to whole path components below)
        # The last common directory stays in the output path, so that runs on different cameras do not collide.
        return cls(output_directory, common_prefix.rsplit("/", 2)[0], show_faces)

    def write_heatmap(self, uri: str, result: CountResult, image: DecodedImage) -> None:
        from headcount.inference.heatmap import encode_jpeg  # Deferred: importing scipy is slow.

        overlay = render_heatmap(result, image.rgb, show_faces=self.show_faces)
        # Percent-encode leading dots (an archive member may be named ../x) and colons (some file systems reject them).
        path = re.sub(r"(?<=/)\.|[%:]", lambda match: f"%{ord(match[0]):02X}", uri.removeprefix(self.source_prefix))
        storage.write_bytes(f"{self.output_directory}/{path.lstrip('/')}{HEATMAP_SUFFIX}", encode_jpeg(overlay))


def render_heatmap(result: CountResult, rgb: NDArray[np.uint8], *, show_faces: bool) -> Image.Image:
    """Draw a heat map that is to be stored or sent. Unless `show_faces` is set, the image under it is blurred."""
    from headcount.inference.heatmap import blur_background  # Deferred: importing scipy is slow.

    return result.picture(rgb if show_faces else blur_background(rgb))
