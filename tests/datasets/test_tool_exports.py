"""The peculiarities of each labelling tool's exports."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from headcount.datasets.discovery import discover_dataset
from headcount.datasets.head_estimation import KEYPOINT_NAMES
from headcount.errors import LabelError, SettingsError
from support.factories import encode_image, read_rows, write_file, write_image
from support.label_files import (
    LABEL_FILES,
    build_coco,
    build_cvat,
    build_label_studio,
    build_labelme,
    build_yolo,
    read_points,
)

HEADS, SIZE_WH = [(60, 50), (200, 120), (270, 200)], (320, 240)
LABEL_STUDIO_INFO = {"info": {"contributor": "Label Studio"}}


@pytest.fixture
def directory(tmp_path):
    write_image(tmp_path / "images/a b.jpg", SIZE_WH[::-1])
    return tmp_path


def write_coco(directory, heads=HEADS, use_boxes=True, **overrides):
    return write_file(
        directory / "result.json", json.dumps(json.loads(build_coco(heads, use_boxes, SIZE_WH)) | overrides)
    )


def list_issue_kinds(directory):
    return [issue.kind for issue in discover_dataset(directory)[1]]


@pytest.mark.parametrize("is_merged", [False, True])
def test_label_studio_coco_keypoints_are_separate_heads(directory, is_merged):
    heads = [(5 + 7 * index, 5 * index) for index in range(40)]
    keypoints = [value for head in heads for value in (*head, 2)]
    overrides = {
        "categories": [{"id": 1, "name": "default", "keypoints": ["head"]}],
        "annotations": [{"image_id": 7, "category_id": 1, "keypoints": keypoints}],
    }
    write_coco(directory, heads, use_boxes=False, **LABEL_STUDIO_INFO, **(overrides if is_merged else {}))
    np.testing.assert_array_equal(*read_points(directory), heads)


def test_label_studio_coco_export_that_kept_only_the_last_keypoint_is_refused(directory):
    write_coco(directory, HEADS[-1:], use_boxes=False, **LABEL_STUDIO_INFO)
    with pytest.raises(LabelError, match="keeps only an image's last one; export it as JSON"):
        read_points(directory)


@pytest.mark.parametrize("box", [[0, 0, 0, 0], [100, 100, 0, 0], [100, 100, 12, 0]])
def test_box_without_area_is_reported_and_not_counted(directory, box):
    annotations = json.loads(build_coco(HEADS, True, SIZE_WH))["annotations"]
    write_coco(directory, annotations=[*annotations, annotations[0] | {"bbox": box}])
    np.testing.assert_array_equal(*read_points(directory), HEADS)
    assert list_issue_kinds(directory) == ["degenerate"]


def test_boxes_are_points_if_none_has_an_area(directory):
    write_coco(directory, annotations=[{"image_id": 7, "category_id": 1, "bbox": [*head, 0, 0]} for head in HEADS])
    np.testing.assert_array_equal(*read_points(directory), HEADS)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("images/0a1b2c3d-a_b.jpg", {}),
        ("images\\0a1b2c3d__a b.jpg", {}),
        ("../../media/upload/1/12345678-a_b.jpg", LABEL_STUDIO_INFO),
    ],
)
def test_coco_names_with_an_upload_prefix_match_the_original_images(directory, name, overrides):
    write_coco(directory, images=[{"id": 7, "file_name": name}], **overrides)
    np.testing.assert_array_equal(*read_points(directory), HEADS)


def test_a_date_is_not_an_upload_prefix(directory):
    write_coco(directory, images=[{"id": 7, "file_name": "20270131-a b.jpg"}])
    with pytest.raises(LabelError, match="which is missing"):
        read_points(directory)


@pytest.mark.parametrize(
    "data", [{"img": "/data/upload/1/0a1b2c3d-frame_1.jpg"}, {"image": "/data/upload/1/frame_1.jpg"}]
)
def test_label_studio_upload_is_found_under_any_key_and_by_its_sanitized_name(tmp_path, data):
    write_image(tmp_path / "frame (1).jpg", SIZE_WH[::-1])
    task = json.loads(build_label_studio(HEADS, False, SIZE_WH))[0] | {"data": {"camera": "north", **data}}
    write_file(tmp_path / "export.json", json.dumps([task]))
    np.testing.assert_allclose(*read_points(tmp_path), HEADS)
    write_image(tmp_path / "frame [1].jpg")
    with pytest.raises(LabelError, match="could be"):
        read_points(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(("last_head", "overrides"), [((40, 200), LABEL_STUDIO_INFO), ((40, 300), {})])
def test_upright_points_are_not_rotated_again_if_the_stated_size_ignores_exif(
    directory, orientation, last_head, overrides
):
    exif, heads = Image.Exif(), [*HEADS[:2], last_head]
    exif[ExifTags.Base.Orientation] = orientation
    write_file(directory / "images/a b.jpg", encode_image(Image.new("L", SIZE_WH), "JPEG", exif=exif))
    write_coco(directory, heads, **overrides)
    np.testing.assert_array_equal(*read_points(directory), heads)


def test_cvat_frame_names_without_an_extension_are_matched(tmp_path):
    for index in (0, 1):
        write_image(tmp_path / f"images/frame_00000{index}.PNG", SIZE_WH[::-1])
        write_file(
            tmp_path / f"{index}.xml", build_cvat(HEADS, False, SIZE_WH).replace("a b.jpg", f"frame_00000{index}")
        )
    np.testing.assert_array_equal(read_points(tmp_path), [HEADS, HEADS])


@pytest.mark.parametrize(
    "meta",
    [
        "<task><subset>Test</subset></task>",
        "<job><subset>test night</subset></job>",
        "<project><tasks><task><id>1</id><subset>Train</subset></task>"
        "<task><id>2</id><subset>Test</subset></task></tasks></project>",
    ],
)
def test_cvat_subset_is_read_from_meta(directory, meta):
    text = build_cvat(HEADS, False, SIZE_WH).replace("<image", f'<meta>{meta}</meta><image task_id="2"')
    write_file(directory / "annotations.xml", text)
    assert [row["split"] for row in read_rows(directory)] == ["test"]


@pytest.mark.parametrize("format_name", ["labelme", "voc"])
def test_renumbered_pairs_are_matched_by_stem_and_reported(tmp_path, format_name):
    path, build_file = LABEL_FILES[format_name]
    for number in (1, 2, 3):
        write_image(tmp_path / f"{number}.jpg", SIZE_WH[::-1])
        text = build_file(HEADS[:number], True, SIZE_WH).replace("a b.jpg", f"{number - 1}.jpg")
        write_file(tmp_path / f"{number}.{path.split('.')[-1]}", text)
    assert [row["count"] for row in read_rows(tmp_path)] == [1, 2, 3]
    assert list_issue_kinds(tmp_path) == ["renamed"] * 3


def test_oriented_boxes_are_converted_to_their_centers(directory):
    corners_xy = np.add([(-1, -7), (7, -1), (1, 7), (-7, 1)], HEADS[0])
    shape = {"label": "head", "shape_type": "oriented_rectangle", "points": corners_xy.tolist()}
    document = json.loads(build_labelme([], False, SIZE_WH)) | {"shapes": [shape]}
    np.testing.assert_allclose(*read_points(write_file(directory / "a.json", json.dumps(document))), HEADS[:1])
    text = "0 " + " ".join(map(str, (corners_xy / SIZE_WH).ravel()))
    np.testing.assert_allclose(*read_points(write_file(directory / "labels/a b.txt", text)), HEADS[:1])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "names: [head, helmet, no]"),
        ("dataset.yml", "names:\n  2: no\n  1: Helmet\n  0: head"),
        ("labels/classes.txt", "head\r\nhelmet\r\nno\r\n"),
        ("obj.names", "head\nhelmet\nno"),
    ],
)
def test_several_yolo_classes_are_selected_by_name(directory, name, text):
    lines = build_yolo(HEADS, True, SIZE_WH).splitlines()
    write_file(directory / "labels/a b.txt", "\n".join(f"{index}{line[1:]}" for index, line in enumerate(lines)))
    write_file(directory / name, text)
    np.testing.assert_allclose(*read_points(directory, ["head", "helmet"]), HEADS[:2])
    np.testing.assert_allclose(*read_points(directory, "no"), HEADS[2:])
    with pytest.raises(SettingsError, match="no class 'hat'"):
        read_points(directory, ["head", "hat"])
    write_file(directory / "labels/a b.txt", "3 0.5 0.5 0.1 0.1")
    with pytest.raises(LabelError, match="the class 3 is not listed"):
        read_points(directory)


@pytest.mark.parametrize(("config", "depth"), [("", 3), ("names: [person]\nkpt_shape: [17, 2]", 2)])
def test_yolo_pose_gives_the_head_at_the_face_keypoints(directory, config, depth):
    keypoints = np.zeros((len(KEYPOINT_NAMES), 3))
    keypoints[1:3] = (0.45, 0.25, 2), (0.55, 0.25, 1)
    write_file(directory / "labels/a b.txt", "0 0.5 0.5 0.2 0.8 " + " ".join(map(str, keypoints[:, :depth].ravel())))
    np.testing.assert_allclose(*read_points(write_file(directory / "data.yaml", config)), [(160, 60)])


def test_via_attributes_are_classes_unless_one_is_named_like_a_class(directory):
    regions = {
        str(index): {"shape_attributes": {"name": "circle", "cx": x, "cy": y}, "region_attributes": {"what": value}}
        for index, ((x, y), value) in enumerate(zip(HEADS, ["head", {"head": True, "car": False}, "car"], strict=True))
    }
    write_file(directory / "via.json", json.dumps({"a": {"filename": "a b.jpg", "regions": regions}}))
    np.testing.assert_array_equal(*read_points(directory, "head"), HEADS[:2])
