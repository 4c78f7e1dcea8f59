"""The check of labels against their images, with simulated density maps and with the default model."""

from dataclasses import replace

import numpy as np
import pytest

from headcount.datasets.dataset import LabelledImages
from headcount.density.maps import density_map, select_heads_inside
from headcount.errors import LabelError
from headcount.evaluation.label_check import diagnose_labels, validate_labels
from headcount.tables.density_table import ImageAnnotation
from support.factories import write_file, write_image

SIZE_HW, SIZE_WH = (240, 320), (320, 240)
HEADS = np.random.default_rng(0).uniform(0, SIZE_WH, (10, 25, 2))


def build_annotations(labels, group="gate", split=None):
    return [
        ImageAnnotation(
            f"{group}/{index:05}.jpg",
            sha256=str(index),
            group=group,
            size_hw=SIZE_HW,
            count=len(points_xy),
            heads_xy=select_heads_inside(points_xy, SIZE_HW),
            sigmas=np.empty(0),
            roi=None,
            split=split,
        )
        for index, points_xy in enumerate(labels)
    ]


def simulate_model(detections=HEADS, sigma=3, stride=4):
    """Return a model that misses a fifth of `detections`, and is about a pixel off."""

    def predict_density(item):
        points_xy = detections[int(item.sha256) % len(detections)]
        points_xy = points_xy + np.random.default_rng(int(item.sha256)).normal(0, 1, points_xy.shape)
        return density_map(points_xy[len(points_xy) // 5 :], SIZE_HW, "fixed", sigma, stride)

    return predict_density


@pytest.mark.parametrize(
    ("labels", "expected_cause"),
    [
        (HEADS / 2, "another image size, about 160×120 and not 320×240"),
        (HEADS * (1, 0.8), "another image size"),
        (HEADS * 1.25, "another image size"),
        (HEADS / SIZE_WH * 100, "percent"),
        (HEADS / SIZE_WH, "fractions"),
        (HEADS * (1, -1) + (0, 240), "y is measured from the bottom"),
        ([*HEADS[:5], *(HEADS[5:] * (1, -1) + (0, 240))], "y is measured from the bottom"),
        (HEADS * (-1, 1) + (320, 0), "x is measured from the right"),
        (SIZE_WH - HEADS, "rotated by 180°"),
        (HEADS[..., ::-1], "x and y are swapped"),
        (np.roll(HEADS, 1, axis=0), "renamed or reordered"),
        (HEADS[::-1], "renamed or reordered"),
        (np.hstack([HEADS, HEADS]), "labelled twice"),
        (np.hstack([HEADS, HEADS + 1]), "labelled twice"),
        (HEADS[[0] * 10], "gate/00000.jpg, were duplicated onto the other frames"),
    ],
)
def test_wrong_labels_are_refused_with_their_cause(labels, expected_cause):
    assert expected_cause in diagnose_labels(build_annotations(labels), simulate_model())


def test_the_first_frames_labels_duplicated_onto_a_long_sequence_are_refused():
    detections = np.random.default_rng(1).uniform(0, SIZE_WH, (100, 25, 2))
    message = diagnose_labels(build_annotations(detections[[0] * 100]), simulate_model(detections))
    assert "gate/00000.jpg, were duplicated" in message


@pytest.mark.parametrize(("sigma", "stride"), [(0.5, 4), (6, 8), (2, 1)])
def test_the_result_does_not_depend_on_the_sharpness_or_stride_of_the_model(sigma, stride):
    predict_density = simulate_model(sigma=sigma, stride=stride)
    assert diagnose_labels(build_annotations(HEADS), predict_density) is None
    assert "from the right" in diagnose_labels(build_annotations(HEADS * (-1, 1) + (320, 0)), predict_density)


@pytest.mark.parametrize("labels", [HEADS, HEADS[[0] * 10]], ids=["moving", "seated"])
@pytest.mark.parametrize("detection_shape", [(10, 30, 2), (1, 30, 2), (1, 0, 2)], ids=["noise", "static", "nothing"])
def test_right_labels_of_a_scene_that_the_model_misreads_are_accepted(labels, detection_shape):
    detections = np.random.default_rng(1).uniform(0, SIZE_WH, detection_shape)
    assert diagnose_labels(build_annotations(labels), simulate_model(detections)) is None


def test_right_labels_are_accepted_if_the_model_responds_to_bodies_instead_of_heads():
    labels = HEADS * (1, 0.2) + (0, 150)
    assert diagnose_labels(build_annotations(labels), simulate_model(np.add(labels, (0, 24)))) is None


def test_right_labels_in_the_range_of_percentages_are_accepted_if_the_model_confirms_them():
    labels = HEADS / SIZE_WH * 100
    assert diagnose_labels(build_annotations(labels), simulate_model(labels)) is None


@pytest.mark.parametrize("head_count", [0, 1, 2, 25])
@pytest.mark.parametrize("image_count", [1, 2, 10])
def test_right_labels_of_few_images_or_few_heads_are_accepted(image_count, head_count):
    labels = HEADS[:image_count, :head_count]
    assert diagnose_labels(build_annotations(labels), simulate_model(labels)) is None


def test_one_wrong_dataset_is_found_among_larger_ones_with_a_bounded_number_of_predictions():
    predicted_uris, predict_density = [], simulate_model()

    def record_prediction(item):
        predicted_uris.append(item.uri)
        return predict_density(item)

    annotations = build_annotations(SIZE_WH - HEADS, "wrong") + build_annotations(HEADS / 2, "held out", "test")
    annotations += build_annotations([*HEADS] * 100, "large")
    assert diagnose_labels(annotations, record_prediction).startswith("the labels of wrong ")
    assert len(predicted_uris) == 24 + 10


def test_copies_of_an_image_with_different_counts_are_refused():
    annotations = build_annotations(HEADS)
    copies = [replace(item, uri=f"{item.uri}.copy", heads_xy=item.heads_xy[:9]) for item in annotations[:3]]
    assert "3 images are duplicates of others" in diagnose_labels(annotations + copies, simulate_model())


def test_finetune_exits_before_training_on_labels_in_percent(headcount, tmp_path):
    rows = [f"{index}.jpg,{x},{y}\n" for index in range(3) for x, y in HEADS[index] / SIZE_WH * 100]
    write_file(tmp_path / "data/labels.csv", "image,x,y\n" + "".join(rows))
    for index in range(3):
        write_image(tmp_path / f"data/{index}.jpg", SIZE_HW)
    result = headcount("finetune", tmp_path / "data", tmp_path / "model", "--passes", "1")
    assert result.status == 1
    assert result.matches_error("probably they are in percent")
    assert not (tmp_path / "model").exists()


def test_the_default_model_accepts_a_real_camera_and_refuses_its_flipped_labels(datasets):
    annotations = LabelledImages(LabelledImages.open(datasets / "mall").items[::20]).load_annotations()
    validate_labels(annotations, "cpu")
    with pytest.raises(LabelError, match="from the bottom"):
        validate_labels([replace(item, heads_xy=item.heads_xy * (1, -1) + (0, 480)) for item in annotations], "cpu")
