"""Training jobs on the in-process executor."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from headcount import Counter
from headcount.datasets.synthetic import draw_scene
from headcount.devices import has_cuda
from headcount.errors import DeviceError, SettingsError
from headcount.models.model_directory import load_model
from headcount.pipelines.train import TrainingJobConfig, run_training_job
from headcount.training.recipe import load_recipe
from support.factories import write_file, write_table, write_ucsd, write_worldexpo
from support.processes import get_user_environment


@pytest.mark.parametrize(
    ("is_finetuning", "settings", "ray_address", "expected"),
    [
        (True, {}, "", "local"),
        (True, {"workers": 1}, "local", "local"),
        (True, {"workers": 2}, "", "ray"),
        (True, {"address": "127.0.0.1:6379"}, "", "ray"),
        (True, {}, "127.0.0.1:6379", "ray"),
        (True, {"executor": "ray"}, "", "ray"),
        (False, {}, "", "ray"),
        (False, {"executor": "local"}, "127.0.0.1:6379", "local"),
    ],
)
def test_executor_is_resolved(monkeypatch, is_finetuning, settings, ray_address, expected):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    initial_model = load_model("mcnn-a") if is_finetuning else None
    job = TrainingJobConfig("data", "model", load_recipe("demo"), initial_model, device="cpu", **settings)
    assert job.resolve_executor() == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 0}, "workers"),
        ({"executor": "slurm"}, "executor"),
        ({"executor": "local", "workers": 2}, "workers=2"),
        ({"executor": "local", "address": "127.0.0.1:6379"}, "address="),
    ],
)
def test_invalid_execution_settings_are_rejected(settings, message):
    with pytest.raises(SettingsError, match=message):
        TrainingJobConfig("data", "model", load_recipe("demo"), **settings)


@pytest.mark.parametrize(("loss", "message"), [("__main__:loss", "executor='local'"), ("absent:loss", "'absent'")])
def test_module_that_workers_cannot_import_is_rejected(table, tmp_path, loss, message):
    with pytest.raises(SettingsError, match=message):
        run_training_job(TrainingJobConfig(table, tmp_path / "model", load_recipe("demo", loss=loss)))


@pytest.mark.skipif(has_cuda(), reason="needs a machine without CUDA")
def test_missing_gpu_is_an_error(table, tmp_path):
    with pytest.raises(DeviceError, match="device='cuda'"):
        run_training_job(TrainingJobConfig(table, tmp_path, load_recipe("demo"), device="cuda", executor="local"))


def test_command_needs_no_ray_and_imports_a_loss_from_the_working_directory(scenes, tmp_path):
    write_file(tmp_path / "user_losses.py", "from headcount.training.losses import compute_poisson_loss as loss")
    write_file(tmp_path / "recipe.toml", 'extends = "demo"\nquantize = false\nloss = "user_losses:loss"')
    script = "import sys; sys.modules.update(dict.fromkeys(['ray', 'openvino', 'av', 'botocore']))\n"
    script += "from headcount.cli import main; main()"
    arguments = ["train", scenes, "model", "--recipe", "recipe.toml", "--executor", "local", "--no-check-labels"]
    command = [sys.executable, "-P", "-c", script, *arguments]  # -P keeps the working directory off sys.path.
    result = subprocess.run(command, cwd=tmp_path, env=get_user_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert load_model(tmp_path / "model").manifest.provenance.training_images == 11


def test_collapsed_network_is_an_error(headcount, table, tmp_path):
    recipe = write_file(tmp_path / "recipe.toml", 'extends = "paper"\npasses = 2\noptimiser.learning_rate = 0.01')
    result = headcount("train", table, tmp_path / "model", "--recipe", recipe, "--executor", "local")
    assert result.matches_error("collapsed")
    assert not (tmp_path / "model/manifest.json").exists()


def test_crossval_scores_each_image_once_and_keeps_completed_folds(headcount, scenes, tmp_path, monkeypatch):
    devices = []

    def create_counter(model, device):
        devices.append(device)
        return Counter(model, device=device)

    monkeypatch.setattr("headcount.pipelines.train.Counter", create_counter)
    data, output_directory = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "folds"
    command = ("crossval", data, output_directory, "--folds", 2, "--start-from", "mcnn-a", "--passes", 3)
    command += ("--device", "cpu", "--json")
    (summary,) = headcount(*command).lines
    assert devices == ["cpu", "cpu"]
    assert [fold["images"] for fold in summary["groups"].values()] == [6, 6]
    assert load_model(output_directory / "fold-1").manifest.provenance.training_images == 5
    rerun = headcount(*command)
    assert (rerun.lines, "Training on" in rerun.err) == ([summary], False)
    assert sorted(path.name for path in output_directory.iterdir()) == ["fold-1", "fold-2"]
    assert headcount(*command, "--seed", 1).matches_error("fold-1", "--overwrite")


def draw_frames(seed, frame_count):
    rng = np.random.default_rng(seed)
    return [draw_scene(rng, int(rng.integers(10, 40)), (96, 160)) for _ in range(frame_count)]


@pytest.mark.parametrize("layout", ["ucsd", "worldexpo"])
def test_video_dataset_trains_and_evaluates_inside_its_roi(headcount, tmp_path, layout):
    data, model, test_frames = tmp_path / "data", tmp_path / "model", draw_frames(1, 4)
    if layout == "ucsd":
        write_ucsd(data, {3: draw_frames(0, 12), 7: test_frames})
        table = write_table(data, tmp_path / "table", kernel="fixed", sigma=3)
    else:
        write_worldexpo(write_worldexpo(data, "train", "100156", draw_frames(0, 12)), "test", "104207", test_frames)
        table = write_table(data, tmp_path / "table", kernel="perspective")
    global_state = (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist())
    recipe = load_recipe("finetune", passes=40, batch=4, quantize=False)
    run_training_job(TrainingJobConfig(table, model, recipe, load_model("mcnn-a")))
    assert (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist()) == global_state
    (summary,) = headcount("evaluate", table, "--model", model, "--json").lines
    true_counts = np.array([(heads_xy[:, 0] < 80).sum() for _, heads_xy in test_frames])
    images = sorted(data.glob("ucsdpeds/vidf/*7.y/*" if layout == "ucsd" else "test_frame/*/*"))
    counter = Counter(model)
    predicted_counts = [counter.count(image).density[:, :20].sum() for image in images]
    assert summary["mae"] == pytest.approx(np.abs(predicted_counts - true_counts).mean(), abs=1e-3)
    assert summary["mae"] < 0.25 * true_counts.mean()


def test_custom_network_trains_from_a_two_line_recipe_and_counts_without_its_source(scenes, tmp_path):
    def run_python(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (package := tmp_path / "my_package").mkdir()
    shutil.copy(Path(__file__).parents[1] / "support/custom_network.py", package / "nets.py")
    (tmp_path / "recipe.toml").write_text('architecture = "my_package.nets:AttentionNetwork"\npasses = 100\n')
    run_python("-m", "headcount", "train", scenes, "model", "--recipe", "recipe.toml", "--executor", "local")
    shutil.rmtree(package)
    script = (
        "import sys, headcount; print(headcount.evaluate_model(sys.argv[1], 'model', device='cpu').relative_error); "
        "assert 'torch' not in sys.modules"
    )
    assert float(run_python("-c", script, scenes)) < 0.3
