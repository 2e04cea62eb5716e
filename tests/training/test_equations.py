"""Each FedPSFV equation, against independently calculated values."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

from fvedge.training.fedpsfv import equations


def compute_example_loss(remote_prototypes, duplicate_class_indices):
    """Return the loss of one sample of class 0, with cosines of 0.8 to class 0 and 0.6 to class 1."""
    embeddings, classifier = tensor([[4.0, 3, 0]]), tensor([[2.0, 0, 0], [0, 5, 0]], requires_grad=True)
    return equations.compute_edge_adavein_loss(
        embeddings, tensor([0]), tensor([0.0]), classifier, remote_prototypes, tensor(duplicate_class_indices)
    )


def test_edge_intensity_sums_gradient_below_threshold():
    # A step of 10 gives 4 x 10 on the two adjacent rows. A step of 30 gives 120, which exceeds T and counts as 0.
    roi = np.repeat(np.uint8([0, 0, 0, 10, 10, 10, 40, 40, 40])[:, None], 5, axis=1)
    assert equations.compute_edge_intensity(roi) == 2 * 5 * 40


def test_class_means_average_rows_by_label():
    embeddings = tensor([[1.0, 0], [0, -1], [0, 1]])
    assert equations.compute_class_means(embeddings, tensor([0, 1, 0])).tolist() == [[0.5, 0.5], [0, -1]]


def test_quality_is_sigmoid_of_scaled_intensity():
    # The scaled intensities 0, 0.25, 0.5, 1 give 100 / (1 + e^5), 100 / (1 + e^2.5), 50 and 100 / (1 + e^-5).
    qualities = equations.compute_quality(tensor([200.0, 300, 400, 600]))
    assert qualities.tolist() == pytest.approx([0.6693, 7.5858, 50, 99.3307], abs=1e-3)


def test_quality_is_50_for_equal_intensities():
    assert equations.compute_quality(tensor([7.0, 7.0])).tolist() == [50, 50]


def test_quality_indicator_is_scaled_z_score():
    assert equations.compute_quality_indicator(tensor([20.0, 80])).tolist() == pytest.approx([-0.33, 0.33])


def test_quality_indicator_clips_outliers():
    # The z-scores are 4 and -0.25, and 4 x 0.33 is clipped to 1.
    indicator = equations.compute_quality_indicator(tensor([100.0] + [0] * 16))
    assert indicator[:2].tolist() == pytest.approx([1, -0.0825])


@pytest.mark.parametrize("qualities", [torch.full((48,), 99.3307), tensor([3.0])])
def test_quality_indicator_is_zero_for_equal_qualities(qualities):
    assert not equations.compute_quality_indicator(qualities).any()


def test_margin_shifts_from_angular_to_additive_with_quality():
    # At 60 degrees (1.0472 rad): cos(1.4472) - 0, cos(1.0472) - 0.4 and cos(0.6472) - 0.8.
    logits = equations.apply_margin(torch.full((3,), 0.5), tensor([-1.0, 0, 1]))
    assert logits.tolist() == pytest.approx([0.12328, 0.1, -0.00222], abs=1e-4)


def test_loss_includes_remote_prototypes_in_denominator():
    prototypes = tensor([[0.4, 0, 0.3]])  # cosine 0.64
    target, local, remote = (math.exp(equations.LOGIT_SCALE * cosine) for cosine in (0.8 - 0.4, 0.6, 0.64))
    local_loss, extended_loss = compute_example_loss(prototypes[:0], []), compute_example_loss(prototypes, [-1])
    assert local_loss.item() == pytest.approx(-math.log(target / (target + local)), rel=1e-5)
    assert extended_loss.item() == pytest.approx(-math.log(target / (target + local + remote)), rel=1e-5)


def test_loss_has_no_gradient_for_remote_prototypes():
    prototypes = tensor([[0.4, 0, 0.3]], requires_grad=True)
    compute_example_loss(prototypes, [-1]).backward()
    assert prototypes.grad is None


def test_loss_masks_duplicate_prototype_for_its_class_only():
    prototypes = tensor([[0.4, 0, 0.3]])
    local_loss, extended_loss = compute_example_loss(prototypes[:0], []), compute_example_loss(prototypes, [-1])
    assert compute_example_loss(prototypes, [0]).item() == pytest.approx(local_loss.item())
    assert compute_example_loss(prototypes, [1]).item() == pytest.approx(extended_loss.item())


def test_average_weights_is_weighted_by_image_count():
    client_weights = [{"w": tensor([0.0, 0.1])}, {"w": tensor([8.0, 0.1])}]
    assert torch.equal(equations.average_weights(client_weights, [300, 100])["w"], tensor([2.0, 0.1]))


def test_merge_prototypes_is_weighted_by_image_count():
    # (6/8 x [1, 0] + 2/8 x [0, 1]) / 2
    assert equations.merge_prototypes(torch.eye(2), tensor([6, 2])).tolist() == [0.375, 0.125]
