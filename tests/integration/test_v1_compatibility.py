"""Tables and models that commit c5ed1b8 wrote remain usable, and their stored hashes do not change."""

import hashlib
import itertools
import math
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from headcount import Counter, load_cameras, read_counts, storage
from headcount.datasets.discovery import discover_dataset
from headcount.datasets.validation import compute_inputs_hash
from headcount.inference.count_options import CountOptions
from headcount.inference.counter_pool import CameraModels
from headcount.media.roi import load_mask
from headcount.models.model_directory import load_model
from headcount.pipelines.count_targets import CountTargets
from headcount.schemas.kernel import KernelConfig
from headcount.tables.density_table import read_annotations, read_index
from support.count_tables import assert_documented_sql_matches
from support.s3_server import S3Server

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
BUCKET = FIXTURES / "bucket"
MCNN_URI, MOBILENET_URI = "s3://crowds/models/mcnn", "s3://crowds/models/mobilenet"
COUNT_FRAMES = ("count", "s3://crowds/frames", "--zones", FIXTURES / "zones.toml", "--every", 2)
MASK_OPTIONS = ("--roi", FIXTURES / "roi.png", "--precision", "float32", "--camera", "gate", "--timezone", "Asia/Tokyo")
DENIED_URI = "s3://crowds/frames/north/20270101_140000.jpg"
_copy_indices = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        for directory in BUCKET.iterdir():
            server.upload_directory(directory, directory.name)
        yield server
    server.close()


def build_targets(model, precision, options):
    return CountTargets(CameraModels.load(model, options.cameras), precision, options)


def copy_table(s3, name):
    return s3.upload_directory(BUCKET / name, f"copy-{next(_copy_indices)}")


def test_camera_fingerprints_are_pinned():
    cameras = load_cameras(FIXTURES / "zones.toml")
    assert cameras["north"].fingerprint == (
        """'north' {"timezone":"Europe/Berlin","frame_wh":[128,96]"""
        ',"zones":{"queue":{"polygon_xy":[[0.0,40.0],[64.0,40.0],[64.0,96.0],[0.0,96.0]],"area_m2":20.0}'
        ',"Café":{"polygon_xy":[[64.0,40.0],[128.0,40.0],[128.0,96.0],[64.0,96.0]]}}'
        ',"ignore_xy":[[[100.0,0.0],[128.0,0.0],[128.0,20.5],[100.0,20.5]]]'
        ',"ground":{"image_xy":[[21.0,82.0],[112.0,79.0],[86.0,32.0],[40.0,33.0]]'
        ',"metres_xy":[[0.0,0.0],[6.0,0.0],[6.0,10.0],[0.0,10.0]],"camera_height_m":6.0}}'
    )
    assert cameras["south"].fingerprint == """'south' {"timezone":"UTC","time_pattern":"%d-%m-%Y_%H%M"}"""
    assert cameras.fallback.fingerprint == 'None {"timezone":"Europe/Berlin"}'
    assert load_cameras(None).fallback.fingerprint == "None {}"


@pytest.mark.parametrize(
    ("name", "expected_hash"),
    [
        ("mcnn", "9a0012b4dd4b2784531e59620a71cef070e4fbe8996848669fbd261131f922c2"),
        ("mobilenet", "9bff35f8e682dfb3290283bf449593d04f63b45a9ebdff3e4281f4db10c5ba43"),
    ],
)
def test_weights_hash_is_pinned(name, expected_hash):
    directory = BUCKET / "models" / name
    assert load_model(directory).manifest.weights_hash == expected_hash
    assert hashlib.sha256((directory / "weights.safetensors").read_bytes()).hexdigest() == expected_hash


def test_every_stored_settings_hash_is_reproduced(s3):
    zone_options = CountOptions(cameras=load_cameras(FIXTURES / "zones.toml"), frame_interval_seconds=2)
    tasks = {name: build_targets(name, "auto", zone_options) for name in ("mcnn-b", MCNN_URI, MOBILENET_URI)}
    mask_cameras = load_cameras(None, timezone="Asia/Tokyo").select_camera("gate")
    mask_options = CountOptions(load_mask(FIXTURES / "roi.png"), mask_cameras)
    mask_task = build_targets(MCNN_URI, "float32", mask_options)
    rows = pq.read_table(BUCKET / "counts").to_pylist()
    for row in rows:
        task = mask_task if row["camera"] == "gate" else tasks[row["model"]]
        target = task.get_target(row["uri"])
        assert (target.model.name, target.weights_hash) == (row["model"], row["weights_hash"])
        assert target.settings_hash == row["settings_hash"]
    assert len({row["settings_hash"] for row in rows}) == 13
    assert (
        mask_task.get_target("a.jpg").settings_hash
        == "2b1785070c1c76d31618c5fdeb3b09f798e3ddf56773e6a1202846fd16a569a7"
    )


def test_every_stored_inputs_hash_is_reproduced(s3):
    entries, _ = discover_dataset("s3://crowds/dataset")
    actual = {entry.image.uri: compute_inputs_hash(entry, KernelConfig()) for entry in entries}
    assert actual == {row["uri"]: row["inputs_hash"] for row in pq.read_table(BUCKET / "density").to_pylist()}
    assert actual["s3://crowds/dataset/train_data/images/IMG_1.jpg"] == "758cd03d6cc6009dd753cfbacb505fa8"


def assert_every_count_is_kept(table_uri):
    stored_counts = pq.read_table(BUCKET / "counts").sort_by("uri")
    assert len(stored_counts) == 34
    for model in ("mcnn-b", MCNN_URI, MOBILENET_URI):
        rows = read_counts(table_uri, stored_counts.column_names, model=model)
        expected = stored_counts.filter((pc.field("model") == model) & pc.field("count").is_valid())
        assert rows.filter(pc.field("uri").isin(expected["uri"])).to_pylist() == expected.to_pylist()


def test_tables_are_read_completely(s3):
    assert_every_count_is_kept(BUCKET / "counts")
    assert len(read_counts(BUCKET / "counts")) == 12
    stored_rows = pq.read_table(BUCKET / "density").sort_by("uri").to_pylist()
    for row, annotation in zip(stored_rows, read_annotations(read_index(str(BUCKET / "density"))), strict=True):
        assert (annotation.uri, annotation.split, annotation.count) == (row["uri"], row["split"], row["count"])
        assert (annotation.heads_xy.ravel().tolist(), annotation.sigmas.tolist()) == (row["points_xy"], row["sigmas"])
    assert len(stored_rows) == 14


def test_count_table_is_reported(headcount, tmp_path):
    for name in ("report.csv", "report.html"):
        assert headcount("report", BUCKET / "counts", tmp_path / name).status == 0
    assert set(pd.read_csv(tmp_path / "report.csv")["model"]) == {MCNN_URI, MOBILENET_URI}  # Each frame's newest.


@pytest.mark.parametrize("model", ["mcnn-b", MOBILENET_URI])
def test_count_table_needs_no_recount(headcount, s3, model):
    summary = headcount(*COUNT_FRAMES, "--model", model, "--out", "s3://crowds/counts", "--dry-run", "--json").lines[0]
    assert summary.items() >= {"new_images": 0, "new_archives": 0, "unchanged": 11, "unchanged_errors": 1}.items()


def test_count_table_is_extended_with_only_new_and_retryable_images(headcount, s3, tmp_path):
    table_uri = copy_table(s3, "counts")
    original_rows = read_counts(table_uri).to_pylist()
    for name, data in (("new.jpg", (BUCKET / "masked/1.jpg").read_bytes()), ("empty.jpg", b"")):
        storage.write_bytes(f"s3://crowds/added/north/{name}", data)
    options = ("--model", MCNN_URI, "--out", table_uri, "--max-failed-share", 1, "--json")
    command = (*COUNT_FRAMES[:2], "s3://crowds/added", *COUNT_FRAMES[2:], *options)
    assert {record["uri"]: record["error_code"] for record in headcount(*command).lines} == {
        "s3://crowds/added/north/empty.jpg": "invalid-image",
        "s3://crowds/added/north/new.jpg": None,
        DENIED_URI: None,
    }
    for repeated_command in (command, ("count", "s3://crowds/masked", *MASK_OPTIONS, *options)):
        result = headcount(*repeated_command)
        assert (result.status, result.lines) == (0, [])
    rows = read_counts(table_uri).to_pylist()
    assert [(row["uri"], row["model"]) for row in original_rows if row not in rows] == [(DENIED_URI, MOBILENET_URI)]
    assert len(rows) == 14
    assert_every_count_is_kept(table_uri)

    for file in storage.list_files(table_uri):
        storage.write_bytes(file.uri.replace(table_uri, str(tmp_path)), storage.read_bytes(file.uri))
    assert len(pq.read_table(tmp_path)) == len(pd.read_parquet(tmp_path)) == 37
    assert len(duckdb.sql(f"FROM '{tmp_path}/*.parquet'").df()) == 37
    assert_documented_sql_matches(tmp_path)


def test_density_table_is_extended_with_only_new_images(headcount, s3):
    table_uri = copy_table(s3, "density")
    original_index = read_index(table_uri)

    def run_preprocess():
        summary = headcount("preprocess", "s3://crowds/dataset", table_uri, "--json").lines[0]
        return summary["succeeded"], summary["unchanged"]

    assert run_preprocess() == (0, 14)
    added_uris = []
    try:
        for name in ("images/IMG_{}.jpg", "ground_truth/GT_IMG_{}.mat"):
            added_uris.append(f"s3://crowds/dataset/train_data/{name.format(13)}")
            storage.write_bytes(added_uris[-1], (BUCKET / "dataset/train_data" / name.format(1)).read_bytes())
        assert run_preprocess() == (1, 14)
    finally:
        for uri in added_uris:
            storage.remove(uri)
    assert [row for row in read_index(table_uri) if row.uri != added_uris[0]] == original_index


@pytest.mark.parametrize("name", ["mcnn", "mobilenet"])
def test_model_reproduces_its_stored_counts(name):
    counter = Counter(BUCKET / "models" / name, device="cpu", precision="float32")
    is_selected = (pc.field("model") == f"s3://crowds/models/{name}") & pc.field("count").is_valid()
    rows = pq.read_table(BUCKET / "counts").filter(is_selected & (pc.field("uri") == "s3://crowds/frames/other.jpg"))
    (row,) = rows.to_pylist()
    result = counter.count(BUCKET / "frames/other.jpg")
    assert (result.count, *result.interval) == pytest.approx((row["count"], row["low"], row["high"]), rel=1e-3)


def test_mcnn_counts_with_default_precision():
    counters = (Counter(BUCKET / "models/mcnn", precision=precision) for precision in ("auto", "float32"))
    default_count, exact_count = (counter.count(BUCKET / "frames/other.jpg").count for counter in counters)
    assert default_count == pytest.approx(exact_count, rel=0.05)


@pytest.mark.parametrize("model_uri", [MCNN_URI, MOBILENET_URI])
def test_model_is_finetuned_on_the_density_table(headcount, s3, tmp_path, model_uri):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('extends = "finetune"\n[crops]\nsize = 64\n')
    output = tmp_path / "model"
    result = headcount(
        "finetune", "s3://crowds/density", output, "--model", model_uri, "--recipe", recipe, "--passes", 2
    )
    assert result.status == 0, result.err
    initial_hash, manifest = load_model(model_uri).manifest.weights_hash, load_model(output).manifest
    assert manifest.provenance.started_from == initial_hash != manifest.weights_hash
    initial_count, final_count = (
        Counter(model).count(BUCKET / "frames/other.jpg").count for model in (model_uri, output)
    )
    assert math.isclose(final_count, initial_count, rel_tol=0.5)
