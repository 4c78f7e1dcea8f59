"""In-process training on CUDA. These tests use no Ray, no OpenVINO and no fixture of tests/conftest.py."""

import logging
import math

import numpy as np
import pytest

from headcount.datasets.synthetic import draw_scene, write_dataset
from headcount.devices import has_cuda
from headcount.inference.counter import Counter
from headcount.models.model_directory import load_model
from headcount.pipelines.train import TrainingJobConfig, run_training_job
from headcount.training.recipe import load_recipe

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "scenes"
    write_dataset(str(directory), train=12, test=2, size_hw=(96, 128))
    return directory


def build_job(dataset_directory, output_directory, recipe, **settings):
    return TrainingJobConfig(dataset_directory, output_directory, recipe, device="cuda", executor="local", **settings)


def count_scene(model_directory):
    """Return the predicted count of a scene with 15 people."""
    image, _ = draw_scene(np.random.default_rng(7), 15, (96, 128))
    return Counter(model_directory, device="cuda").count(np.asarray(image)).count


def test_mcnn_trains_through_both_stages_and_resumes(dataset_directory, tmp_path, caplog):
    recipe = load_recipe("demo", passes=16, column_share=0.25, quantize=False)
    job = build_job(dataset_directory, tmp_path / "model", recipe, checkpoint_seconds=0)
    stages = set()

    def interrupt_in_joint_stage(progress):
        stages.add(progress.detail.split()[0])
        if "joint" in stages:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training_job(job, interrupt_in_joint_stage)
    with caplog.at_level(logging.INFO, "headcount"):
        run_training_job(job)
    assert stages == {"columns", "joint"}
    assert "on 1 GPU worker" in caplog.text
    assert "Resuming after step" in caplog.text
    assert count_scene(tmp_path / "model") == pytest.approx(15, rel=0.5)


@pytest.mark.parametrize("architecture", ["mobilenet", "mobilenet-fpn", "dinov2"])
def test_architecture_trains_and_counts(dataset_directory, tmp_path, architecture):
    import torch

    recipe = load_recipe("base", architecture=architecture, passes=0.1, least_steps=10, batch=4, quantize=False)
    settings_before, updates = (torch.get_num_threads(), torch.backends.cudnn.benchmark), []
    torch.cuda.reset_peak_memory_stats()
    manifest = run_training_job(build_job(dataset_directory, tmp_path / "model", recipe), updates.append)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert (torch.get_num_threads(), torch.backends.cudnn.benchmark) == settings_before
    assert updates[-1].completed == updates[-1].total >= 10
    assert manifest.network.architecture == architecture
    assert math.isfinite(manifest.provenance.metrics["validation_mae"])
    assert count_scene(tmp_path / "model") > 0


def test_bundled_model_is_finetuned(dataset_directory, tmp_path):
    recipe = load_recipe("finetune", passes=16, quantize=False)
    job = build_job(dataset_directory, tmp_path / "model", recipe, initial_model=load_model("mcnn-b"))
    metrics = run_training_job(job).provenance.metrics
    assert metrics["validation_mae"] < metrics["starting_validation_mae"]
