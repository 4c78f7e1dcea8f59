"""Reading the index and the annotations of a density table."""

import random
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from headcount.errors import FormatError
from headcount.tables.density_table import ImageAnnotation, read_annotations, read_index


def test_annotations_match_the_stored_rows_in_any_order_and_with_repeats(table, tmp_path):
    directory = shutil.copytree(table, tmp_path / "table")
    part_path = min(directory.glob("*.parquet"))
    part = pq.read_table(part_path)
    rows = part.to_pylist()
    rows[0] |= {"roi": b"png", "roi_count": 1, "scene": "north"}
    rows[1] |= {"points_xy": [], "sigmas": [], "count": 0, "split": None}
    pq.write_table(part.from_pylist(rows, part.schema), part_path, row_group_size=2)
    expected = {row["uri"]: ImageAnnotation.from_columns(row) for row in pq.read_table(directory).to_pylist()}

    index = read_index(str(directory))
    assert [row.uri for row in index] == sorted(expected)
    requested_rows = random.Random(0).sample(index * 2, 2 * len(index))
    for row, annotation in zip(requested_rows, read_annotations(requested_rows), strict=True):
        for name in ImageAnnotation.__dataclass_fields__:
            np.testing.assert_array_equal(getattr(annotation, name), getattr(expected[row.uri], name), strict=True)
        assert (annotation.dataset, annotation.scene, annotation.split) == (row.dataset, row.scene, row.split)


def test_modified_part_is_detected(table, tmp_path):
    directory = shutil.copytree(table, tmp_path / "table")
    index, part_path = read_index(str(directory)), min(directory.glob("*.parquet"))
    pq.write_table(pq.read_table(part_path).slice(1), part_path)
    with pytest.raises(FormatError, match="modified while in use"):
        list(read_annotations(index))
    with pytest.raises(FormatError, match="expected 16 rows, found 15"):
        read_index(str(directory))
