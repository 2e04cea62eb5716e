"""Select the initial, the trained or a personalized model by paired tests on a client's validation subjects."""

from collections.abc import Sequence

import numpy as np

from fvedge.evaluation.metrics import ScoreSet
from fvedge.runtime.utils.arrays import Array
from fvedge.training.checkpoint import Networks
from fvedge.training.fedpsfv.dataset import ClientDataset, FingerImages
from fvedge.training.fedpsfv.messages import ModelComparison, ModelSelection
from fvedge.training.fedpsfv.personalization import personalize_model
from fvedge.training.fedpsfv.validation import compute_block_scores, extract_templates

# A door operates far below the EER's FMR. This is the lowest FMR that a typical validation set can estimate.
SELECTION_FMR = 1e-3
_PERMUTATION_COUNT = 20_000


def select_model(initial: Networks, trained: Networks, dataset: ClientDataset) -> tuple[ModelSelection, Networks]:
    """Compare the models on the validation subjects that none of them was trained on.

    The trained model replaces the initial model, and a personalized model replaces the result, only if its FNMR is
    significantly lower. A model that is not deployable never replaces a deployable one.

    Args:
        initial: The output of `create_baseline_networks`.
        trained: The output of `create_final_networks`. Its `trained_on` includes that of `initial`.
        dataset: The client's images.

    Returns:
        The evidence, and the selected model.
    """
    fingers = dataset.validation_fingers
    seen_subjects = {finger.subject for finger in fingers if trained.trained_on.intersection(finger.image_digests)}
    fingers = [finger for finger in fingers if finger.subject not in seen_subjects]
    is_trained_eligible = not trained.deployment_failure or bool(initial.deployment_failure)
    selection = ModelSelection(is_trained_model_eligible=is_trained_eligible)
    if (selected_errors := _measure_subject_errors(initial, fingers)) is None:
        return selection, initial

    selected = most_accurate = initial
    if is_trained_eligible and (errors := _measure_subject_errors(trained, fingers)) is not None:
        selection = selection.model_copy(update={"trained": compare_errors(selected_errors, errors)})
        most_accurate = trained if errors.sum() < selected_errors.sum() else initial
        if selection.is_trained_model_selected:
            selected, selected_errors = trained, errors

    personalized = personalize_model(most_accurate, dataset.training_fingers)
    if not personalized or personalized.deployment_failure:
        return selection, selected
    if (errors := _measure_subject_errors(personalized, fingers)) is not None:
        selection = selection.model_copy(update={"personalized": compare_errors(selected_errors, errors)})
    return selection, personalized if selection.is_personalized_model_selected else selected


def compare_errors(baseline_errors: Array, candidate_errors: Array) -> ModelComparison:
    """Run a one-sided sign-flip permutation test on two results of `split_fnmr_by_subject`."""
    gains = baseline_errors - candidate_errors
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_PERMUTATION_COUNT, len(gains)))
    return ModelComparison(
        baseline_fnmr=round(float(baseline_errors.sum()), 9),
        candidate_fnmr=round(float(candidate_errors.sum()), 9),
        subject_count=len(gains),
        p_value=float(np.mean(signs @ gains >= gains.sum() - 1e-12)),  # the tolerance counts rounded ties
    )


def split_fnmr_by_subject(scores: ScoreSet, subject_count: int) -> Array | None:
    """Compute each subject's contribution to the FNMR at SELECTION_FMR, or at an FMR of 0 with too few pairs.

    Returns:
        Shape (subject_count,), or None without a genuine or an impostor pair.
    """
    if not (len(scores.genuine_scores) and len(scores.impostor_scores)):
        return None
    point = scores.find_operating_point(SELECTION_FMR)
    is_rejected = scores.genuine_scores <= (point.threshold if point else scores.impostor_scores.max())
    return np.bincount(scores.genuine_subjects, is_rejected, subject_count) / len(is_rejected)


def _measure_subject_errors(networks: Networks, fingers: Sequence[FingerImages]) -> Array | None:
    if not any(finger.rois for finger in fingers):
        return None
    scores = compute_block_scores(extract_templates(networks.encoder, fingers), fingers)[0]
    return split_fnmr_by_subject(scores, len({finger.subject for finger in fingers}))
