"""In-process access to labelled images, from a density table or from a raw dataset."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from headcount import storage
from headcount.datasets.discovery import discover_dataset, select_entries
from headcount.datasets.image_loader import load_annotated_image
from headcount.datasets.types import ClassSelection, DatasetEntry, DatasetIssue, normalize_classes
from headcount.datasets.validation import build_density_row
from headcount.errors import SettingsError
from headcount.media.image_decoder import DecodedImage
from headcount.schemas.kernel import KernelConfig
from headcount.storage.prefetch import prefetch_map
from headcount.tables import density_table
from headcount.tables.density_table import DensityRowIndex, ImageAnnotation

logger = logging.getLogger(__name__)

LabelledImage = tuple[ImageAnnotation, DecodedImage]


@dataclass(frozen=True)
class LabelledImages:
    """A selection of labelled images. Iteration decodes one image at a time."""

    items: Sequence[DensityRowIndex | DatasetEntry]
    issues: Sequence[DatasetIssue] = ()  # For the entire source, regardless of the selection.

    @classmethod
    def open(cls, data: storage.Location, label: ClassSelection = None) -> Self:
        """List the images of a density table or of a raw dataset. `label` names the classes of the heads."""
        directory = storage.resolve_uri(data)
        items: Sequence[DensityRowIndex | DatasetEntry]
        if density_table.is_table(directory):
            items = density_table.read_index(directory)
            marker = density_table.read_marker(directory)
            if normalize_classes(label) not in (None, marker.get("scope", {}).get("label")):
                raise SettingsError(
                    f"{directory} is a density table, whose class was selected by preprocess; omit --label"
                )
            issues = [DatasetIssue(**fields) for fields in marker.get("problems", ())]
        else:
            items, issues = discover_dataset(data, label)
        return cls(items, [issue for issue in issues if issue.kind not in ("outside", "leak")])

    def filter_entries(self, **filters: str | None) -> Self:
        """Select by `dataset`, `scene` and `split`, as `select_entries` does."""
        return replace(self, items=select_entries(self.items, **filters))

    def select_split(self, split: str) -> Self:
        """Select the split named `split`, or every image for "all". Images without a split belong to "train"."""
        if split == "all":
            return self
        if split == "train" and any(item.split is None for item in self.items):
            return replace(self, items=[item for item in self.items if item.split in (None, "train")])
        return self.filter_entries(split=split)

    def select_test_split(self, split: str | None = None) -> Self:
        """Select `split`, or every image for "all". The default is "test", or every image if there are no splits."""
        if split == "all" or (split is None and not any(item.split for item in self.items)):
            return self
        return self.filter_entries(split=split or "test")

    def load_annotations(self) -> list[ImageAnnotation]:
        """Return each item's annotation, without Ray.

        A table's images are not read. A raw dataset's are decoded and validated, and the first invalid one raises.
        """
        rows, entries = self._partition_items()
        return [*density_table.read_annotations(rows), *prefetch_map(_load_entry_annotation, entries)]

    def log_issues(self) -> None:
        """Log one warning for each kind of issue."""
        first_messages = {issue.kind: issue.message for issue in reversed(self.issues)}
        for kind, count in Counter(issue.kind for issue in self.issues).items():
            logger.warning("%s%s", first_messages[kind], f" (and {count - 1:,} similar)" if count > 1 else "")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[LabelledImage]:
        rows, entries = self._partition_items()
        for annotation in density_table.read_annotations(rows):
            yield annotation, load_annotated_image(annotation)
        for entry in entries:
            row, image = build_density_row(entry, KernelConfig())
            yield ImageAnnotation.from_columns(row), image

    def _partition_items(self) -> tuple[list[DensityRowIndex], list[DatasetEntry]]:
        rows = [item for item in self.items if isinstance(item, DensityRowIndex)]
        return rows, [item for item in self.items if isinstance(item, DatasetEntry)]


def _load_entry_annotation(entry: DatasetEntry) -> ImageAnnotation:
    return ImageAnnotation.from_columns(build_density_row(entry, KernelConfig())[0])
