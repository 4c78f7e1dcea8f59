"""Published datasets and weights, from the directory that CROWD_DATASETS names."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from headcount import Counter, read_counts
from headcount.datasets import matlab
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.splits import split_annotations
from headcount.models.model_directory import BUNDLED_MODELS
from support.factories import read_rows, write_file, write_image

pytestmark = pytest.mark.usefixtures("datasets", "embedded_ray")


def test_shanghaitech_is_preprocessed_completely(headcount, datasets, tmp_path):
    assert headcount("preprocess", datasets / "shanghaitech", tmp_path).status == 0
    table = pq.read_table(tmp_path)
    heads = table.group_by("dataset").aggregate([("count", "sum")]).sort_by("dataset")["count_sum"].to_pylist()
    assert (len(table), heads) == (1198, [241_677, 88_488])
    sums = [cell.values.to_numpy().sum(dtype=float) for cell in table["density"]]
    np.testing.assert_allclose(sums, table["count"].to_numpy() - table["points_outside"].to_numpy(), rtol=1e-4)
    (leaked,) = split_annotations(LabelledImages.open(tmp_path).load_annotations(), 0.1).leaked
    assert leaked.uri.endswith("part_A_final/train_data/images/IMG_121.jpg")


@pytest.mark.parametrize(
    ("part", "weights", "mae", "tolerance"),
    [
        ("A", "mcnn_shtechA_660.h5", 110.7, 1.5),
        pytest.param("B", "mcnn_shtechB_110.h5", 25.2, 0.3, marks=pytest.mark.slow),
    ],
)
def test_the_reference_weights_score_as_published(headcount, datasets, tmp_path, part, weights, mae, tolerance):
    data, model = datasets / f"shanghaitech/part_{part}_final/test_data", tmp_path / "model"
    headcount("model", "import", datasets / "weights" / weights, model)
    headcount("count", data, "--model", model, "--out", tmp_path / "counts")
    counts_by_uri = {row["uri"]: row["count"] for row in read_counts(tmp_path / "counts").to_pylist()}
    annotations = LabelledImages.open(data).load_annotations()
    errors = {annotation.uri: abs(counts_by_uri[annotation.uri] - annotation.count) for annotation in annotations}
    assert np.mean(list(errors.values())) == pytest.approx(mae, abs=tolerance)

    # The library and evaluate must match the batch job, checked on a tenth of the images.
    for path in data.rglob("*IMG_*7.*"):
        write_file(tmp_path / "test_data" / path.relative_to(data), path.read_bytes())
    counter, subset = Counter(model), [annotation for annotation in annotations if annotation.uri.endswith("7.jpg")]
    for annotation in subset:
        assert counter.count(annotation.uri).count == pytest.approx(counts_by_uri[annotation.uri], abs=0.05)
    subset_mae = headcount("evaluate", tmp_path / "test_data", "--model", model, "--json").lines[0]["mae"]
    assert subset_mae == pytest.approx(np.mean([errors[annotation.uri] for annotation in subset]), abs=0.05)


@pytest.mark.parametrize(
    ("model", "part", "max_mae"),
    [
        pytest.param("mcnn-a", "A", 85, marks=pytest.mark.slow),
        pytest.param("mcnn-b", "B", 13.2, marks=pytest.mark.slow),
        ("default", "A", 73),
        ("default", "B", 9.7),
    ],
)
def test_the_bundled_models_meet_their_mae_limits(headcount, datasets, model, part, max_mae):
    data = datasets / f"shanghaitech/part_{part}_final"
    assert headcount("evaluate", data, "--model", model, "--json").lines[0]["mae"] <= max_mae


def test_accurate_counts_mall_within_its_interval(datasets):
    counter, annotations = Counter("accurate"), LabelledImages.open(datasets / "mall").load_annotations()[::16]
    true = np.array([annotation.count for annotation in annotations])
    results = counter.count_many([annotation.uri for annotation in annotations])
    assert np.abs([result.count for result in results] - true).sum() < 0.15 * true.sum()
    low, high = np.transpose([result.interval for result in results])
    assert np.mean((low <= true) & (true <= high)) >= 0.8


def test_accurate_does_not_overcount_a_full_lecture_hall(datasets):
    annotation = LabelledImages.open(datasets / "cameras/lecture-halls").load_annotations()[0]
    assert Counter("accurate").count(annotation.uri).count == pytest.approx(annotation.count, rel=0.15)


def test_the_default_interval_holds_on_unfamiliar_cameras(datasets, counter):
    for directory in (*datasets.glob("cameras/*/"), datasets / "mall"):
        annotations = LabelledImages.open(directory).load_annotations()[::4]
        low, high = np.transpose([counter.count(annotation.uri).interval for annotation in annotations])
        true = np.array([annotation.count for annotation in annotations])
        assert np.mean((low <= true) & (true <= high)) >= 0.7, directory.name


def test_the_default_model_is_invariant_to_upscaling_and_to_embedding_in_a_large_image(datasets, counter):
    image, background = (
        Image.open(datasets / f"shanghaitech/part_B_final/train_data/images/IMG_{n}.jpg") for n in (2, 3)
    )
    expected = counter.count(np.asarray(image)).count
    assert counter.count(np.asarray(image.resize((4032, 3024)))).count == pytest.approx(expected, rel=0.1)
    (large := background.resize((4032, 3024))).paste(image)
    assert counter.count(np.asarray(large)).density[:192, :256].sum() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_reduced_precision_is_within_one_percent_of_float32_on_photos(datasets, name):
    fast, exact = (Counter(name, precision=precision) for precision in ("auto", "float32"))
    if fast.precision == "float32":
        pytest.skip("precision='auto' is float32 on this hardware")
    paths = sorted(datasets.glob("shanghaitech/*/train_data/images/*"))[::50]
    actual, expected = (np.array([counter.count(path).count for path in paths]) for counter in (fast, exact))
    assert actual == pytest.approx(expected, rel=0.01, abs=0.5)


def test_ucf_cc_50_and_mall_are_read(datasets):
    assert sum(row["count"] for row in read_rows(datasets / "ucf_cc_50")) == 63_974
    mall = read_rows(datasets / "mall")
    assert [row["count"] for row in mall] == matlab.read_array(str(datasets / "mall/mall_gt.mat"), "count")[
        :800:10
    ].tolist()
    assert all(0.8 * row["count"] <= row["roi_count"] <= row["count"] for row in mall)


def test_real_label_files_of_jhu_and_qnrf_are_read(datasets, tmp_path):
    for image in ("jhu/train/images/0392.jpg", "jhu/train/gt/unrelated.jpg", "qnrf/Train/img_0001.jpg"):
        write_image(tmp_path / image, (1875, 2500))
    jhu = shutil.copy(datasets / "formats/jhu/0392.txt", tmp_path / "jhu/train/gt")
    shutil.copy(datasets / "formats/ucf_qnrf/img_0001_ann.mat", tmp_path / "qnrf/Train")
    assert [row["count"] for row in read_rows(tmp_path)] == [977, len(np.loadtxt(jhu))]
