import numpy as np
import pytest

from headcount.datasets.splits import Split, split_annotations, split_folds
from headcount.errors import TrainingError
from headcount.tables.density_table import ImageAnnotation


def build_annotations(*hashes_and_splits, dataset="d"):
    labels = {"heads_xy": np.empty((0, 2)), "sigmas": np.empty(0), "roi": None, "scene": None, "size_hw": (9, 9)}
    return [
        ImageAnnotation(f"{n}.jpg", sha256, group=dataset, dataset=dataset, split=split, count=n + 1, **labels)
        for n, (sha256, split) in enumerate(hashes_and_splits)
    ]


def test_training_excludes_copies_of_test_and_validation_files():
    annotations = build_annotations(*[(str(n // 2), "train") for n in range(40)], ("3", "test"))
    split = split_annotations(annotations, 0.1)
    assert [item.sha256 for item in split.leaked] == ["3", "3"]
    assert len(split.validation) == 4
    assert not {item.sha256 for item in split.train} & {"3", *(item.sha256 for item in split.validation)}
    with pytest.raises(TrainingError, match="no training images"):
        split_annotations(annotations[-1:], 0.1)


def test_a_val_split_is_used_if_there_is_one():
    annotations = build_annotations(("a", "train"), ("b", "train"), ("c", "val"))
    assert split_annotations(annotations, 0.5) == Split(annotations[:2], annotations[2:], [])


def test_a_large_dataset_does_not_displace_a_small_one_from_validation():
    large = build_annotations(*[(f"l{n}", None) for n in range(5000)], dataset="large")
    small = build_annotations(*[(f"s{n}", None) for n in range(50)], dataset="small")
    assert [item.dataset for item in split_annotations(large + small, 0.1).validation] == ["large"] * 100 + [
        "small"
    ] * 5


def test_folds_are_seeded_even_and_disjoint():
    def get_fold_hashes(annotations, seed):
        return [{item.sha256 for item in fold} for fold in split_folds(annotations, 5, seed)]

    annotations = build_annotations(*[(str(n), None) for n in range(50)])
    folds = get_fold_hashes(annotations, 1)
    assert [len(fold) for fold in folds] == [10] * 5
    assert len(set().union(*folds)) == 50
    assert get_fold_hashes(annotations[::-1], 1) == folds != get_fold_hashes(annotations, 2)
