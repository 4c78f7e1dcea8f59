"""A PyTorch dataset over labelled images. No other module of this package imports torch."""

from typing import TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

from headcount import storage
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.image_loader import load_annotated_image
from headcount.datasets.types import ClassSelection, DatasetEntry
from headcount.datasets.validation import build_density_row
from headcount.density.maps import render_density, sample_grid
from headcount.errors import SettingsError
from headcount.media.roi import compute_cell_coverage, load_mask
from headcount.schemas.kernel import KernelConfig
from headcount.tables import density_table
from headcount.tables.density_table import ImageAnnotation


class CrowdSample(TypedDict):
    image: torch.Tensor  # float32 RGB from 0 to 1, (3, H, W).
    points_xy: torch.Tensor  # float32, (N, 2): the heads inside the image and its region of interest.
    density: torch.Tensor  # float32, (1, ceil(H / stride), ceil(W / stride)): people per cell, times `roi`.
    roi: torch.Tensor  # float32, shaped like `density`: the fraction of each cell inside the region of interest.


class CrowdDataset(Dataset[CrowdSample]):
    """The images of a density table or of a raw dataset, each decoded when it is indexed.

    `split` is a split's name or "all". Data without splits is entirely "train". `dataset`, `scene` and `label` select
    as the command-line flags do. `stride` defaults to the table's, or to 4 for a raw dataset.
    """

    def __init__(
        self,
        data: storage.Location,
        split: str = "train",
        *,
        dataset: str | None = None,
        scene: str | None = None,
        label: ClassSelection = None,
        stride: int | None = None,
    ) -> None:
        if stride is not None and (not isinstance(stride, int) or stride < 1):
            raise SettingsError(f"stride must be a positive integer, not {stride!r}")
        images = LabelledImages.open(data, label).filter_entries(dataset=dataset, scene=scene).select_split(split)
        images.log_issues()
        self._items: list[ImageAnnotation | DatasetEntry]
        if density_table.is_table(directory := storage.resolve_uri(data)):
            self._items = list(images.load_annotations())
            self.stride: int = stride or density_table.read_marker(directory)["stride"]
        else:
            self._items = [item for item in images.items if isinstance(item, DatasetEntry)]
            self.stride = stride or KernelConfig().stride

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> CrowdSample:
        item = self._items[index]
        if isinstance(item, DatasetEntry):
            row, image = build_density_row(item, KernelConfig())
            annotation = ImageAnnotation.from_columns(row)
        else:
            annotation, image = item, load_annotated_image(item)
        points_xy = annotation.heads_xy
        density = render_density(points_xy, annotation.sigmas, annotation.size_hw, self.stride)
        coverage = np.ones_like(density)
        if annotation.roi is not None:
            mask = load_mask(annotation.roi)
            coverage = compute_cell_coverage(mask, annotation.size_hw, self.stride)
            points_xy = points_xy[sample_grid(mask, points_xy) > 0]
        return CrowdSample(
            image=torch.from_numpy(image.rgb.transpose(2, 0, 1).astype(np.float32, order="C")).div_(255),
            points_xy=torch.tensor(points_xy, dtype=torch.float32),
            density=torch.from_numpy(density * coverage)[None],
            roi=torch.tensor(coverage)[None],
        )
