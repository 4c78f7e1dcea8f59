"""Pairing per-image label files, inferring splits from paths, and excluding copies."""

import shutil

import numpy as np
import pytest

from headcount.datasets.discovery import discover_dataset
from headcount.errors import LabelError
from support.factories import read_rows, write_file, write_image, write_mat, write_shanghaitech
from support.label_files import LABEL_FILES, build_csv, build_point_text, build_voc, build_yolo

HEADS, SIZE_WH = [(10, 20), (30.5, 40), (70, 5)], (80, 60)
POINT_TEXT = build_point_text(HEADS, False, SIZE_WH)


def list_splits(source):
    return [(entry.dataset, entry.split) for entry in discover_dataset(source)[0]]


@pytest.mark.parametrize("format_name", ["csv", "coco", "createml", "voc", "yolo", "labelme", "via", "npy"])
def test_split_directories_form_one_dataset(tmp_path, format_name):
    name, build_file = LABEL_FILES[format_name]
    for split in ("train", "valid", "test"):
        write_image(tmp_path / "site" / split / "images/a b.jpg")
        write_file(tmp_path / "site" / split / name, build_file(HEADS, True, SIZE_WH))
    write_image(tmp_path / "site/test/images/@eaDir/a b.jpg/SYNOPHOTO_THUMB_S.jpg")
    write_file(tmp_path / "site/README.roboflow.txt", "Exported on 31 January 2027")
    assert list_splits(tmp_path / "site") == [("site", "test"), ("site", "train"), ("site", "val")]
    assert discover_dataset(tmp_path / "site")[1] == []


def test_the_source_directory_and_a_camera_named_train_imply_no_split(tmp_path):
    for camera in ("bus", "train"):
        write_image(tmp_path / "test" / camera / "a.jpg")
        write_file(tmp_path / "test" / camera / "a.txt", POINT_TEXT)
    assert [split for _, split in list_splits(tmp_path / "test")] == [None, None]


@pytest.mark.parametrize(
    ("image_path", "label_path", "variable"),
    [
        ("test/scene01/img01.jpg", "test/scene01/img01.txt", None),
        ("images/test/a.png", "labels/test/A.txt", None),
        ("test/images/a.jpg", "test/gt/a.txt", None),
        ("test/frame/a.jpg", "test/ground_truth/a.mat", "loc"),
        ("test_data/images/IMG_1.jpg", "test_data/ground_truth/GT_IMG_1.mat", "annPoints"),
        ("Test set/a.jpg", "Test set/a_ann.mat", "annotation"),
    ],
)
def test_point_files_are_paired_with_their_images(tmp_path, image_path, label_path, variable):
    write_image(tmp_path / "site" / image_path)
    path = tmp_path / "site" / label_path
    write_mat(path, **{variable: HEADS}) if variable else write_file(path, POINT_TEXT)
    (row,) = read_rows(tmp_path)
    assert (row["dataset"], row["split"]) == ("site", "test")
    np.testing.assert_array_equal(row["points_xy"], np.ravel(HEADS))


@pytest.mark.parametrize(
    "text", ["3\n" + POINT_TEXT, "X;Y\n10;20\n30,5;40\n70;5", POINT_TEXT.replace(" ", ", "), "# x y\n\n" + POINT_TEXT]
)
def test_point_text_dialects_yield_the_same_heads(tmp_path, text):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", text)
    np.testing.assert_array_equal(read_rows(tmp_path)[0]["points_xy"], np.ravel(HEADS))


def test_labels_are_never_paired_with_the_image_of_another_scene(tmp_path):
    for name in ("north/a", "south/a", "south/b"):
        write_file(tmp_path / f"{name}.txt", POINT_TEXT)
    for name in ("north/a", "north/b", "south/a"):
        write_image(tmp_path / f"{name}.jpg")
    entries, issues = discover_dataset(tmp_path)
    assert [entry.label_uri for entry in entries] == [f"{tmp_path}/north/a.txt", f"{tmp_path}/south/a.txt"]
    assert [(issue.kind, issue.uri) for issue in issues] == [
        ("orphan", f"{tmp_path}/south/b.txt"),
        ("unlabelled", f"{tmp_path}/north/b.jpg"),
    ]
    write_image(tmp_path / "north/a.png")
    with pytest.raises(LabelError, match="could label"):
        discover_dataset(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/test.txt": "b c\n"},
        {
            "train.txt": "data/images/day/a.jpg\n",
            "val.txt": "./images/day/a.jpg",
            "test.txt": "C:\\images\\night\\b c.jpg",
        },
        {"site_train.list": "images/day/a.jpg labels/day/a.txt\n", "test.list": "night/b c.jpg night/b c.txt\n"},
        {"data.yaml": "train: ../images/day\nval: images/day\ntest: [./images/night/]\nnames: [head]"},
    ],
)
def test_splits_are_read_from_lists_of_images(tmp_path, files):
    for name in ("day/a", "night/b c"):
        write_image(tmp_path / f"images/{name}.jpg")
        write_file(tmp_path / f"labels/{name}.txt", build_yolo(HEADS, True, SIZE_WH))
    for name, text in files.items():
        write_file(tmp_path / name, text)
    assert [split for _, split in list_splits(tmp_path)] == ["train", "test"]


def test_a_conversion_of_the_same_labels_is_ignored_and_a_different_one_is_refused(tmp_path):
    write_image(tmp_path / "a b.jpg")
    write_file(tmp_path / "labels.csv", build_csv(HEADS, True, SIZE_WH))
    write_file(tmp_path / "a b.xml", build_voc(HEADS, True, SIZE_WH))
    assert [entry.label_uri for entry in discover_dataset(tmp_path)[0]] == [f"{tmp_path}/labels.csv"]
    write_file(tmp_path / "a b.xml", build_voc(HEADS[:2], True, SIZE_WH))
    with pytest.raises(LabelError, match="labelled in both"):
        discover_dataset(tmp_path)


def test_a_copy_of_a_dataset_is_excluded_and_reported(tmp_path):
    write_shanghaitech(tmp_path / "part_A", HEADS, "test")
    shutil.copytree(tmp_path / "part_A", tmp_path / "backup/part_A")
    entries, issues = discover_dataset(tmp_path)
    assert [entry.image.uri for entry in entries] == [f"{tmp_path}/part_A/test_data/images/IMG_1.jpg"]
    assert [(issue.kind, issue.uri) for issue in issues] == [
        ("duplicate", f"{tmp_path}/backup/part_A/test_data/images/IMG_1.jpg")
    ]
    write_mat(tmp_path / "backup/part_A/test_data/ground_truth/GT_IMG_1.mat", annPoints=HEADS[:2])
    with pytest.raises(LabelError, match="but their labels differ"):
        discover_dataset(tmp_path)


def test_a_renamed_copy_is_excluded_unless_its_labels_or_split_differ(tmp_path):
    data = write_image(tmp_path / "a.jpg").read_bytes()
    for name in ("renamed", "relabelled", "tested"):
        write_file(tmp_path / f"{name}.jpg", data)
    rows = "a.jpg,5,5,train\nrenamed.jpg,5,5,train\nrelabelled.jpg,6,6,train\ntested.jpg,5,5,test"
    write_file(tmp_path / "labels.csv", f"image,x,y,split\n{rows}")
    assert [row["uri"].split("/")[-1] for row in read_rows(tmp_path)] == ["a.jpg", "relabelled.jpg", "tested.jpg"]


def test_a_csv_file_for_one_image_is_read_by_its_header(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.csv", "North gate\nid;Y;X\n1;20;10\n2;40;30,5\n3;5;70\nTotal;3")
    np.testing.assert_array_equal(read_rows(tmp_path)[0]["points_xy"], np.ravel(HEADS))


def test_a_yolo_image_whose_split_is_unknown_is_refused(tmp_path):
    write_image(tmp_path / "images/night/a.jpg")
    write_file(tmp_path / "labels/night/a.txt", "")
    write_file(tmp_path / "data.yaml", "train: images/day\ntest: images/nihgt\nnames: [head]")
    with pytest.raises(LabelError, match="so its split is unknown"):
        discover_dataset(tmp_path)
    write_file(tmp_path / "data.yaml", "train: /content/images/day\ntest: C:\\data\\Images\\Night\nnames: [head]")
    assert [split for _, split in list_splits(tmp_path)] == ["test"]


def write_yolo_images(directory, names):
    for name in names:
        write_image(directory / f"images/{name}.jpg")
        write_file(directory / f"labels/{name}.txt", build_yolo(HEADS, True, SIZE_WH))


def test_the_yaml_file_that_is_passed_takes_precedence_over_the_others(tmp_path):
    write_yolo_images(tmp_path, ("day/a", "night/b"))
    write_file(tmp_path / "fold1.yaml", "train: images/day\ntest: images/night\nnames: [head]")
    write_file(tmp_path / "fold2.yaml", "train: images/night\ntest: images/day\nnames: [head]")
    assert [split for _, split in list_splits(tmp_path / "fold2.yaml")] == ["test", "train"]
    with pytest.raises(LabelError, match=r"fold1\.yaml and .*fold2\.yaml describe the dataset differently"):
        discover_dataset(tmp_path)


@pytest.mark.parametrize("prefix", ["autosplit_", "splits/", "/content/site/fold1_"])
def test_splits_are_read_from_the_lists_that_a_yaml_file_names(tmp_path, prefix):
    write_yolo_images(tmp_path, "ab")
    write_file(tmp_path / "data.yaml", f"train: {prefix}train.txt\ntest: {prefix}test.txt\nnames: [head]")
    local_prefix = prefix.removeprefix("/content/site/")
    write_file(tmp_path / f"{local_prefix}train.txt", "./images/a.jpg\n")
    with pytest.raises(LabelError, match=r"test\.txt, which is missing"):
        discover_dataset(tmp_path)
    write_file(tmp_path / f"{local_prefix}test.txt", "../images/b.jpg\n")
    assert [split for _, split in list_splits(tmp_path)] == ["train", "test"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a b.txt", "3 people at the north gate"),
        ("a b.txt", "2027-01-08 12:00:00 gate exposure 30"),
        ("a b.json", '["night", "rain"]'),
    ],
)
def test_a_metadata_file_beside_a_labelled_image_is_ignored(tmp_path, name, text):
    write_image(tmp_path / "a b.jpg")
    write_file(tmp_path / "labels.csv", build_csv(HEADS, False, SIZE_WH))
    write_file(tmp_path / name, text)
    assert [entry.label_uri for entry in discover_dataset(tmp_path)[0]] == [f"{tmp_path}/labels.csv"]


def test_tall_boxes_on_square_images_are_attributed_to_stretching(tmp_path):
    write_image(tmp_path / "a.jpg", (64, 64))
    write_file(tmp_path / "a.txt", "0 0.5 0.5 0.05 0.107")  # A head's box, after 1920×1080 is stretched to a square.
    with pytest.raises(LabelError, match="or the images were stretched to a square"):
        discover_dataset(tmp_path)
