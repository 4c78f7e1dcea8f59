"""The trainer, in process."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from headcount import Counter
from headcount.errors import OutputExistsError, SettingsError, TrainingError
from headcount.models.model_directory import load_model
from headcount.models.registry import load_network
from headcount.training.callbacks import Resumed, StepCompleted
from headcount.training.dataloader import CropBatches
from headcount.training.recipe import list_recipe_names, load_recipe
from headcount.training.run import TrainingRun
from headcount.training.trainer import Trainer, run_training
from support.local_training import CPU, load_annotations


class InterruptedTrainingError(Exception):
    pass


@pytest.fixture(scope="module")
def annotations(table):
    return load_annotations(table)


@pytest.fixture
def create_run(annotations, tmp_path):
    def create_training_run(directory="model", name="demo", initial_model=None, **overrides):
        run = TrainingRun.create(str(tmp_path / directory), load_recipe(name, **overrides), annotations, initial_model)
        run.prepare_directory(overwrite=False)
        return run

    return create_training_run


@pytest.fixture(scope="module")
def trained_run(annotations, tmp_path_factory):
    recipe = load_recipe("demo", passes=30, validation_share=0.25)
    run = TrainingRun.create(str(tmp_path_factory.mktemp("trained")), recipe, annotations)
    run.save_result(train_network(run))
    return run


def train_network(run, callback=lambda event: None, checkpoint_seconds=1000):
    return run_training(run, CPU, callback=callback, checkpoint_seconds=checkpoint_seconds)


def fit_network(run, callback=lambda event: None):
    """Train without exporting, and return the network."""
    trainer = Trainer(run, CPU, callback)
    trainer.fit(checkpoint_seconds=1000, loader_workers=0)
    return trainer.network


def train_until(run, last_step):
    def interrupt_training(event):
        if isinstance(event, StepCompleted) and event.step == last_step:
            raise InterruptedTrainingError

    with pytest.raises(InterruptedTrainingError):
        train_network(run, interrupt_training, checkpoint_seconds=0)


def test_the_default_recipe_learns_to_count(trained_run):
    validation_mae = load_model(trained_run.output_directory).manifest.provenance.metrics["validation_mae"]
    assert validation_mae < 0.2 * np.mean([item.count for item in trained_run.validation])
    counter = Counter(trained_run.output_directory)
    errors = [abs(counter.count(item.uri).count - item.count) for item in trained_run.validation]
    assert np.mean(errors) == pytest.approx(validation_mae, abs=0.15)


@pytest.mark.parametrize("name", [name for name in list_recipe_names() if not load_recipe(name).pretrained])
def test_every_recipe_updates_all_weights(create_run, name):
    run = create_run(name=name, passes=0.1, batch=2)
    initial = Trainer(run, CPU, lambda event: None).network
    for before, after in zip(initial.parameters(), fit_network(run).parameters(), strict=True):
        assert after.isfinite().all()
        assert before.ndim == 1 or not torch.equal(before, after)


@pytest.mark.parametrize(("last_step", "stage"), [(2, "columns"), (4, "joint"), (8, "joint")])
def test_a_resumed_run_ends_with_the_same_weights(create_run, last_step, stage):
    overrides = {"passes": 3, "column_share": 0.34, "norm_share": 0.55}
    expected = fit_network(create_run("uninterrupted", **overrides))
    train_until(create_run(**overrides), last_step)
    events = []
    actual = fit_network(create_run(**overrides), events.append)
    assert events[0] == Resumed(last_step, stage)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_resumed_run_has_complete_curves(create_run):
    train_until(run := create_run(passes=3, column_share=0.34), 6)
    metrics = train_network(run).manifest.provenance.metrics
    curves = EventAccumulator(run.tensorboard_uri).Reload()
    steps = [scalar.step for tag in ("loss/large", "loss/joint") for scalar in curves.Scalars(tag)]
    assert steps == list(range(1, run.total_steps + 1))
    assert curves.Scalars("validation_joint/mae")[-1].value == pytest.approx(metrics["validation_mae"])


def test_a_run_that_fails_after_its_last_step_resumes_without_quantization(create_run):
    fit_network(run := create_run(passes=0.1))
    events = []
    train_network(create_run(passes=0.1, quantize=False), events.append)
    assert events == [Resumed(run.total_steps, "joint")]


def test_another_recipe_does_not_resume_or_delete_a_run(create_run):
    train_until(create_run(), 1)
    with pytest.raises(OutputExistsError, match="unfinished run"):
        create_run(seed=1)


def test_columns_are_independent_during_pretraining(create_run):
    run, results = create_run(column_share=0.5), []
    for sign in (1, -1):
        trainer = Trainer(run, CPU, lambda event: None)
        for parameter in trainer.network.columns["small"].parameters():
            parameter.data *= sign
        batches = CropBatches(run.recipe, trainer.config, run.train, run.total_steps)
        for step in range(run.schedule.column_steps):
            trainer.train_step(batches.build_batch(step))
        results.append(trainer.network.columns["large"].state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_masked_cells_give_no_gradient(create_run):
    run = create_run(column_share=0)
    trainer = Trainer(run, CPU, lambda event: None)
    batch = CropBatches(run.recipe, trainer.config, run.train, run.total_steps).build_batch(0)
    trainer.train_step(batch._replace(mask=batch.mask * 0))
    assert not any(parameter.grad.any() for parameter in trainer.network.parameters())


def test_training_leaves_torch_settings_unchanged(create_run):
    rng_state = torch.get_rng_state()
    train_network(create_run(passes=0.1))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("name", "optimizer", "message"),
    [
        ("paper", {"learning_rate": 0.01}, "collapsed"),
        ("demo", {"bias_rate": 50, "learning_rate": 5}, "collapsed|non-finite"),
    ],
)
def test_an_excessive_learning_rate_is_reported(create_run, name, optimizer, message):
    with pytest.raises(TrainingError, match=f"({message}).*lower the learning rate"):
        train_network(create_run(name=name, optimiser=optimizer, passes=3))


def test_a_non_finite_loss_keeps_a_finite_checkpoint(create_run):
    run = create_run(optimiser={"name": "sgd", "learning_rate": 1e20}, passes=3)
    with pytest.raises(TrainingError, match="non-finite"):
        train_network(run, checkpoint_seconds=0)
    assert all(tensor.isfinite().all() for tensor in torch.load(run.checkpoint_uri)["objective"].values())


@pytest.mark.parametrize("layers", ["all", "last-two"])
def test_finetuning_changes_only_the_selected_layers(create_run, layers):
    initial = load_network(initial_model := load_model("mcnn-a"))
    run = create_run(name="finetune", initial_model=initial_model, layers=layers, passes=2)
    kernels = [
        pair for pair in zip(initial.parameters(), fit_network(run).parameters(), strict=True) if pair[0].ndim == 4
    ]
    assert sum(not torch.equal(*pair) for pair in kernels) == {"all": 13, "last-two": 4}[layers]
    assert run.build_provenance({}).training_data == "scenes, shanghaitech-a"


def test_harmful_finetuning_keeps_the_initial_weights_and_recalibrates(create_run, trained_run):
    initial = load_model(trained_run.output_directory)
    initial = replace(initial, manifest=initial.manifest.model_copy(update={"drift": {"bfloat16": 0.001}}))
    optimizer = {"learning_rate": 1e-9, "bias_rate": 0.03}
    overrides = {"name": "finetune", "initial_model": initial, "passes": 0.1, "optimiser": optimizer}
    metrics = train_network(create_run("forced", fall_back=False, **overrides)).manifest.provenance.metrics
    assert metrics["validation_mae"] > metrics["starting_validation_mae"]
    run = create_run(**overrides)
    manifest = run.save_result(train_network(run))
    metrics = manifest.provenance.metrics
    assert (manifest.weights_hash, manifest.drift) == (initial.manifest.weights_hash, {"bfloat16": 0.001})
    assert metrics["rejected_validation_mae"] > metrics["validation_mae"] == metrics["starting_validation_mae"]
    assert manifest.provenance.recipe == initial.manifest.provenance.recipe
    assert manifest.interval.images == 3


def test_a_student_learns_from_a_teacher_and_unlabelled_images_alone(create_run, trained_run, scenes, tmp_path):
    images = shutil.copytree(scenes / "train_data/images", tmp_path / "unlabelled")
    shutil.copy(scenes / "test_data/images/IMG_1.jpg", images / "copy-of-a-test-image.jpg")
    distillation = {"teacher": trained_run.output_directory, "unlabelled_images": str(images), "label_weight": 0}
    run = create_run(passes=15, validation_share=0.25, columns=["small"], column_share=0, distillation=distillation)
    assert len(run.unlabelled) == len(run.train)
    provenance = train_network(run).manifest.provenance
    assert provenance.metrics["validation_mae"] < 0.25 * np.mean([item.count for item in run.validation])
    assert provenance.training_data == "scenes, unlabelled"


def test_cached_outputs_of_the_teacher_equal_recomputed_ones(create_run, annotations):
    distillation = {"teacher": "default", "batch_fraction": 0.5, "repeat_steps": 2, "feature_weight": 1}
    overrides = {"passes": 0.001, "least_steps": 5, "batch": 2, "distillation": distillation}
    run = create_run(name="finetune", initial_model=load_model("default"), **overrides)
    trainer, resumed_trainer = (Trainer(run, CPU, lambda event: None) for _ in range(2))
    batches = CropBatches(run.recipe, trainer.config, annotations, run.total_steps)
    teacher_calls = []
    trainer._teacher.head.register_forward_hook(lambda *arguments: teacher_calls.append(arguments))
    for step in range(run.total_steps):
        trainer.train_step(batches.build_batch(step))
        resumed_trainer._objective._teacher_cache.clear()
        resumed_trainer.train_step(batches.build_batch(step))
    assert len(teacher_calls) == 2
    torch.testing.assert_close(trainer.network.state_dict(), resumed_trainer.network.state_dict(), rtol=0, atol=0)


def test_the_feature_loss_starts_near_its_weight_for_a_trained_student(create_run, annotations):
    def compute_first_loss(feature_weight):
        distillation = {"teacher": "default", "feature_weight": feature_weight}
        run = create_run(name="finetune", initial_model=load_model("default"), batch=1, distillation=distillation)
        trainer = Trainer(run, CPU, lambda event: None)
        batch = CropBatches(run.recipe, trainer.config, annotations, 1).build_batch(0)
        return (trainer._objective(batch, 0) / batch.weight).item()

    assert 1 < compute_first_loss(1) - compute_first_loss(0) < 2


def test_thinning_without_negative_images_is_an_error(create_run):
    with pytest.raises(SettingsError, match="thinning_probability needs a training image without people"):
        create_run(crops={"thinning_probability": 0.5})


def test_a_dataset_without_a_weight_is_an_error(create_run):
    with pytest.raises(SettingsError, match=r"weights to other, .* from scenes"):
        create_run(datasets={"other": {"weight": 1}})
