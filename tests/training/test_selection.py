import numpy as np
import pytest
import torch

from fvedge.evaluation.metrics import ScoreSet
from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.fedpsfv import (
    ClientDataset,
    GalleryCredentials,
    ModelSelection,
    Settings,
    format_selection,
    load_simulation_datasets,
)
from fvedge.training.fedpsfv.selection import compare_errors, select_model, split_fnmr_by_subject

SUBJECT_COUNT = 16


def create_errors(failing_subject_count):
    """Return the FNMR terms of 20 genuine scores per subject. Half of them are errors for each failing subject."""
    subjects = np.repeat(np.arange(SUBJECT_COUNT), 20)
    is_error = (subjects < failing_subject_count) & (np.arange(len(subjects)) % 2 == 0)
    scores = ScoreSet(np.where(is_error, 0.0, 1.0), subjects, np.full(len(subjects), 0.5), subjects)
    return split_fnmr_by_subject(scores, SUBJECT_COUNT)


@pytest.mark.parametrize(
    ("initial_failure_count", "trained_failure_count", "expected_text"),
    [
        (8, 0, "selected the trained model: the trained model's validation FNMR is lower (0% against 25.00%"),
        (4, 0, "selected the initial model: the trained model's validation FNMR is not significantly lower"),
        (4, 4, "selected the initial model: the trained model's validation FNMR is not lower"),
        (0, 8, "selected the initial model: the trained model's validation FNMR is not lower"),
    ],
    ids=["significant", "too few subjects", "tie", "regression"],
)
def test_compare_errors_requires_significant_improvement(initial_failure_count, trained_failure_count, expected_text):
    comparison = compare_errors(create_errors(initial_failure_count), create_errors(trained_failure_count))
    assert expected_text in format_selection("north", ModelSelection(trained=comparison), Settings())


def test_split_fnmr_by_subject_allows_one_false_match_in_a_thousand():
    impostor_scores = np.arange(2000.0)
    scores = ScoreSet(np.array([1997.5, 1997.0]), np.array([0, 1]), impostor_scores, np.zeros(2000, int))
    assert split_fnmr_by_subject(scores, 2).tolist() == [0, 0.5]


@pytest.fixture(scope="module")
def fingers(client_directories):
    (dataset,) = load_simulation_datasets(client_directories[:1], GalleryCredentials())
    return dataset.training_fingers + dataset.validation_fingers + dataset.test_fingers


def test_select_model_selects_accurate_model_in_either_role(fingers):
    accurate, inaccurate, dataset = load_checkpoint(), load_checkpoint(), ClientDataset("north", [], fingers)
    inaccurate.encoder.whitening.kernel.normal_(generator=torch.Generator().manual_seed(0))
    inaccurate.encoder.whitening.mean += 100  # the offset dominates every vein map
    assert select_model(inaccurate, accurate, dataset)[1] is accurate
    assert select_model(accurate, inaccurate, dataset)[1] is accurate


def test_select_model_excludes_subjects_seen_in_training(fingers):
    trained = load_checkpoint()
    trained.trained_on = frozenset(finger.image_digests[0] for finger in fingers[:7])
    assert select_model(load_checkpoint(), trained, ClientDataset("north", [], fingers))[0].trained.subject_count == 3
    assert select_model(load_checkpoint(), trained, ClientDataset("north", [], fingers[:7]))[0].trained is None
