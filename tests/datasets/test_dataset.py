"""LabelledImages and CrowdDataset, over a raw dataset and over its density table."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from headcount import CrowdDataset
from headcount.datasets.dataset import LabelledImages
from headcount.errors import ImageError, LabelError, SettingsError
from headcount.media.image_decoder import load_image
from support.factories import read_rows, write_file, write_image, write_shanghaitech, write_table, write_ucsd


def test_annotations_of_a_table_equal_those_of_its_dataset_without_reading_images(scenes, tmp_path):
    source = shutil.copytree(scenes, tmp_path / "scenes")
    table = write_table(source, tmp_path / "table")
    expected_annotations = LabelledImages.open(source).load_annotations()
    shutil.rmtree(source)
    annotations = LabelledImages.open(table).load_annotations()
    assert len(annotations) == 16
    for actual, expected in zip(annotations, expected_annotations, strict=True):
        assert (actual.sha256, actual.split, actual.count) == (expected.sha256, expected.split, expected.count)
        np.testing.assert_array_equal(actual.heads_xy, expected.heads_xy)
        np.testing.assert_array_equal(actual.sigmas, expected.sigmas)


def test_loading_annotations_names_a_corrupt_image(tmp_path):
    write_shanghaitech(tmp_path, [(5, 5)])
    write_file(tmp_path / "train_data/images/IMG_1.jpg", "corrupt")
    with pytest.raises(ImageError, match=r"IMG_1\.jpg"):
        LabelledImages.open(tmp_path).load_annotations()


@pytest.mark.parametrize("source_fixture", ["scenes", "table"])
def test_crowd_dataset_yields_the_image_points_and_density(request, scenes, source_fixture):
    source = request.getfixturevalue(source_fixture)
    assert [len(CrowdDataset(source, split)) for split in ("train", "test", "all")] == [12, 4, 16]
    rows = [row for row in read_rows(scenes) if row["split"] == "train"]
    for sample, row in zip(pickle.loads(pickle.dumps(CrowdDataset(source))), rows, strict=True):
        assert {tensor.dtype for tensor in sample.values()} == {torch.float32}
        np.testing.assert_allclose(sample["image"].permute(1, 2, 0), load_image(row["uri"]).rgb / 255, atol=1e-6)
        np.testing.assert_array_equal(sample["points_xy"], row["points_xy"].reshape(-1, 2))
        np.testing.assert_allclose(sample["density"], row["density"].reshape(1, 24, 32), atol=1e-5)
        assert sample["roi"].all()


def test_crowd_dataset_uses_the_stride_of_the_table_unless_overridden(scenes, tmp_path):
    table = write_table(scenes, tmp_path / "table", stride=8)
    for stride, expected_shape in ((None, (1, 1, 12, 16)), (14, (1, 1, 7, 10))):
        batch = next(iter(DataLoader(CrowdDataset(table, stride=stride))))
        assert batch["density"].shape == expected_shape
        assert batch["density"].sum().item() == pytest.approx(batch["points_xy"].shape[1])


def test_crowd_dataset_applies_the_region_of_interest(tmp_path):
    write_ucsd(tmp_path, {3: [(Image.new("RGB", (80, 60)), [(10, 20), (70, 20)])]})
    (sample,) = CrowdDataset(write_table(tmp_path, tmp_path / "table", kernel="fixed", sigma=1))
    assert sample["points_xy"].tolist() == [[10, 20]]
    assert (sample["density"].sum().item(), sample["roi"].mean().item()) == pytest.approx((1, 0.5))


def test_crowd_dataset_treats_images_without_a_split_as_train_and_logs_issues(tmp_path, caplog):
    for name in "abc":
        write_image(tmp_path / f"{name}.jpg")
    write_file(tmp_path / "labels.csv", "image,x,y\na.jpg,,")
    (sample,) = CrowdDataset(tmp_path)
    assert sample["points_xy"].shape == (0, 2)
    assert "b.jpg has no labels (and 1 similar)" in caplog.text
    with pytest.raises(SettingsError, match="no split 'test'"):
        CrowdDataset(tmp_path, "test")
    with pytest.raises(SettingsError, match="stride must be a positive integer"):
        CrowdDataset(tmp_path, stride=0)


def test_crowd_dataset_rejects_an_image_that_changed_after_preprocessing(tmp_path):
    write_shanghaitech(tmp_path / "data", [(5, 5)])
    dataset = CrowdDataset(write_table(tmp_path / "data", tmp_path / "table"))
    write_image(tmp_path / "data/train_data/images/IMG_1.jpg", (61, 80))
    with pytest.raises(LabelError, match="has changed since it was preprocessed"):
        dataset[0]
