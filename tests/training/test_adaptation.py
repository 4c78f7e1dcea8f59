import shutil

import numpy as np
import pytest
from PIL import Image

from headcount import Counter, train_model
from headcount.datasets.synthetic import draw_scene
from headcount.errors import TrainingError
from support.factories import write_file


@pytest.fixture(scope="module")
def teacher(table, tmp_path_factory):
    """A model of synthetic people, which the bundled models do not recognize."""
    directory = tmp_path_factory.mktemp("teacher") / "model"
    train_model(table, directory, recipe="demo", passes=25, validation_fraction=0.25, executor="local")
    return directory


@pytest.fixture
def frames(scenes, tmp_path):
    return shutil.copytree(scenes / "train_data/images", tmp_path / "frames")


def test_adaptation_learns_the_teachers_counts_and_includes_its_error(headcount, teacher, frames, tmp_path):
    Image.new("RGB", (128, 96)).save(frames / "black.jpg")
    write_file(frames / "corrupt.jpg", "not an image")
    (filled := draw_scene(np.random.default_rng(0), 12, (96, 128))[0]).paste((128, 128, 128), (0, 48, 128, 96))
    filled.save(frames / "filled.png")
    recipe = write_file(tmp_path / "short.toml", 'extends = "adapt"\nleast_steps = 100\n[crops]\nsize = 64')
    result = headcount("adapt", frames, tmp_path / "m", "--model", "mcnn-b", "--teacher", teacher, "--recipe", recipe)
    assert result.status == 0
    assert "black.jpg" in result.err
    assert "corrupt.jpg" in result.err
    assert "filled.png: the frame is corrupt" in result.err
    images = [draw_scene(np.random.default_rng(seed), 12, (96, 128))[0] for seed in range(100, 110)]
    results = {name: Counter(name).count_many(images) for name in ("mcnn-b", tmp_path / "m", teacher)}
    initial_mae, adapted_mae, _ = (np.mean([abs(item.count - 12) for item in items]) for items in results.values())
    assert adapted_mae < 0.5 * initial_mae
    adapted_manifest, teacher_manifest = (Counter(name).model.manifest for name in (tmp_path / "m", teacher))
    assert adapted_manifest.interval.factor > 0.95 * teacher_manifest.interval.factor
    assert adapted_manifest.provenance.training_data == "model-labelled frames, scenes, shanghaitech-b"


def test_the_default_teacher_is_accurate(headcount, tmp_path, monkeypatch):
    def raise_teacher_name(job, teacher, *_):
        raise TrainingError(f"the teacher is {teacher.name}")

    monkeypatch.setattr("headcount.api.training.run_adaptation_job", raise_teacher_name)
    assert headcount("adapt", tmp_path, tmp_path / "m").matches_error("the teacher is accurate")


def test_too_few_distinct_frames_are_an_error(headcount, teacher, frames, tmp_path):
    shutil.copy(frames / "IMG_1.jpg", frames / "IMG_2.jpg")
    assert headcount("adapt", frames, tmp_path / "m", "--teacher", teacher).matches_error("12 distinct", "has 11")
