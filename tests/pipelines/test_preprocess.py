"""Incremental preprocessing, in one process."""

import os
import shutil

from headcount.datasets.discovery import discover_dataset
from headcount.datasets.validation import compute_inputs_hash
from headcount.pipelines.preprocess_worker import try_build_row
from headcount.schemas.kernel import KernelConfig
from headcount.tables import density_writer
from headcount.tables.density_table import read_index, read_marker
from support.factories import (
    build_structs,
    write_file,
    write_mat,
    write_shanghaitech,
    write_ucsd,
)


def test_preprocess_processes_only_changed_entries(headcount, scenes, tmp_path, monkeypatch):
    dataset, output = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "out"

    def preprocess_and_verify():
        summary = headcount("preprocess", dataset, output, "--json").lines[0]
        rows = [try_build_row(KernelConfig(), entry) for entry in discover_dataset(dataset)[0]]
        expected = sorted((row["uri"], row["count"]) for row in rows if isinstance(row, dict))
        assert [(row.uri, row.count) for row in read_index(str(output))] == expected
        return summary["succeeded"], summary["failed"], summary["unchanged"]

    assert [preprocess_and_verify() for _ in range(2)] == [(16, 0, 0), (0, 0, 16)]
    write_mat(dataset / "train_data/ground_truth/GT_IMG_1.mat", image_info=build_structs("location", [[(1, 1)]]))
    write_file(dataset / "train_data/images/IMG_2.jpg", b"")
    (dataset / "train_data/images/IMG_3.jpg").unlink()
    write_shanghaitech(dataset, [(2, 2)], number=13)
    monkeypatch.setattr(density_writer, "_MIN_PART_COUNT", 2)
    assert [preprocess_and_verify() for _ in range(2)] == [(2, 1, 13), (0, 0, 16)]
    (merged_part,) = output.glob("*.parquet")

    shutil.copy(merged_part, output / "density-000000-0.parquet")  # Simulate a kill during compaction.
    marker = read_marker(str(output))
    density_writer.write_marker(str(output), KernelConfig(), None, scope=marker["scope"], faults=marker["faults"])
    assert headcount("evaluate", output).matches_error("incomplete")
    assert preprocess_and_verify() == (0, 0, 16)
    assert headcount("preprocess", scenes, output).matches_error("other data", "--overwrite")
    assert preprocess_and_verify() == (0, 0, 16)


def test_modified_roi_file_changes_the_inputs_hash(tmp_path, photo):
    write_ucsd(tmp_path, {3: [(photo, [(5, 5)])]})
    original_hash = compute_inputs_hash(discover_dataset(tmp_path)[0][0], KernelConfig())
    os.utime(tmp_path / "vidf-cvpr/vidf1_33_roi_mainwalkway.mat", (0, 0))
    assert compute_inputs_hash(discover_dataset(tmp_path)[0][0], KernelConfig()) != original_hash
