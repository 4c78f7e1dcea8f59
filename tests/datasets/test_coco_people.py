"""Head estimates from COCO's person boxes and keypoints."""

import json
import pickle

import numpy as np
import pytest

from headcount.datasets.dataset import LabelledImages
from headcount.datasets.discovery import discover_dataset
from headcount.datasets.head_estimation import KEYPOINT_NAMES
from headcount.datasets.validation import build_density_row, compute_inputs_hash
from headcount.errors import LabelError
from headcount.media.roi import load_mask
from headcount.schemas.kernel import KernelConfig
from support.factories import read_rows, write_file, write_image, write_table

SIZE_HW = (200, 300)
LABEL_PATH = "annotations/person_keypoints_train2017.json"


def build_person(bbox, iscrowd=0, **keypoints_xy):
    keypoints = [(*keypoints_xy[name], 2) if name in keypoints_xy else (0, 0, 0) for name in KEYPOINT_NAMES]
    return {"bbox": bbox, "iscrowd": iscrowd, "keypoints": np.ravel(keypoints).tolist(), "segmentation": [[0, 0]]}


FACE = build_person([100, 20, 50, 128], nose=(120, 40), left_eye=(124, 36), left_shoulder=(140, 70))
CROWD = build_person([80, 10, 100, 100], iscrowd=1)


def build_document(people_by_image, keypoint_names=KEYPOINT_NAMES):
    return {
        "images": [
            {"id": index, "file_name": f"{index}.jpg", "height": SIZE_HW[0], "width": SIZE_HW[1]}
            for index in range(len(people_by_image))
        ],
        "annotations": [
            {"image_id": index, "category_id": 1, **person}
            for index, people in enumerate(people_by_image)
            for person in people
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": keypoint_names}],
    }


def write_coco(root, people_by_image, subset="train2017", size_hw=SIZE_HW):
    for index in range(len(people_by_image)):
        write_image(root / subset / f"{index}.jpg", size_hw)
    write_file(root / f"annotations/person_keypoints_{subset}.json", json.dumps(build_document(people_by_image)))
    for prefix in ("instances", "captions"):
        write_file(root / f"annotations/{prefix}_{subset}.json", "not read")
    return root


@pytest.mark.parametrize(
    ("person", "expected_heads", "is_ignored"),
    [
        pytest.param(FACE, [(122, 38, 5.6)], False, id="face"),
        pytest.param(build_person([100, 0, 50, 128], nose=(120, 5)), [(120, 5, 5.6)], False, id="face-at-top-edge"),
        pytest.param(
            build_person([100, 20, 50, 128], left_shoulder=(110, 60), right_shoulder=(140, 64)),
            [(125, 41, 8.8)],
            False,
            id="shoulders",
        ),
        pytest.param(build_person([100, 20, 20, 45]), [(110, 27, 20**0.5)], False, id="box"),
        pytest.param({"bbox": [100, 20, 40, 160]}, [(120, 34, 80**0.5)], False, id="large-box-without-keypoint-field"),
        pytest.param(build_person([100, 0, 50, 128], left_knee=(120, 90)), [], False, id="lower-body"),
        pytest.param(build_person([100, 0, 50, 128], left_shoulder=(110, 4)), [], True, id="truncated"),
        pytest.param(build_person([100, 20, 10, 27]), [], True, id="tiny"),
        pytest.param(build_person([100, 20, 50, 128]), [], True, id="large-box-without-keypoints"),
        pytest.param(build_person([100, 20, 20, 45], iscrowd=1), [], True, id="crowd"),
    ],
)
def test_person_yields_a_head_or_an_ignored_region(tmp_path, person, expected_heads, is_ignored):
    (row,) = read_rows(write_coco(tmp_path, [[person]]), kernel="fixed", sigma=1)
    heads = np.column_stack([row["points_xy"].reshape(-1, 2), row["sigmas"]])
    np.testing.assert_allclose(heads, np.reshape(expected_heads, (-1, 3)), rtol=1e-5)
    assert (row["dataset"], row["split"], row["roi"] is not None) == ("coco-people", "train", is_ignored)


@pytest.mark.parametrize("scale", [1, 2])
def test_roi_excludes_ignored_boxes_except_near_heads(tmp_path, scale):
    (row,) = read_rows(write_coco(tmp_path, [[FACE, CROWD]], size_hw=(200 * scale, 300 * scale)))
    roi = load_mask(row["roi"])[::scale, ::scale]
    assert (row["roi_count"], row["sigmas"][0]) == (1, pytest.approx(5.6 * scale))
    assert roi[38, [77, 78, 108, 113, 122, 131, 136, 181, 182]].tolist() == [1, 0, 0, 1, 1, 1, 0, 0, 1]
    assert roi[[7, 8, 111, 112], 90].tolist() == [1, 0, 0, 1]


def test_partial_download_yields_the_usable_images(tmp_path):
    write_coco(tmp_path, [[FACE], [], [build_person([0, 0, 300, 200], iscrowd=1)], [FACE], []])
    write_coco(tmp_path, [[FACE]], "val2017")
    write_file(tmp_path / "annotations/person_keypoints_val2014.json", "not read, because it has no images")
    for index in (3, 4):
        (tmp_path / f"train2017/{index}.jpg").unlink()
    images = LabelledImages.open(tmp_path)
    assert [(annotation.dataset, annotation.split, annotation.count) for annotation in images.load_annotations()] == [
        ("coco-people", "train", 1),
        ("coco-negatives", "train", 0),
        ("coco-people", "val", 1),
    ]
    (issue,) = images.issues
    assert "2 of 5 images are missing, such as 3.jpg" in issue.message
    assert read_rows(tmp_path / LABEL_PATH)[1]["uri"].endswith("train2017/1.jpg")
    assert [entry.split for entry in discover_dataset(tmp_path / LABEL_PATH)[0]] == ["train", "train"]


def test_estimates_survive_pickling_and_the_table(tmp_path):
    root = write_coco(tmp_path / "coco", [[FACE, CROWD]])
    (entry,) = pickle.loads(pickle.dumps(discover_dataset(root)[0]))
    row = build_density_row(entry, KernelConfig())[0]
    (annotation,) = LabelledImages.open(write_table(root, tmp_path / "table")).load_annotations()
    assert (annotation.roi, annotation.sigmas.tolist()) == (row["roi"], row["sigmas"].tolist())


def test_editing_a_person_changes_only_the_inputs_hash_of_its_image(tmp_path):
    def compute_hashes(people_by_image):
        write_file(tmp_path / LABEL_PATH, json.dumps(build_document(people_by_image)))
        return [compute_inputs_hash(entry, KernelConfig()) for entry in discover_dataset(tmp_path)[0]]

    write_coco(tmp_path, [[], []])
    before, after = compute_hashes([[FACE], [FACE]]), compute_hashes([[FACE], [FACE, CROWD]])
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        (json.dumps(build_document([[FACE]]))[:-9], "is truncated"),
        (json.dumps(build_document([[{"keypoints": FACE["keypoints"]}]])), "lacks the field 'bbox'"),
        (json.dumps(build_document([[FACE | {"keypoints": [1, 2, 2]}]])), "expected 51 keypoint values"),
        (json.dumps(build_document([[FACE | {"bbox": [1, 2, -3, 4]}]])), "non-negative width"),
        (json.dumps(build_document([[FACE | {"image_id": 9}]])), "image_id 9, which is not listed"),
    ],
)
def test_invalid_label_file_raises_with_the_cause(tmp_path, text, message_pattern):
    write_file(write_coco(tmp_path, [[]]) / LABEL_PATH, text)
    with pytest.raises(LabelError, match=f"{LABEL_PATH}.*{message_pattern}"):
        discover_dataset(tmp_path)


def test_export_with_reordered_body_keypoints_gets_the_same_estimates(tmp_path):
    people = [FACE, CROWD]
    reordered = [
        person | {"keypoints": np.reshape(person["keypoints"], (17, 3))[::-1].ravel().tolist()} for person in people
    ]
    names = [name.replace("_", "-").title() for name in reversed(KEYPOINT_NAMES)]
    write_image(tmp_path / "export/valid/0.jpg", SIZE_HW)
    write_file(tmp_path / "export/valid/_annotations.coco.json", json.dumps(build_document([reordered], names)))
    (row,), (expected,) = read_rows(tmp_path / "export"), read_rows(write_coco(tmp_path / "coco", [people]))
    assert (row["split"], row["roi"]) == ("val", expected["roi"])
    np.testing.assert_array_equal(row["density"], expected["density"])


def test_export_with_unnamed_keypoints_is_rejected(tmp_path):
    write_image(tmp_path / "0.jpg", SIZE_HW)
    write_file(tmp_path / "labels.json", json.dumps(build_document([[FACE]], list(range(17)))))
    with pytest.raises(LabelError, match="a skeleton of 17 keypoints, not named as COCO's"):
        discover_dataset(tmp_path)


def test_head_keypoints_in_the_official_layout_are_read_as_an_export(tmp_path):
    write_image(tmp_path / "train2017/0.jpg", SIZE_HW)
    write_file(tmp_path / LABEL_PATH, json.dumps(build_document([[{"keypoints": [5, 6, 2]}]], ["head"])))
    (row,) = read_rows(tmp_path)
    assert (row["dataset"], row["points_xy"].tolist()) == (tmp_path.name, [5, 6])
