"""What all label formats share, and predictions for CVAT and Label Studio."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image

from headcount import HeadcountError
from headcount.datasets.discovery import discover_dataset
from headcount.media.image_decoder import load_image
from support.factories import encode_image, read_rows, write_file, write_image
from support.label_files import LABEL_FILES, build_coco, build_cvat, build_label_studio, build_npy, read_points

HEADS = [(300, 200), (10.5, 20.25), (590, 390)]


@pytest.fixture
def directory(tmp_path):
    write_file(tmp_path / "images/a b.jpg", encode_image(Image.new("L", (600, 400)), "JPEG"))
    write_image(tmp_path / "images/other.jpg")
    write_file(tmp_path / "zones.json", "{}")
    return tmp_path


@pytest.mark.parametrize("format_name", LABEL_FILES)
@pytest.mark.parametrize(("heads", "use_boxes"), [([], False), (HEADS, False), (HEADS, True)])
def test_each_format_yields_the_same_heads(directory, format_name, heads, use_boxes):
    name, build_file = LABEL_FILES[format_name]
    content = build_file(heads, use_boxes, (600, 400))
    path = write_file(directory / name, "\ufeff" + content if isinstance(content, str) else content)
    is_named_export = format_name in ("csv", "makesense", "cvat", "label-studio", "labelme", "coco", "via", "voc")
    for source in (directory, path) if is_named_export else (directory,):
        np.testing.assert_allclose(*read_points(source), np.reshape(heads, (-1, 2)), atol=1e-3)
    entries, issues = discover_dataset(directory)
    expected_empty_issues = [("empty", "a b.jpg")] * (not heads and format_name in ("cvat", "coco", "via", "via-csv"))
    assert entries[0].dataset == ("images" if name.startswith("images/") else directory.name)
    assert [(issue.kind, issue.uri.split("/")[-1]) for issue in issues] == [
        *expected_empty_issues,
        ("unlabelled", "other.jpg"),
    ]


@pytest.mark.parametrize("format_name", LABEL_FILES)
def test_random_points_round_trip_under_each_exif_orientation(tmp_path, format_name):
    rng, (name, build_file) = np.random.default_rng(list(format_name.encode())), LABEL_FILES[format_name]
    for orientation in range(1, 9):
        size_wh, exif = rng.integers(20, 90, 2).tolist(), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = Image.new("RGB", size_wh[::-1] if orientation > 4 else size_wh)
        write_file(tmp_path / "images/a b.jpg", encode_image(stored, "JPEG", exif=exif))
        heads = rng.uniform(2, size_wh, (rng.integers(1, 6), 2)).round(3).tolist()
        write_file(tmp_path / name, build_file(heads, bool(rng.integers(2)), size_wh))
        np.testing.assert_allclose(*read_points(tmp_path), heads, atol=1e-3)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("display_mode", ["stored", "upright", "halved"])
def test_points_are_mapped_from_the_displayed_image_to_the_upright_image(tmp_path, orientation, display_mode):
    stored, exif = np.zeros((40, 60), np.uint8), Image.Exif()
    stored[8:12, 14:18], exif[ExifTags.Base.Orientation] = 255, orientation
    upright = load_image(
        write_file(tmp_path / "a b.jpg", encode_image(Image.fromarray(stored), "JPEG", exif=exif))
    ).to_gray()
    head = np.argwhere(upright > 128).mean(axis=0)[::-1] + 0.5
    point_xy, size_wh = {"stored": ((16, 10), (60, 40)), "upright": (head, (40, 60)), "halved": (head / 2, (20, 30))}[
        display_mode
    ]
    write_file(tmp_path / "a.xml", build_cvat([point_xy], False, size_wh))
    np.testing.assert_allclose(*read_points(tmp_path), [head])


@pytest.mark.parametrize(
    ("name", "text", "message_pattern"),
    [
        ("a.xml", build_cvat(HEADS, False, (600, 400))[:-9], "truncated, or not valid XML"),
        ("a.xml", build_cvat(HEADS, False, (600, 600)), "labels a 600×600 image, but the image is 600×400"),
        ("a.xml", build_cvat([(np.nan, 1)], False, (600, 400)), "'nan' is not a number"),
        ("a.xml", build_cvat([(30, 30)], True, (600, 400)).replace('ytl="25"', 'ytl="5"'), "full bodies"),
        (
            "a.xml",
            build_cvat([(9, 9)], True, (600, 400)).replace("<box", '<points label="head" points="9,9"/><box'),
            "twice",
        ),
        ("a.json", build_coco(HEADS, True, (600, 400)).replace('"bbox"', '"iscrowd": 1, "bbox"'), "a crowd region"),
        ("a.json", build_coco(HEADS, True, (600, 400)).replace('"bbox"', '"box"'), "lacks the field 'bbox'"),
        (
            "a.json",
            build_label_studio(HEADS, False, (600, 400)).replace('[{"result"', '[{"result": []}, {"result"'),
            "2 annot",
        ),
        ("a.json", '[{"image": "a b.jpg", "annotation_id": 1}]', "JSON-MIN"),
        ("a.csv", "image,x,y,w,h\na b.jpg,300,200,8,10", "a box's corner or its center"),
        ("a.csv", "image,x,y,class\na b.jpg,1,1,head\na b.jpg,2,2,car", "--label, from 'head' .1., 'car' .1."),
        ("a.csv", "image,x,y,Category ID\na b.jpg,1,1,1\na b.jpg,2,2,2", "2 classes"),
        ("a.csv", "image,x,y\na b.jpg,0.5,0.5\na b.jpg,0.2,0.9", "probably normalized"),
        ("a.xml", "<annotations>" + '<image name="a b.jpg"/>' * 5 + "</annotations>", "seems unfinished"),
        ("images/a b.txt", "0 0.5 0.5 0.1 0.1 0.93", "line 1: .*a prediction's confidence"),
        ("images/a b.txt", "0 300 200 8 10", "in fractions of the image's size"),
        ("images/a b.txt", "0 0.5 0.5 0.02 0.02\n0 0.5 0.5", "line 2: expected 5 values, not 3"),
        ("images/a b.txt", "0 0.1 0.1 0.2 0.1 0.2 0.2", "found a polygon"),
        ("images/a b.txt", "0 0.5 0.5 0.1 0.4", "full bodies"),
        ("images/a b.txt", "10 20\n30", "line 2: expected two numbers"),
        ("images/a b.txt", "1 10 20", "line 1: expected two numbers"),
        ("images/a b.json", '{"human_num": 2, "points": [[1, 2]]}', "human_num is 2"),
        ("images/a b.npy", build_npy(np.ones((4, 6)), False, None), r"expected an \(N, 2\) array"),
        ("images/a b.npy", build_npy([{}], False, None), "not a readable NumPy array"),
        ("a.csv", "picture,x,y\na b.jpg,1,1", "a.csv: expected a header with the columns image, x, y"),
    ],
)
def test_invalid_or_ambiguous_labels_raise_with_the_cause(directory, name, text, message_pattern):
    write_file(directory / name, text)
    with pytest.raises(HeadcountError, match=message_pattern):
        read_rows(directory)


@pytest.mark.parametrize(
    ("file", "label", "expected"),
    [
        ("cvat/images.xml", None, "3 classes"),
        ("cvat/images.xml", "label1", [[(2, 3)], []]),
        ("cvat/images.xml", "Label2", [[], [(1, 2), (3, 4), (5, 6)]]),
        ("cvat/video.xml", None, "the tracks of a video"),
        ("coco/person_keypoints_train.json", None, "a skeleton of 3 keypoints"),
        ("label_studio/data_keypoints.json", None, "4 classes"),
        ("label_studio/data_keypoints.json", "nose", [[(139.2, 68.366)]]),
        ("labelme/primitives.json", "heads", "no class 'heads'"),
        ("labelme/primitives.json", "rectangle", [[(82, 85), (466.5, 84)]]),
        ("labelme/primitives.json", "point", [[(345, 174)]]),
        ("labelme/primitives.json", "circle", [[(195, 84)]]),
        ("labelme/primitives.json", "octagon", "found a mask"),
    ],
)
def test_real_exports_yield_heads_or_raise(datasets, tmp_path, file, label, expected):
    shutil.copy(datasets / "formats" / file, tmp_path)
    for name, size_hw in {
        "img0": (8, 8),
        "img1": (10, 10),
        "a": (5, 10),
        "image1": (174, 216),
        "primitives": (450, 560),
    }.items():
        write_image(tmp_path / f"{name}.jpg", size_hw)
    if isinstance(expected, str):
        with pytest.raises(HeadcountError, match=expected):
            read_points(tmp_path, label)
    else:
        for actual, heads in zip(read_points(tmp_path, label), expected, strict=True):
            np.testing.assert_allclose(actual, np.reshape(heads, (-1, 2)), atol=1e-2)


def test_evaluate_accepts_a_repeated_label_option(headcount, directory):
    write_file(directory / "a.csv", "image,x,y,class\na b.jpg,1,1,head\na b.jpg,2,2,car\na b.jpg,2,2,car")
    assert headcount("evaluate", directory).matches_error("--label")
    head_bias, combined_bias = (
        headcount("evaluate", directory, *options, "--json").lines[0]["bias"]
        for options in (["--label", "head"], ["--label", "head", "--label", "car"])
    )
    assert head_bias - combined_bias == pytest.approx(2)


def test_predictions_are_read_as_labels_only_after_export(headcount, tmp_path, photo, counter):
    frames = tmp_path / "north gate"
    for name in ("1.jpg", "day/2 <é>.jpg"):
        write_file(frames / name, encode_image(photo, "JPEG", comment=name))
    for name in ("p.xml", "p.json"):
        assert headcount("prelabel", frames, frames / name).status == 0
    assert headcount("prelabel", frames, frames / "p.xml").matches_error("--overwrite")
    assert headcount("evaluate", frames).matches_error("only predictions")

    root, tasks = ElementTree.parse(frames / "p.xml").getroot(), json.loads((frames / "p.json").read_text())
    assert {points.get("source") for points in root.iter("points")} == {"auto"}
    assert [(image.get("id"), image.get("name")) for image in root.iter("image")] == [
        ("-1", "1.jpg"),
        ("-1", "day/2 <é>.jpg"),
    ]
    root.remove(root.find("meta"))
    from_cvat = read_points(write_file(frames / "done.xml", ElementTree.tostring(root)))
    submitted_tasks = [task | {"annotations": task["predictions"]} for task in tasks]
    np.testing.assert_allclose(
        read_points(write_file(frames / "done.json", json.dumps(submitted_tasks))), from_cvat, atol=0.01
    )
    assert [len(points) for points in from_cvat] == [round(counter.count(frames / "1.jpg").count)] * 2
