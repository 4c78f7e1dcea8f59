"""The layouts of public datasets, and the validation that all labels get."""

import shutil
from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.io import loadmat

from headcount.datasets.discovery import discover_dataset
from headcount.errors import LabelError
from support.factories import (
    build_structs,
    encode_image,
    read_rows,
    write_file,
    write_image,
    write_mat,
    write_shanghaitech,
    write_ucsd,
    write_worldexpo,
)
from support.label_files import build_mat_7_3

HEADS = [(10.0, 20.0), (30.5, 40.0), (70.0, 5.0)]
FRAME = Image.new("RGB", (80, 60))


def write_nwpu(root, heads):
    for number in ("0001", "0002"):
        write_image(root / f"images/{number}.jpg")
    write_file(root / "val.txt", "\ufeff0001 1 2\r\n\r\n")
    write_file(root / "test.txt", "0002 0 1\n")
    write_mat(root / "mats/0001.mat", annPoints=heads)


def write_jhu(root, heads):
    write_image(root / "val/images/0001.jpg")
    write_file(root / "val/gt/0001.txt", "".join(f"{x} {y} 4 4 1 0\r\n\r\n" for x, y in heads))


def write_mall(root, heads):
    write_image(root / "frames/seq_000801.jpg")
    write_mat(root / "mall_gt.mat", frame=build_structs("loc", [[(1, 1)]] * 800 + [heads]))
    write_mat(root / "perspective_roi.mat", roi={"mask": np.arange(80) < np.full((60, 1), 40)})


def write_ucf(root, heads, stem="7"):
    write_image(root / f"{stem}.jpg")
    write_mat(root / f"{stem}_ann.mat", annPoints=heads)


LAYOUTS = [
    (lambda root, heads: write_shanghaitech(root / "part_A_final", heads), "shanghaitech-a", "train", None),
    (
        lambda root, heads: write_shanghaitech(root / "part_B", heads, "test", label_directory="ground-truth"),
        "shanghaitech-b",
        "test",
        None,
    ),
    (write_ucf, "ucf-cc-50", None, None),
    (partial(write_ucf, stem="Test/img_0001"), "ucf-qnrf", "test", None),
    (write_nwpu, "nwpu-crowd", "val", None),
    (write_jhu, "jhu-crowd", "val", None),
    (write_mall, "mall", "test", None),
    (lambda root, heads: write_ucsd(root, {3: [(FRAME, heads)]}), "ucsd", "train", None),
    (lambda root, heads: write_worldexpo(root, "train", "100156", [(FRAME, heads)]), "worldexpo", "train", "100156"),
    (lambda root, heads: write_worldexpo(root, "test", "104207", [(FRAME, heads)]), "worldexpo", "test", "104207"),
]


@pytest.mark.parametrize("head_count", [0, 1, 2, 3])
@pytest.mark.parametrize(("write_layout", "dataset", "split", "scene"), LAYOUTS, ids=[layout[1] for layout in LAYOUTS])
def test_each_layout_yields_the_same_points(tmp_path, write_layout, dataset, split, scene, head_count):
    heads = np.reshape(HEADS[:head_count], (-1, 2))
    write_layout(tmp_path / "some [copy]", heads)
    (row,) = read_rows(tmp_path, kernel="fixed", sigma=1)
    assert (row["dataset"], row["split"], row["scene"], row["count"]) == (dataset, split, scene, head_count)
    np.testing.assert_allclose(row["points_xy"], heads.ravel())
    expected_roi_count = min(head_count, 2) if dataset in ("mall", "ucsd", "worldexpo") else None
    assert row["roi_count"] == expected_roi_count
    assert row["density"].sum() == pytest.approx(head_count if expected_roi_count is None else expected_roi_count)


def test_discovery_finds_sibling_datasets_and_accepts_a_glob(tmp_path):
    write_jhu(tmp_path / "one", HEADS)
    write_ucf(tmp_path / "two", HEADS)
    entries, issues = discover_dataset(tmp_path)
    assert ([entry.dataset for entry in entries], issues) == (["ucf-cc-50", "jhu-crowd"], [])
    assert discover_dataset(tmp_path / "t*") == (entries[:1], [])


def test_ucsd_trains_on_frames_601_to_1400(tmp_path):
    write_ucsd(tmp_path, {clip: [(Image.new("L", (8, 8)), [(1, 1)])] * 200 for clip in (2, 3, 6, 7)})
    assert [entry.split for entry in discover_dataset(str(tmp_path))[0]] == ["test"] * 200 + ["train"] * 400 + [
        "test"
    ] * 200


def test_worldexpo_perspective_map_sets_sigma(tmp_path):
    (row,) = read_rows(write_worldexpo(tmp_path, "train", "100156", [(FRAME, HEADS)]), kernel="perspective")
    np.testing.assert_allclose(row["sigmas"], [3, 4, 2.25])


def test_points_within_edge_tolerance_are_clipped_and_others_are_counted_as_outside(tmp_path):
    write_shanghaitech(tmp_path, [*HEADS, (80, 60), (-2, 62), (83, 5), (9, 4000)])
    (row,) = read_rows(tmp_path)
    assert (row["count"], row["points_outside"]) == (7, 2)
    assert row["points_xy"][-4:].tolist() == [80, 60, 0, 60]
    assert row["density"].sum() == pytest.approx(5)


def test_points_are_on_the_upright_image(tmp_path):
    write_shanghaitech(tmp_path, [(70, 10)])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_file(tmp_path / "train_data/images/IMG_1.jpg", encode_image(Image.new("RGB", (60, 80)), "JPEG", exif=exif))
    (row,) = read_rows(tmp_path, kernel="fixed", sigma=1)
    assert (row["width"], row["height"], row["density"].argmax()) == (80, 60, 2 * 20 + 17)


def test_unpaired_files_are_reported_and_unrelated_files_are_ignored(tmp_path):
    write_shanghaitech(tmp_path, HEADS)
    write_shanghaitech(tmp_path, HEADS, number=2).unlink()
    write_shanghaitech(tmp_path, HEADS, number=3)
    (tmp_path / "train_data/images/IMG_3.jpg").unlink()
    (tmp_path / "train_data/images/IMG_1.jpg").rename(tmp_path / "train_data/images/img_1.JPG")
    for name in ("ground_truth/IMG_1.h5", "ground_truth/._GT_IMG_1.mat", "images/Thumbs.db"):
        write_file(tmp_path / "train_data" / name, "unrelated")
    entries, issues = discover_dataset(str(tmp_path))
    assert len(entries) == 1
    assert [(issue.kind, issue.uri.split("/")[-1]) for issue in issues] == [
        ("unlabelled", "IMG_2.jpg"),
        ("orphan", "GT_IMG_3.mat"),
    ]


@pytest.mark.parametrize(
    ("variables", "message_pattern"),
    [
        ({"a": HEADS, "b": HEADS}, "expected one of the keys image_info.location, annPoints, .* but found a, b"),
        ({"image_info": HEADS}, "expected the key image_info.location"),
        ({"image_info": {"location": np.transpose(HEADS)}}, r"expected an \(N, 2\) array .* \(2, 3\)"),
        ({"image_info": {"location": "text"}}, "expected numbers"),
        ({"image_info": {"location": [(1, np.nan)]}}, "NaN"),
        ({"image_info": {"location": [(10, 150), (20, 30), (40, 190)]}}, "x and y are probably swapped"),
        ({"image_info": {"location": [(300, 150), (520, 30), (440, 190)]}}, "probably resized"),
        (None, "not a readable MATLAB file"),
    ],
)
def test_invalid_label_file_error_names_the_file_and_the_expected_content(tmp_path, variables, message_pattern):
    path = write_shanghaitech(tmp_path, HEADS, size_hw=(50, 200))
    write_mat(path, **variables) if variables else write_file(path, path.read_bytes()[:150])
    with pytest.raises(LabelError, match=f"GT_IMG_1.mat: .*{message_pattern}"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("write_layout", "name", "corrupt_file", "message_pattern"),
    [
        (
            write_jhu,
            "val/gt/0001.txt",
            lambda path: write_file(path, "1 2 3 4 1 0\n5 6\n"),
            "line 2: expected six numbers",
        ),
        (write_nwpu, "val.txt", lambda path: write_file(path, "first 1 2"), "an image's number"),
        (write_nwpu, "mats/0001.mat", lambda path: write_mat(path, boxes=HEADS), "expected the key annPoints"),
        (
            write_mall,
            "mall_gt.mat",
            lambda path: write_mat(path, frame=build_structs("loc", [HEADS] * 2)),
            r"frame\[800\].loc",
        ),
        (write_mall, "perspective_roi.mat", lambda path: write_mat(path, roi={"xi": 1}), "expected the key roi.mask"),
        (
            LAYOUTS[7][0],
            "vidf-cvpr/vidf1_33_003_frame_full.mat",
            lambda path: write_mat(path, frame={"loc": HEADS}),
            r"\(N, 3\)",
        ),
        (LAYOUTS[8][0], "train_label/100156/roi.mat", lambda path: write_mat(path, x=1), "maskVerticesXCoordinates"),
    ],
)
def test_each_reader_names_the_corrupt_file(tmp_path, write_layout, name, corrupt_file, message_pattern):
    write_layout(tmp_path, HEADS)
    corrupt_file(tmp_path / name)
    with pytest.raises(LabelError, match=f"{name}.*{message_pattern}"):
        read_rows(tmp_path)


@pytest.mark.parametrize("head_count", [0, 1, 2, 3])
def test_worldexpo_reads_matlab_7_3_files(tmp_path, head_count):
    write_worldexpo(tmp_path, "train", "100156", [(FRAME, HEADS[:head_count])])
    (expected,) = read_rows(tmp_path, kernel="perspective")
    for path in tmp_path.rglob("*.mat"):
        write_file(path, build_mat_7_3(**{name: value for name, value in loadmat(path).items() if name[0] != "_"}))
    (actual,) = read_rows(tmp_path, kernel="perspective")
    assert (actual["count"], actual["roi"]) == (head_count, expected["roi"])
    np.testing.assert_array_equal(actual["density"], expected["density"])


def test_mall_reads_a_matlab_7_3_cell_array(tmp_path):
    write_image(tmp_path / "frames/seq_000002.jpg")
    write_file(tmp_path / "mall_gt.mat", build_mat_7_3(frame=[{"loc": [(1, 1)]}, {"loc": HEADS}]))
    write_file(tmp_path / "perspective_roi.mat", build_mat_7_3(roi={"mask": np.ones((60, 80))}))
    np.testing.assert_array_equal(read_rows(tmp_path)[0]["points_xy"], np.ravel(HEADS))


@pytest.mark.parametrize(
    ("frame_directory", "label_directory"),
    [("ucsdpeds/vidf", "ucsdpeds/vidf-cvpr"), ("vidf/ucsdpeds", "gt"), ("ucsdpeds_vidf/video/vidf", "gt/vidf")],
)
def test_ucsd_is_found_in_any_arrangement_of_its_directories(tmp_path, frame_directory, label_directory):
    source = write_ucsd(tmp_path / "source", {3: [(FRAME, HEADS)]})
    shutil.copytree(source / "ucsdpeds/vidf", tmp_path / "data" / frame_directory)
    shutil.copytree(source / "vidf-cvpr", tmp_path / "data" / label_directory)
    write_image(tmp_path / "data/segm/vidf1_33_003.segm/vidf1_33_003_f001.png")
    (row,) = read_rows(tmp_path / "data")
    assert (row["dataset"], row["split"], row["count"], row["roi_count"]) == ("ucsd", "train", 3, 2)


@pytest.mark.parametrize(("offset", "value"), [(176, 200), (176, 14), (145, 8), (163, 127)])
def test_corrupt_matlab_tags_raise_instead_of_crashing_the_process(tmp_path, offset, value):
    write_image(tmp_path / "a.jpg")
    data = bytearray(write_mat(tmp_path / "a.mat", loc=HEADS).read_bytes())
    data[offset] = value  # The data type, the complex flag, or the high byte of a dimension.
    write_file(tmp_path / "a.mat", bytes(data))
    with pytest.raises(LabelError, match="not a readable MATLAB file"):
        read_rows(tmp_path)
