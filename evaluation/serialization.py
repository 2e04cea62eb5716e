"""The published output formats of `fvedge evaluate`. The keys and columns here are stable across releases."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fvedge.evaluation.identification import SuspectedDuplicate
from fvedge.evaluation.metrics import EqualErrorRate, OperatingPoint, Rate
from fvedge.evaluation.results import (
    Evaluation,
    EvaluationSummary,
    GalleryMetrics,
    IdentificationMetrics,
    VerificationMetrics,
)

SCORE_COLUMNS = ("kind", "probe", "reference", "score")


def format_summary_json(summary: EvaluationSummary) -> str:
    """Serialize a summary for `--json`.

    Args:
        summary: The metrics of one dataset.

    Returns:
        A JSON object on a single line.
    """
    return json.dumps(summary, default=_encode_result)


def _encode_result(value: object) -> Mapping[str, object]:
    """Map one result object to its published keys. `json.dumps` calls this again for nested results."""
    match value:
        case Rate():
            return {
                "rate": value.rate,
                "count": value.count,
                "total": value.total,
                "low": value.low,
                "high": value.high,
            }
        case OperatingPoint():
            return {
                "threshold": value.threshold,
                "false_accepts": value.false_accepts,
                "false_rejects": value.false_rejects,
            }
        case EqualErrorRate():
            return {"rate": value.rate, "low": value.low, "high": value.high, "at": value.operating_point}
        case VerificationMetrics():
            return {
                "side": value.split.value,
                "people": value.subject_count,
                "people_trained_on": value.seen_subject_count,
                "fingers": value.finger_count,
                "images": value.image_count,
                "eer": value.eer,
                "embedding_eer": value.embedding_eer,
                "tar_at_far_1_percent": value.tar_at_far_1_percent,
                "at_fmr": value.points_by_fmr,
                "fnmr_at_fmr": value.fnmrs_by_fmr,
                "eer_by_session": value.eers_by_session,
            }
        case GalleryMetrics():
            return {
                "fingers": value.gallery_size,
                "refused": value.fnir,
                "misidentified": value.misidentification_rate,
                "strangers_admitted": value.fpir,
                "fnir_by_session": value.fnirs_by_session,
            }
        case IdentificationMetrics():
            return {
                "side": value.split.value,
                "people": value.subject_count,
                "people_trained_on": value.seen_subject_count,
                "fpir": value.target_fpir,
                "failures_to_enrol": value.failure_to_enroll_rate,
                "whole": value.full_gallery,
                "small": value.small_galleries,
                "untrained": value.unseen_subjects,
                "at_fpir": value.points_by_fpir,
                "spoofs_admitted": value.attack_accept_rate,
                "apcer": value.apcer,
                "bpcer": value.bpcer,
                "suspected_duplicates": value.suspected_duplicates,
            }
        case SuspectedDuplicate():
            return {
                "enrolled": str(value.enrolled.sample.path),
                "rejected": str(value.rejected.sample.path),
                "score": value.score,
            }
        case EvaluationSummary():
            return {
                "dataset": value.dataset_name,
                "layout": value.layout,
                "model": value.model_digest,
                "backend": value.backend,
                "contrast": value.contrast,
                "notes": value.notes,
                "failures_to_acquire": value.failure_to_acquire_rate,
                "refusals": value.failure_counts,
                "pairs": value.verification,
                "door": value.identification,
            }
    raise TypeError(f"No JSON mapping is defined for {type(value).__name__}.")


def write_scores_csv(evaluations: Sequence[Evaluation], path: Path) -> None:
    """Write one row for each 1:1 pair and each 1:N attempt against the full gallery.

    Image paths are absolute, so a spreadsheet cannot interpret one as a formula.

    Args:
        evaluations: One evaluation for each dataset.
        path: The file to create or overwrite.

    Raises:
        OSError: The file cannot be written.
    """
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(SCORE_COLUMNS)
        for evaluation in evaluations:
            writer.writerows(_generate_score_rows(evaluation))


def _generate_score_rows(evaluation: Evaluation) -> Iterator[tuple[object, ...]]:
    pair_scores = evaluation.pair_scores
    paths = [str(capture.sample.path) for capture in evaluation.verification_captures]
    for is_genuine, probe_index, reference_index, score in zip(
        pair_scores.is_genuine,
        pair_scores.probe_indices,
        pair_scores.reference_indices,
        pair_scores.scores,
        strict=True,
    ):
        yield "genuine" if is_genuine else "impostor", paths[probe_index], paths[reference_index], score
    result = evaluation.identification_result
    for kind, attempts in (("enrolled", result.mated_attempts), ("stranger", result.non_mated_attempts)):
        for attempt in attempts:
            reference_path = attempt.candidate.sample.path if attempt.candidate else ""
            yield kind, attempt.probe.sample.path, reference_path, attempt.score
