import logging
import shutil
import subprocess

import pytest

from headcount.cli.console import log_to_stderr
from support.factories import encode_image, write_file
from support.processes import COMMAND


@pytest.fixture
def image(tmp_path, photo):
    return write_file(tmp_path / "a.jpg", encode_image(photo.resize((64, 48)), "JPEG"))


def test_precedence_is_flags_then_variables_then_the_config_file(headcount, image, tmp_path, monkeypatch):
    config = write_file(
        tmp_path / "c.toml", '\ufeffjson = true\r\nmodel = "mcnn-b"\r\npasses = 2\r\n[count]\r\nModel = "mcnn-a"'
    )
    assert headcount("count", image, "--config", config).lines[0]["model"] == "mcnn-a"
    monkeypatch.setenv("HEADCOUNT_MODEL", "mcnn-b")
    assert headcount("--config", config, "count", image).lines[0]["model"] == "mcnn-b"
    assert headcount("count", image, f"--config={config}", "--model", "mcnn-a").lines[0]["model"] == "mcnn-a"


def test_the_config_file_sets_training_flags(headcount, table, tmp_path):
    config = write_file(tmp_path / "c.toml", f'[train]\ndata = "{table}"\nout = "{tmp_path}/m"\nvalidation-share = 7')
    assert headcount("train", "--config", config).matches_error("validation_share", "less than 1")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('modle = "mcnn-a"', "unknown setting 'modle'; did you mean 'model'?"),
        ("[train]\npases = 1", "[train]: unknown setting 'pases'; did you mean 'passes'?"),
        ("[cuont]\njson = true", "unknown table 'cuont'; did you mean 'count'?"),
        ("[count]\npasses = 1", "[count]: unknown setting 'passes'"),
        ('device = "gpu"', "gpu"),
        ("model = mcnn-a", "not valid TOML"),
    ],
)
def test_a_config_file_error_names_the_key(headcount, image, tmp_path, text, expected):
    assert headcount("count", image, "--config", write_file(tmp_path / "c.toml", text)).matches_error(
        expected, "c.toml"
    )


def test_an_unknown_variable_is_rejected_unless_kubernetes_sets_it(headcount, image, monkeypatch):
    monkeypatch.setenv("HEADCOUNT_SERVICE_HOST", "x")
    monkeypatch.setenv("HEADCOUNT_PORT", "tcp://x:80")
    assert headcount("count", image).status == 0
    monkeypatch.setenv("HEADCOUNT_MODLE", "mcnn-a")
    assert headcount("count", image).matches_error("did you mean 'HEADCOUNT_MODEL'")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("count missing.jpg", "missing.jpg: no such file"),
        ("count empty", "no images found"),
        ("count *.png", "no images found"),
        ("count https://example.com/a.jpg", "a local path or an s3:// URI"),
        ("count a.jpg --modle x", "--modle"),
        ("count a.jpg --model mcnn-c", "mcnn-a, mcnn-b"),
        ("count a.jpg --model a.jpg", "not a model directory"),
        ("count a.jpg --config missing.toml", "missing.toml: no such file"),
        ("count a.jpg --out scenes", "not part of a count table"),
        ("count a.jpg --out table", "not part of a count table"),
        ("count a.jpg --out a.jpg", "is a file"),
        ("cuont a.jpg", "cuont"),
        ("preprocess missing out", "missing: no such file"),
        ("preprocess empty out", "no labelled images found"),
        ("preprocess scenes table --k 5", "already contains a density table whose k is 3, not 5"),
        ("count a.jpg --since yesterday", "such as 2027-01-31"),
        ("count a.jpg --since 1d --until 2d", "not before"),
        ("count a.jpg --prefix x --out out", "requires a directory"),
        ("count missing --out out", "missing: no such file"),
        ("count s3://key:sec/ret@bucket/a.jpg", "must not contain credentials"),
        ("count a.jpg --out s3://", "a bucket name"),
        ("count s3://key:secret@bucket/a.jpg", "must not contain credentials"),
        ("preprocess scenes scenes --overwrite", "not part of a density table"),
        ("preprocess scenes out --kernel fixed", "needs sigma"),
        ("preprocess scenes table --kernel perspective --overwrite", "requires a perspective map"),
        ("train missing out", "missing: no such file"),
        ("train table scenes --overwrite", "not part of a model directory"),
        ("train table out --recipe papr", "did you mean 'paper'"),
        ("train table out --dataset mall", "no dataset 'mall'; it has scenes"),
        ("train table out --workers 0", "workers"),
        ("evaluate table --split val", "no split 'val'; it has test, train"),
        ("evaluate table --report a.jpg", "--overwrite"),
        ("model import missing.h5 out", "missing.h5: no such file"),
        ("model import a.jpg unrelated", "--overwrite"),
        ("train table unrelated", "--overwrite"),
        ("train table plots --overwrite", "curves/unrelated.csv"),
        ("model import missing.onnx out", "missing.onnx: no such file"),
        ("model quantize mcnn-b table scenes", "not part of a model directory"),
        ("evaluate table --model mcnn-a --model mcnn-c", "mcnn-c"),
        ("evaluate table --zones missing.toml", "missing.toml: no such file"),
        ("train table out --executor slurm", "--executor"),
        ("demo scenes", "not empty"),
    ],
)
def test_invalid_input_is_reported_and_changes_no_file(
    headcount, image, scenes, table, monkeypatch, arguments, expected
):
    directory = image.parent
    monkeypatch.chdir(directory)
    (directory / "empty").mkdir()
    shutil.copytree(scenes, "scenes")
    shutil.copytree(table, "table")
    write_file(directory / "unrelated/model.onnx", "unrelated")
    write_file(directory / "plots/curves/unrelated.csv", "unrelated")
    original_mtimes = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    assert headcount(*arguments.split()).matches_error(expected)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == original_mtimes


@pytest.mark.parametrize("command", ["", "count", "train", "crossval", "model", "model export"])
def test_help_shows_the_usage(headcount, command):
    result = headcount(*command.split(), "--help")
    assert (result.status, f"Usage: headcount {command}" in result.out) == (0, True)


def test_a_closed_pipe_exits_without_an_error_message(image):
    with subprocess.Popen([*COMMAND, "count", image], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_model_list_omits_training_image_hashes(headcount):
    models = headcount("model", "list", "--json").lines
    assert sum(model["default"] for model in models) == 1
    assert not any("training_image_hashes" in model["provenance"] for model in models)


def test_log_records_go_to_stderr_with_control_characters_escaped(capsys):
    logger = logging.getLogger("headcount.example")
    with log_to_stderr():
        logger.debug("hidden")
        logger.info("started")
        logger.warning("cannot read %s", "a\x1b[2J\n.jpg")
    logger.warning("after the command")
    assert capsys.readouterr() == ("", "started\nwarning: cannot read a\\x1b[2J\\n.jpg\n")
