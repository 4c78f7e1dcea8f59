import inspect
import logging
import os
import pickle
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime

import pytest

import headcount
from headcount import api
from headcount.api.counting import CountArguments, _build_options
from headcount.api.evaluation import EvaluationArguments
from headcount.api.training import TrainingArguments
from headcount.cli.train import TrainingFlags
from headcount.datasets.synthetic import write_dataset
from headcount.errors import LabelError, OutputExistsError, SettingsError
from headcount.models.model_directory import load_model
from support.factories import encode_image, write_file


@pytest.fixture
def photos(tmp_path, photo):
    for name in ("a.jpg", "b.jpg"):
        write_file(tmp_path / "photos" / name, encode_image(photo.resize((64, 48)), "JPEG"))
    return tmp_path / "photos"


def run_script(source, *arguments):
    result = subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result


def list_keyword_names(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def test_the_package_exports_the_whole_api():
    assert [getattr(headcount, name) for name in api.__all__] == [getattr(api, name) for name in api.__all__]


def test_typed_keyword_arguments_match_their_consumers():
    assert CountArguments.__optional_keys__ == list_keyword_names(_build_options)
    assert EvaluationArguments.__optional_keys__ == list_keyword_names(api.compare_models)
    assert TrainingArguments.__optional_keys__ == {field.name for field in fields(TrainingFlags)}


def test_importing_the_cli_loads_no_large_library():
    modules = run_script("import sys, headcount.cli; print(*sys.modules)").stdout.split()
    assert {"numpy", "pydantic", "pyarrow", "ray", "torch"}.isdisjoint(modules)


def test_counting_files_is_silent_and_loads_neither_ray_nor_torch(photos, tmp_path):
    write_file(tmp_path / "zones.toml", '[cameras.north]\nmatch = "a.jpg"')
    source = """
import os, sys, headcount
environment = dict(os.environ)
result = headcount.count_files(sys.argv[1], zones=sys.argv[2], device="cpu")
assert result.summary.without_camera == 1  # Logs a warning.
assert dict(os.environ) == environment
assert not {"pyarrow", "ray", "torch"} & sys.modules.keys()
"""
    result = run_script(source, photos, tmp_path / "zones.toml")
    assert (result.stdout, result.stderr) == ("", "")


def test_count_files_returns_records_and_reports_progress(photos, counter):
    updates = []
    result = headcount.count_files(photos, progress=updates.append, since=datetime(2000, 1, 1, tzinfo=UTC))
    expected = counter.count(photos / "a.jpg").count
    assert [record.count for record in result.records] == pytest.approx([expected] * 2)
    assert (result.summary.status, result.summary.people) == ("finished", pytest.approx(2 * expected))
    assert updates[:2] == [headcount.Progress(1, 2, "files"), headcount.Progress(2, 2, "files")]


def test_excess_failures_raise_with_the_result(photos):
    write_file(photos / "c.jpg", b"")
    with pytest.raises(headcount.HeadcountError, match=r"^1 of 3 images failed") as raised:
        headcount.count_files([photos])
    result = pickle.loads(pickle.dumps(raised.value)).result
    assert [record.error_code for record in result.records] == [None, None, "invalid-image"]
    assert headcount.count_files(photos, max_failed_fraction=0.5).summary.failed == 1


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "expected"),
    [
        ("count_files", [[]], {}, "sources is empty"),
        ("count_files", ["a.jpg"], {"frame_interval_seconds": 0}, "frame_interval_seconds must be between"),
        ("count_archive", ["a.jpg", "out"], {"device": "gpu"}, "device must be one of auto, cpu, cuda"),
        ("count_archive", ["a.jpg", "out"], {"max_failed_fraction": float("nan")}, "max_failed_fraction"),
        ("preprocess_dataset", ["data", "out"], {"max_failed_fraction": 5}, "max_failed_fraction"),
        ("prelabel_images", ["data", "out.xml"], {"max_images": 0}, "max_images must be at least 1"),
        ("compare_models", ["data", "mcnn-a"], {}, "non-empty list"),
        ("evaluate_baseline", ["data"], {"blocks_per_side": 0}, "blocks_per_side"),
        ("train_model", ["data", "out"], {"executor": "slurm"}, "executor"),
        ("write_report", ["counts", "out.pdf"], {}, "out.pdf"),
    ],
)
def test_an_invalid_argument_is_named(function, arguments, keywords, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingsError, match=expected):
        getattr(headcount, function)(*arguments, **keywords)
    assert list(tmp_path.iterdir()) == []


def test_local_finetuning_is_silent_and_evaluation_finds_its_training_images(table, tmp_path, capfd, caplog):
    environment, updates = dict(os.environ), []
    with caplog.at_level(logging.INFO, "headcount"):
        manifest = headcount.finetune_model(
            table, tmp_path / "model", model="mcnn-b", passes=3, device="cpu", progress=updates.append
        )
    assert (updates[-1].completed, updates[-1].unit) == (updates[-1].total, "steps")
    assert "Training on" in caplog.text

    result = headcount.evaluate_model(table, tmp_path / "model", split="all")
    assert 0 < result.training_overlap == manifest.provenance.training_images
    assert result.unseen.image_count == 16 - result.training_overlap
    assert f"trained on {result.training_overlap} of these 16 images" in caplog.text
    assert headcount.evaluate_model(table, tmp_path / "model").training_overlap == 0
    assert capfd.readouterr() == ("", "")
    assert dict(os.environ) == environment


def test_quantization_writes_a_model_with_the_same_weights(tmp_path):
    write_dataset(str(tmp_path / "data"), train=12, test=1, size_hw=(384, 512))
    write_file(tmp_path / "data/test_data/images/IMG_1.jpg", b"")  # Reading a test image would raise.
    manifest = headcount.quantize_model("mcnn-b", tmp_path / "data", tmp_path / "model")
    assert load_model(tmp_path / "model").int8_graph
    assert manifest.weights_hash == load_model("mcnn-b").manifest.weights_hash
    assert 0 < manifest.drift["int8"] < 0.05
    with pytest.raises(OutputExistsError):
        headcount.quantize_model("mcnn-b", tmp_path / "data", tmp_path / "model")


def test_quantization_rejects_insufficient_data(scenes, tmp_path):
    with pytest.raises(SettingsError, match="at least 1 megapixel"):
        headcount.quantize_model("mcnn-b", scenes, tmp_path / "model")
    with pytest.raises(LabelError, match="outside the test split"):
        headcount.quantize_model("mcnn-b", scenes / "test_data", tmp_path / "model")
    assert not (tmp_path / "model").exists()
