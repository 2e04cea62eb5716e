"""`fvedge evaluate`: the verification and identification error rates of one model on one dataset."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from fvedge.evaluation.acquisition import UNREADABLE_REASON, Capture, acquire_samples, get_subject_indices
from fvedge.evaluation.datasets import Dataset, Split, select_test_subjects
from fvedge.evaluation.identification import Attempt, IdentificationResult, OpenSetEvaluator, compute_attempt_rate
from fvedge.evaluation.metrics import Rate
from fvedge.evaluation.provenance import read_image_digests
from fvedge.evaluation.results import (
    SESSION_RELATIONS,
    Evaluation,
    EvaluationSummary,
    GalleryMetrics,
    IdentificationMetrics,
    VerificationMetrics,
)
from fvedge.evaluation.verification import PairScores, compare_all_pairs
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.matching import DEFAULT_FPIR, check_fpir

TARGET_FMRS = (1e-2, 1e-3, 1e-4, 1e-5)


def evaluate_dataset(
    extractor: Extractor,
    dataset: Dataset,
    split: Split = Split.TEST,
    fpir: float = DEFAULT_FPIR,
    contrast: float = 1.0,
    backend: str | None = None,
) -> Evaluation:
    """Run the 1:1 and 1:N protocols.

    Args:
        extractor: The model and backend under test.
        dataset: The labeled images.
        split: The subjects of the 1:1 protocol. The 1:N protocol uses all subjects, except with `Split.TRAIN`, which
            reads no bona fide image of a test subject. A dataset that cannot be split is evaluated as `Split.ALL`.
        fpir: Target false positive identification rate.
        contrast: Contrast factor in (0, 1], applied to every image.
        backend: The backend names for the 1:N searches, or None for the fastest available.

    Returns:
        The metrics and the underlying scores.

    Raises:
        InvalidInputError: `fpir` or `contrast` is out of range.
    """
    check_fpir(fpir)
    if not 0 < contrast <= 1:
        raise InvalidInputError(f"contrast must be in (0, 1], got {contrast}.")
    verification_split = split if select_test_subjects(dataset.subjects) else Split.ALL
    identification_split = Split.TRAIN if verification_split is Split.TRAIN else Split.ALL

    captures = acquire_samples(extractor, dataset, dataset.select_samples(identification_split), contrast)
    attack_captures = acquire_samples(extractor, dataset, dataset.attack_samples, contrast)
    training_digests = read_image_digests(extractor.model.metadata)
    seen_subjects = {capture.subject_index for capture in captures if capture.image_digest in training_digests}

    verification_samples = set(dataset.select_samples(verification_split))
    verification_captures = [capture for capture in captures if capture.sample in verification_samples]
    pair_scores = compare_all_pairs(
        [capture.template for capture in verification_captures],
        np.array([capture.finger_index for capture in verification_captures]),
        f"{dataset.name}: pairs",
    )
    verification = _compute_verification_metrics(verification_split, verification_captures, pair_scores, seen_subjects)

    with closing(OpenSetEvaluator(extractor.model, backend, fpir, captures, dataset.name)) as evaluator:
        identification_result = evaluator.evaluate_full_gallery()
        identification = _compute_identification_metrics(
            identification_split, evaluator, identification_result, attack_captures, seen_subjects, fpir
        )

    failures = np.array([capture.template is None for capture in captures])
    failure_counts = Counter(capture.failure_reason for capture in captures if capture.failure_reason)
    summary = EvaluationSummary(
        dataset_name=dataset.name,
        layout=dataset.layout,
        model_digest=extractor.model.digest,
        backend=extractor.backend,
        contrast=contrast,
        notes=_collect_notes(dataset, captures, split, verification, identification),
        failure_to_acquire_rate=Rate.from_events(failures, get_subject_indices(captures)),
        failure_counts=dict(failure_counts.most_common()),
        verification=verification,
        identification=identification,
    )
    return Evaluation(summary, captures, verification_captures, pair_scores, identification_result)


def _compute_verification_metrics(
    split: Split, captures: list[Capture], pair_scores: PairScores, seen_subjects: set[int]
) -> VerificationMetrics:
    subject_indices = get_subject_indices(captures)
    score_set = pair_scores.to_score_set(subject_indices)
    points_by_fmr = {fmr: score_set.find_operating_point(fmr) for fmr in TARGET_FMRS}
    point_at_1_percent = points_by_fmr[1e-2]
    sessions = np.array([capture.sample.session for capture in captures])
    is_cross_session = sessions[pair_scores.probe_indices] != sessions[pair_scores.reference_indices]
    eers_by_session = {
        name: pair_scores.select_pairs(is_cross_session == value).to_score_set(subject_indices).compute_eer()
        for name, value in SESSION_RELATIONS.items()
        if is_cross_session.any()
    }
    return VerificationMetrics(
        split=split,
        subject_count=len(set(subject_indices)),
        seen_subject_count=len(seen_subjects & set(subject_indices.tolist())),
        finger_count=len({capture.finger_index for capture in captures}),
        image_count=len(captures),
        eer=score_set.compute_eer(),
        embedding_eer=pair_scores.to_score_set(subject_indices, use_embedding=True).compute_eer(),
        tar_at_far_1_percent=point_at_1_percent.false_rejects.complement if point_at_1_percent else None,
        points_by_fmr=points_by_fmr,
        fnmrs_by_fmr={
            fmr: score_set.compute_fnmr(point.threshold) if point else None for fmr, point in points_by_fmr.items()
        },
        eers_by_session=eers_by_session,
    )


def _compute_identification_metrics(
    split: Split,
    evaluator: OpenSetEvaluator,
    result: IdentificationResult,
    attack_captures: list[Capture],
    seen_subjects: set[int],
    fpir: float,
) -> IdentificationMetrics:
    enrolled_fingers = set(evaluator.enrolled_fingers)
    attacks = evaluator.search_probes(
        capture for capture in attack_captures if capture.finger_index in enrolled_fingers
    )
    finger_subjects = get_subject_indices([captures[0] for captures in evaluator.captures_by_finger.values()])
    enrollment_failures = np.array([index not in enrolled_fingers for index in evaluator.captures_by_finger])
    score_set = result.to_score_set()
    target_fpirs = sorted({1e-2, fpir}, reverse=True)
    return IdentificationMetrics(
        split=split,
        subject_count=len(set(finger_subjects)),
        seen_subject_count=len(seen_subjects),
        target_fpir=fpir,
        failure_to_enroll_rate=Rate.from_events(enrollment_failures, finger_subjects),
        full_gallery=_compute_gallery_metrics(result),
        small_galleries=list(map(_compute_gallery_metrics, evaluator.evaluate_small_galleries())),
        unseen_subjects=_compute_gallery_metrics(result.exclude_subjects(seen_subjects)) if seen_subjects else None,
        points_by_fpir={target: score_set.find_operating_point(target) for target in target_fpirs},
        attack_accept_rate=compute_attempt_rate(attacks, lambda attempt: attempt.is_accepted) if attacks else None,
        apcer=_compute_pad_pass_rate(attacks) if attacks else None,
        bpcer=_compute_pad_pass_rate([item for item in result.mated_attempts if item.is_correct_subject]).complement,
        suspected_duplicates=evaluator.suspected_duplicates,
    )


def _compute_pad_pass_rate(attempts: Sequence[Attempt]) -> Rate:
    matched_attempts = [attempt for attempt in attempts if attempt.is_matched]
    return compute_attempt_rate(matched_attempts, lambda attempt: attempt.is_accepted)


def _compute_fnir(attempts: Sequence[Attempt]) -> Rate:
    return compute_attempt_rate(attempts, lambda attempt: not (attempt.is_accepted and attempt.is_correct_subject))


def _compute_gallery_metrics(result: IdentificationResult) -> GalleryMetrics:
    has_sessions = any(attempt.is_cross_session for attempt in result.mated_attempts)
    return GalleryMetrics(
        gallery_size=result.gallery_size,
        fnir=_compute_fnir(result.mated_attempts),
        misidentification_rate=compute_attempt_rate(
            result.mated_attempts, lambda attempt: attempt.is_accepted and not attempt.is_correct_subject
        ),
        fpir=compute_attempt_rate(result.non_mated_attempts, lambda attempt: attempt.is_accepted),
        fnirs_by_session={
            name: _compute_fnir([attempt for attempt in result.mated_attempts if attempt.is_cross_session == value])
            for name, value in SESSION_RELATIONS.items()
            if has_sessions
        },
    )


def _collect_notes(
    dataset: Dataset,
    captures: list[Capture],
    requested_split: Split,
    verification: VerificationMetrics,
    identification: IdentificationMetrics,
) -> list[str]:
    """List the caveats that affect the interpretation of the metrics."""
    notes = []
    if verification.split is not requested_split:
        notes.append("The dataset is not split: it has too few subjects, or their labels are not numeric.")
    if len(dataset.subjects) == 1:
        notes.append("The dataset has one subject, so each finger counts as a subject.")
    for protocol, metrics in (("verification", verification), ("identification", identification)):
        if metrics.seen_subject_count:
            notes.append(
                f"The model was trained on {metrics.seen_subject_count} of the {metrics.subject_count} subjects in the"
                f" {protocol} protocol, so those rates are optimistically biased."
            )
    if paths := [capture.sample.path for capture in captures if capture.failure_reason == UNREADABLE_REASON]:
        notes.append(f"Unreadable files count as failures to acquire: {len(paths)}, such as {paths[0]}.")
    if paths := list(dataset.unmatched_paths):
        notes.append(f"Images that do not match the layout are excluded: {len(paths)}, such as {paths[0]}.")
    digest_counts = Counter(capture.image_digest for capture in captures if capture.image_digest)
    if paths := [capture.sample.path for capture in captures if digest_counts[capture.image_digest or ""] > 1]:
        notes.append(f"Exact duplicate images bias the rates: {len(paths)}, such as {paths[0]}.")
    return notes
