import math
import random

import pytest
import torch
from sklearn.metrics import roc_auc_score

from fvedge.runtime.errors import StorageError
from fvedge.training.fedpsfv import FingerImages, PrototypeAggregator
from fvedge.training.fedpsfv.prototype_aggregation import compute_group_sums, compute_noisy_means

BASIS = torch.eye(512)
SHARED_ID = "ab" * 32


def create_fingers(count, shared_index=None):
    """Return fingers with three images each, four per subject."""
    return [
        FingerImages(f"{index // 4:03}", [None] * 3, [], shared_id=SHARED_ID if index == shared_index else None)
        for index in range(count)
    ]


@pytest.fixture
def aggregate_rows(tmp_path):
    def run_aggregator(group_size, prototypes, shared_index=None, file_name="release"):
        aggregator = PrototypeAggregator(group_size, tmp_path / file_name)
        return aggregator.aggregate_prototypes(lambda: prototypes, create_fingers(len(prototypes), shared_index))

    return run_aggregator


@pytest.mark.parametrize(("group_size", "row_count"), [(None, 1), (1, 70), (16, 5), (70, 1)])
def test_aggregator_sends_shared_finger_and_one_row_per_group(aggregate_rows, group_size, row_count):
    rows, shared_fingers = aggregate_rows(group_size, BASIS[:70], shared_index=5)
    assert (len(rows), shared_fingers) == (row_count, {SHARED_ID: (0, 3)})
    assert torch.equal(rows[0], BASIS[5])


def test_aggregator_is_identity_for_group_size_1(aggregate_rows):
    assert torch.equal(aggregate_rows(1, BASIS[:15])[0], BASIS[:15])


def test_aggregator_repeats_first_release_after_restart_and_model_change(aggregate_rows):
    assert torch.equal(aggregate_rows(16, BASIS[:32])[0], aggregate_rows(8, BASIS[32:64])[0])


def test_aggregator_noise_is_independent_of_inputs(aggregate_rows):
    first, second = (aggregate_rows(16, BASIS[:16], file_name=name)[0][0] for name in ("first", "second"))
    assert abs(first @ second) < 0.3


def test_aggregator_rejects_corrupt_release(aggregate_rows, tmp_path):
    (tmp_path / "release").write_bytes(b"truncated")
    with pytest.raises(StorageError, match="is corrupt"):
        aggregate_rows(16, BASIS[:16])


@pytest.mark.parametrize(("scale", "expected_norm"), [(1, 1), (100, 1), (math.nan, 0)])
def test_group_sums_change_by_at_most_unit_norm_per_subject(scale, expected_norm):
    prototypes = torch.cat([scale * BASIS[:4], BASIS[4:70]])
    subjects = [finger.subject for finger in create_fingers(70)]
    difference = compute_group_sums(prototypes, subjects, 4) - compute_group_sums(prototypes[4:], subjects[4:], 4)
    assert difference.norm().item() == pytest.approx(expected_norm)


def test_noisy_means_limit_auc_of_attacker_with_exact_prototypes():
    """Each row is a trial, in which the subject's vector is either the only term of the sum or absent."""
    is_member = torch.arange(4000) % 2
    means = compute_noisy_means(is_member[:, None] * BASIS[0, :32], random.Random(0))
    assert roc_auc_score(is_member, means[:, 0]) == pytest.approx(0.55, abs=0.02)
