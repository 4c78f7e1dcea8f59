import io
import re
import shutil
from base64 import b64decode

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from headcount import Counter, compare_models, density_map, evaluate_model
from headcount.datasets.synthetic import write_dataset
from headcount.evaluation.metrics import compute_bootstrap_intervals, compute_count_errors, compute_game
from headcount.evaluation.results import ImageScore, summarize_scores
from support.browsers import PHONE
from support.factories import write_file, write_shanghaitech, write_table, write_worldexpo


def test_count_errors():
    assert compute_count_errors([10, 20], [13, 16]) == pytest.approx({"mae": 3.5, "rmse": 12.5**0.5, "bias": -0.5})


def test_the_bootstrap_interval_is_the_mean_plus_or_minus_two_standard_errors():
    errors = np.random.default_rng(0).normal(5, 10, 400)
    low, high = compute_bootstrap_intervals(np.zeros(400), errors)["bias"]
    assert (low, high) == pytest.approx((errors.mean() - 0.98, errors.mean() + 0.98), abs=0.12)


def test_game_penalizes_a_correct_total_in_the_wrong_region():
    density = density_map([(5, 5)], (64, 64), "fixed", 0.5)
    assert [compute_game(density, 4, np.array([(25.0, 5)]), (64, 64), level) for level in range(3)] == pytest.approx(
        [0, 0, 2], abs=1e-5
    )


@given(st.integers(1, 99), st.integers(1, 99), st.integers(0, 3))
def test_game_regions_cover_the_whole_map(height, width, level):
    density = np.random.default_rng(0).random((-(-height // 4), -(-width // 4)), np.float32)
    assert compute_game(density, 4, np.empty((0, 2)), (height, width), level) == pytest.approx(density.sum(), rel=1e-5)


def test_a_table_and_its_source_have_the_same_score(headcount, scenes, table):
    from_table, from_source = (headcount("evaluate", data, "--json").lines[0] for data in (table, scenes))
    assert from_table["images"] == 4
    assert from_table["mae"] == pytest.approx(from_source["mae"])
    assert headcount("evaluate", table, "--json", "--split", "all").lines[0]["images"] == 16
    assert f"{from_table['rmse']:.2f}" in headcount("evaluate", table).out


def test_the_ground_truth_is_the_labelled_count_and_not_the_density_sum(headcount, tmp_path, counter):
    write_shanghaitech(tmp_path, [(5, 5), (9, 9), (500, 500)], "test")
    predicted = counter.count(tmp_path / "test_data/images/IMG_1.jpg").count
    assert headcount("evaluate", tmp_path, "--json").lines[0]["bias"] == pytest.approx(predicted - 3)


def test_only_the_region_of_interest_is_scored_for_each_scene(headcount, tmp_path, photo, counter):
    write_worldexpo(tmp_path, "test", "104207", [(photo, [(9, 9), (300, 9)])])
    write_worldexpo(tmp_path, "test", "200608", [(photo, [])] * 2)
    left_half_count = counter.count(next(tmp_path.rglob("*.jpg"))).density[:, :40].sum()
    (summary,) = headcount("evaluate", tmp_path, "--json").lines
    assert [group["bias"] for group in summary["groups"].values()] == pytest.approx(
        [left_half_count - 1, left_half_count], abs=1e-3
    )
    assert headcount("evaluate", tmp_path, "--json", "--scene", "200608").lines[0]["images"] == 2


def test_a_corrupt_label_file_is_an_error_and_a_missing_one_is_a_warning(headcount, scenes, tmp_path):
    label = shutil.copytree(scenes, tmp_path / "d") / "test_data/ground_truth/GT_IMG_2.mat"
    write_file(label, b"")
    assert headcount("evaluate", tmp_path).matches_error(label)
    label.unlink()
    result = headcount("evaluate", tmp_path, "--json")
    assert (result.lines[0]["images"], "IMG_2.jpg has no labels" in result.err) == (3, True)


@pytest.mark.parametrize(
    ("corrupt_table", "expected"),
    [
        (lambda table: (table / "_table.json").unlink(), "incomplete"),
        (lambda table: min(table.glob("*.parquet")).unlink(), "expected 16 rows, found 11"),
        (lambda table: write_file(table / "density-000001.parquet", "PAR1"), "density-000001.parquet is corrupt"),
        (lambda table: write_file(table / "_table.json", '{"format_version": 2}'), "format version 2"),
    ],
)
def test_a_corrupt_table_is_rejected(headcount, table, tmp_path, corrupt_table, expected):
    corrupt_table(shutil.copytree(table, tmp_path / "t"))
    assert headcount("evaluate", tmp_path / "t").matches_error(expected)


def test_an_image_replaced_after_preprocess_is_not_scored_against_the_old_labels(headcount, tmp_path):
    write_shanghaitech(tmp_path / "d", [(5, 5)], "test")
    table = write_table(tmp_path / "d", tmp_path / "t")
    Image.new("L", (80, 60)).save(tmp_path / "d/test_data/images/IMG_1.jpg")
    assert headcount("evaluate", table).matches_error("IMG_1.jpg has changed")


def test_the_report_is_self_contained_and_escapes_names(headcount, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "<script>$\\frac$")
    (summary,) = headcount("evaluate", data, "--json", "--report", tmp_path / "r.html").lines
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    for metric in (summary["mae"], summary["rmse"], summary["game"]["3"], summary["intervals"]["mae"][1]):
        assert f"{metric:.1f}<" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * (3 + 2 * summary["images"])


def test_the_report_marks_heads_maps_errors_and_compares_models(headcount, tmp_path, open_page):
    write_shanghaitech(tmp_path / "d", [(15, 11)] * 5, "test")  # Five heads in the second row and column of regions.
    flags = ("--model", "mcnn-a", "--model", "mcnn-b", "--json", "--report", tmp_path / "r.html")
    summaries = headcount("evaluate", tmp_path / "d", *flags).lines
    page = open_page((tmp_path / "r.html").as_uri(), **PHONE)
    assert f"{summaries[1]['mae'] - summaries[0]['mae']:+.1f}" in page.locator(".comparison").inner_text()
    assert page.locator("#metrics th").all_inner_texts() == ["Metric", "mcnn-a", "mcnn-b"]
    assert re.search(r"-[45][.\d]* missed", page.locator(".legend").last.inner_text())
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    def read_pixels(selector, xy):
        sources = [image.get_attribute("src").partition(",")[2] for image in page.locator(selector).all()]
        return np.array([Image.open(io.BytesIO(b64decode(source))).getpixel(xy) for source in sources])

    ((red, green, blue),) = read_pixels(".head-marks", (150, 110))
    assert min(red, green) > blue + 150
    blue_excesses = [read_pixels(".error-map", xy) @ (-1, 0, 1) for xy in ((105, 80), (605, 455))]
    assert (np.greater(blue_excesses, 60)).tolist() == [[True, True], [False, False]]


def test_the_report_blurs_its_photos_unless_faces_are_requested(headcount, tmp_path):
    write_shanghaitech(tmp_path / "d", [(5, 5)], "test")
    checkerboard = np.kron(np.indices((30, 40)).sum(axis=0) % 2, np.full((2, 2), 255)).astype(np.uint8)
    Image.fromarray(checkerboard).save(tmp_path / "d/test_data/images/IMG_1.jpg")

    def measure_contrasts(*flags):
        headcount("evaluate", tmp_path / "d", "--report", tmp_path / "r.html", "--overwrite", *flags)
        sources = re.findall(r'base64,([^"]+)', (tmp_path / "r.html").read_text())[-2:]
        images = [Image.open(io.BytesIO(b64decode(source))).convert("L") for source in sources]
        return [np.std(image.crop((402, 302, 498, 322))) for image in images]

    assert max(measure_contrasts()) < 10
    assert min(measure_contrasts("--show-faces")) > 30


def test_the_baseline_has_a_lower_error_than_on_blank_images(headcount, tmp_path):
    write_dataset(str(tmp_path), train=150, test=30, size_hw=(96, 128))
    (fitted,) = headcount("baseline", tmp_path, "--blocks", "2", "--json").lines
    for path in tmp_path.rglob("*.jpg"):
        Image.new("L", (128, 96)).save(path)
    assert fitted["mae"] < 0.6 * headcount("baseline", tmp_path, "--json").lines[0]["mae"]


def test_relative_error_is_pooled_within_a_group_and_averaged_over_groups():
    counts = [("north", 10, 12), ("north", 30, 24), ("south", 100, 150), ("empty", 0, 3)]
    result = summarize_scores([ImageScore("a.jpg", *row) for row in counts])
    assert [errors.relative_error for errors in result.groups.values()] == [None, 0.2, 0.5]
    assert (result.relative_error, result.mean_group_relative_error) == pytest.approx((61 / 140, 0.35))
    assert result.training_overlap is None


def test_models_are_compared_on_the_same_images(headcount, table):
    first, second, repeated = compare_models(table, ["mcnn-a", "mcnn-b", "mcnn-a"])
    assert second.mae == evaluate_model(table, "mcnn-b").mae
    assert second.mae_difference_interval[0] <= second.mae - first.mae <= second.mae_difference_interval[1]
    assert (first.mae_difference_interval, repeated.mae_difference_interval) == (None, (0, 0))
    arguments = ("evaluate", table, "--model", "mcnn-a", "--model", "mcnn-b")
    assert [line["mae"] for line in headcount(*arguments, "--json").lines] == [first.mae, second.mae]
    assert f"MAE of mcnn-b minus mcnn-a: {second.mae - first.mae:+.2f}" in headcount(*arguments).out


def test_zones_and_masks_apply_to_both_labels_and_predictions(headcount, tmp_path):
    write_shanghaitech(tmp_path / "north", [(5, 5), (5, 5), (30, 50), (50, 50), (70, 5)], "test")
    zones = write_file(
        tmp_path / "zones.toml",
        """
        [cameras.north]
        frame_wh = [160, 120]  # Twice the image's size.
        ignore_xy = [[[120, 0], [160, 0], [160, 40], [120, 40]]]
        zones.left.polygon_xy = [[0, 0], [80, 0], [80, 120], [0, 120]]
        zones.right.polygon_xy = [[80, 0], [160, 0], [160, 120], [80, 120]]
        """,
    )
    (score,) = evaluate_model(tmp_path / "north", "mcnn-a", zones=zones).scores
    density = Counter("mcnn-a").count(score.uri).density
    assert [(item.group, item.true) for item in score.zones] == [("north/left", 3), ("north/right", 1)]
    assert (score.true, score.predicted) == (4, pytest.approx(density.sum() - density[:5, 15:].sum(), abs=1e-4))
    assert score.zones[0].predicted == pytest.approx(density[:, :10].sum(), abs=1e-4)
    assert "zone north/left" in headcount("evaluate", tmp_path / "north", "--zones", zones).out

    directory = (tmp_path / "north").rename(tmp_path / "other")
    assert "no camera of the zones file matches 1" in headcount("evaluate", directory, "--zones", zones).err
    (summary,) = headcount("evaluate", directory, "--zones", zones, "--camera", "north", "--json").lines
    assert list(summary["zones"]) == ["north/left", "north/right"]
