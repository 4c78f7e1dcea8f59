"""Training jobs on an embedded Ray."""

import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from headcount.errors import ClusterError, TrainingError
from headcount.models.model_directory import load_model
from headcount.pipelines.train import TrainingJobConfig, run_training_job
from headcount.runtime import capacity, ray_compat
from headcount.training.callbacks import Validated
from headcount.training.recipe import load_recipe
from headcount.training.run import TrainingRun
from headcount.training.trainer import run_training
from support.local_training import CPU, get_initial_weights, load_annotations
from support.processes import wait_until

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A recipe with no batch statistics, no bfloat16 rounding, plain SGD, and a loss that only sys.path locates."""
    shutil.copy(Path(__file__).parents[1] / "support/faulty_loss.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield load_recipe(
        "default",
        passes=1,
        batch=2,
        column_share=0.5,
        norm_share=0,
        mixed_precision=False,
        quantize=False,
        loss="faulty_loss:compute_loss",
        crops={"size": 64},
        optimiser={"name": "sgd", "learning_rate": 1e-3},
    )
    sys.modules.pop("faulty_loss", None)


def train_with_faults(table, directory, recipe, *faults, **settings):
    if faults:
        (directory / "fault.json").write_text(json.dumps(faults))
    run_training_job(
        TrainingJobConfig(table, directory / "model", recipe, device="cpu", checkpoint_seconds=0, **settings)
    )


def wait_until_cpus_are_released():
    import ray

    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)


def test_failed_runs_resume_on_other_worker_counts_and_equal_one_workers_run(table, tmp_path, recipe, caplog):
    """The faults share one model, because each Ray Train run takes 20 s to start."""
    caplog.set_level(logging.INFO, "headcount")
    # There are more workers than crops in a batch.
    with pytest.raises(TrainingError, match=r"rank 1 raised ZeroDivisionError at .*faulty_loss.py:\d+: injected fault"):
        train_with_faults(table, tmp_path, recipe, {"kind": "exception", "rank": 1, "step": 4}, workers=3)
    wait_until_cpus_are_released()
    faults = {"kind": "sigkill", "rank": 0, "step": 11}, {"kind": "nan", "rank": 0, "step": 13}
    with pytest.raises(TrainingError, match="non-finite at step 14"):
        train_with_faults(table, tmp_path, recipe, *faults, workers=2)
    wait_until_cpus_are_released()
    distributed_maes = [record.args[1] for record in caplog.records if "validation MAE" in record.msg]
    train_with_faults(table, tmp_path, recipe, executor="local")
    first_message, *later_messages = (message for message in caplog.messages if message.startswith("Resuming"))
    assert first_message.endswith("in the columns stage.")
    assert later_messages == [f"Resuming after step {step}, in the joint stage." for step in (11, 13)]

    events = []
    reference_run = TrainingRun.create(str(tmp_path / "reference"), recipe, load_annotations(table))
    expected = run_training(reference_run, CPU, callback=events.append, checkpoint_seconds=1000)
    expected_maes = [event.mae for event in events if isinstance(event, Validated) and event.step <= 13]
    assert distributed_maes == pytest.approx(expected_maes, rel=1e-3)
    assert expected_maes
    actual = load_model(tmp_path / "model")
    for name, initial in get_initial_weights(table, tmp_path / "initial", recipe).items():
        expected_norm = np.linalg.norm(expected.weights[name] - initial)
        assert expected_norm > 0, name
        assert np.linalg.norm(actual.weights[name] - expected.weights[name]) < 5e-3 * expected_norm, name
    expected_mae = expected.manifest.provenance.metrics["validation_mae"]
    assert actual.manifest.provenance.metrics["validation_mae"] == pytest.approx(expected_mae, rel=1e-3)


def test_exception_in_the_progress_callback_stops_the_workers(table, tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training_job(TrainingJobConfig(table, tmp_path / "model", load_recipe("demo", passes=1e4)), interrupt)
    wait_until_cpus_are_released()


def test_raw_dataset_with_an_unreadable_image_is_an_error(headcount, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "train_data/images/IMG_3.jpg").write_bytes(b"")
    for executor in ("ray", "local"):
        assert headcount("train", data, tmp_path / executor, "--executor", executor).matches_error("IMG_3.jpg")


@pytest.mark.parametrize(
    ("has_pending_nodes", "expected_message"), [(True, "did not join the Ray cluster within 1 s"), (False, "has 0")]
)
def test_waiting_for_nodes_ends_and_withdraws_its_demand(monkeypatch, has_pending_nodes, expected_message):
    import ray

    status = ray_compat.AutoscalerStatus(is_autoscaling=True, has_pending_nodes=has_pending_nodes)
    assert not ray_compat.get_autoscaler_status().is_autoscaling
    monkeypatch.setattr(ray_compat, "get_autoscaler_status", lambda: status)
    monkeypatch.setattr(capacity, "list_live_nodes", lambda: [{"CPU": 0}])
    monkeypatch.setattr(capacity, "_LAUNCH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(capacity, "_NODE_START_TIMEOUT_SECONDS", 1 if has_pending_nodes else 60)
    with pytest.raises(ClusterError, match=expected_message):
        capacity.request_worker_resources(64, "cuda")
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
