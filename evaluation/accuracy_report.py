"""Human-readable output of `fvedge evaluate`: the text summary and the HTML report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fvedge.diagnostics.inspection import inspect_frame
from fvedge.evaluation.acquisition import UNREADABLE_REASON, Capture, get_subject_indices, scale_contrast
from fvedge.evaluation.datasets import Split
from fvedge.evaluation.metrics import OperatingPoint, ScoreSet
from fvedge.evaluation.reporting import Axis, Page, Series
from fvedge.evaluation.results import (
    Evaluation,
    EvaluationSummary,
    GalleryMetrics,
    IdentificationMetrics,
    VerificationMetrics,
)
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.video import read_image

_WORST_CASE_COUNT = 8
_FAILURE_EXAMPLE_COUNT = 16
_DET_POINT_COUNT = 300
_HISTOGRAM_BIN_COUNT = 60
_INSUFFICIENT_TRIALS = "insufficient trials"
_SPLIT_NAMES = {Split.TEST: "test subjects", Split.TRAIN: "training subjects", Split.ALL: "all subjects"}

_Table = tuple[str, list[tuple[str, object]]]  # title, and (metric, value) rows
_Example = tuple[str, list[Capture]]  # caption, and the captures to show

_LEGEND = (
    'Ranges are 95% confidence intervals; "under" and "over" give the bound for a result without errors.\n'
    "FNIR and FPIR: false negative and false positive identification rates. BPCER: bona fide fingers taken for "
    "attacks. APCER: attacks taken for bona fide fingers."
)


def format_summary_text(summary: EvaluationSummary) -> str:
    """Format a summary for the terminal.

    Args:
        summary: The metrics of one dataset.

    Returns:
        The title, notes and aligned tables, without a trailing newline.
    """
    lines = [_format_title(summary), *(f"  Note: {note}" for note in summary.notes)]
    tables = _build_tables(summary)
    label_width = max(len(label) for _, rows in tables for label, _ in rows)
    for title, rows in tables:
        lines += ["", title, *(f"  {label:{label_width}}  {value}" for label, value in rows)]
    return "\n".join([*lines, "", _LEGEND])


def write_html_report(evaluations: Sequence[Evaluation], extractor: Extractor, path: Path) -> None:
    """Write the metrics, DET curves, score histograms and worst cases as one HTML file.

    Args:
        evaluations: One evaluation for each dataset.
        extractor: The evaluated pipeline, used to render the processing stages of the worst cases.
        path: The file to create or overwrite.

    Raises:
        MissingDependencyError: Matplotlib is not installed.
        OSError: The file cannot be written.
    """
    page = Page("Error rates")
    page.add_paragraph(
        "Rates have counts and 95% confidence intervals. Keep this file private: it contains biometric images."
    )
    for evaluation in evaluations:
        summary = evaluation.summary
        page.add_heading(_format_title(summary))
        for note in summary.notes:
            page.add_paragraph(note, warning=True)
        for title, rows in _build_tables(summary):
            page.add_table([title, ""], rows)
        verification_scores = evaluation.pair_scores.to_score_set(get_subject_indices(evaluation.verification_captures))
        _add_score_charts(page, "1:1 verification", verification_scores, "FMR", "FRR")
        _add_score_charts(page, "1:N identification", evaluation.identification_result.to_score_set(), "FPIR", "FNIR")
        for title, examples in _select_worst_cases(evaluation):
            if examples:
                page.add_paragraph(title)
            for caption, captures in examples:
                paths = [capture.sample.path for capture in captures]
                frames = (scale_contrast(read_image(image_path), summary.contrast) for image_path in paths)
                labels = ("/".join(image_path.parts[-3:]) for image_path in paths)
                images = (inspect_frame(extractor, frame).render_thumbnail() for frame in frames)
                page.add_images(images, "\n".join([caption, *labels]))
    page.write_html(path)


def _format_title(summary: EvaluationSummary) -> str:
    title = f"{summary.dataset_name} ({summary.layout}), model {summary.model_digest[:12]} on {summary.backend}"
    return title if summary.contrast == 1 else f"{title}, contrast {summary.contrast:g}"


def _build_tables(summary: EvaluationSummary) -> list[_Table]:
    failure_rows = ((f"  {reason}", count) for reason, count in summary.failure_counts.items())
    operating_points = summary.identification.points_by_fpir.items()
    return [
        ("Acquisition", [("failures to acquire (FTA)", summary.failure_to_acquire_rate), *failure_rows]),
        _build_verification_table(summary.verification),
        _build_identification_table(summary.identification),
        (
            "1:N identification, threshold chosen a posteriori",
            [(f"FNIR at FPIR {100 * fpir:g}%", _format_operating_point(point)) for fpir, point in operating_points],
        ),
        _build_pad_table(summary.identification),
        *_build_duplicate_tables(summary.identification),
    ]


def _build_verification_table(metrics: VerificationMetrics) -> _Table:
    counts = f"subjects {metrics.subject_count}, fingers {metrics.finger_count}, images {metrics.image_count}"
    rows: list[tuple[str, object]] = [
        ("EER", metrics.eer or _INSUFFICIENT_TRIALS),
        *(
            (f"EER, {_format_relation(name)}", eer or _INSUFFICIENT_TRIALS)
            for name, eer in metrics.eers_by_session.items()
        ),
        ("EER, embedding only", metrics.embedding_eer or _INSUFFICIENT_TRIALS),
        ("TAR at FMR 1%", metrics.tar_at_far_1_percent or _INSUFFICIENT_TRIALS),
    ]
    for fmr, point in metrics.points_by_fmr.items():
        if fmr < 1e-2:
            rows.append((f"FRR at FMR {100 * fmr:g}%", _format_operating_point(point)))
            if fnmr := metrics.fnmrs_by_fmr[fmr]:
                rows.append((f"FNMR at FMR {100 * fmr:g}%", fnmr))
    return f"1:1 verification, {_SPLIT_NAMES[metrics.split]} ({counts})", rows


def _build_identification_table(metrics: IdentificationMetrics) -> _Table:
    galleries = [(f"gallery of {gallery.gallery_size}", gallery) for gallery in metrics.small_galleries]
    galleries.append((f"full gallery of {metrics.full_gallery.gallery_size}", metrics.full_gallery))
    if metrics.unseen_subjects:
        galleries.append(("subjects unseen in training", metrics.unseen_subjects))
    rows: list[tuple[str, object]] = [
        ("failures to enroll (FTE)", metrics.failure_to_enroll_rate),
        *(row for label, gallery in galleries for row in _build_fnir_rows(label, gallery)),
        *((f"FPIR, {label}", gallery.fpir) for label, gallery in galleries),
        ("accepted as another subject", metrics.full_gallery.misidentification_rate),
    ]
    threshold = f"calibrated threshold for FPIR {100 * metrics.target_fpir:g}%"
    return f"1:N identification, {_SPLIT_NAMES[metrics.split]}, {threshold}", rows


def _build_fnir_rows(label: str, gallery: GalleryMetrics) -> list[tuple[str, object]]:
    session_rows = ((f"  {_format_relation(name)}", fnir) for name, fnir in gallery.fnirs_by_session.items())
    return [(f"FNIR, {label}", gallery.fnir), *session_rows]


def _build_pad_table(metrics: IdentificationMetrics) -> _Table:
    rows: list[tuple[str, object]] = [("BPCER", metrics.bpcer)]
    if metrics.attack_accept_rate:
        rows += [("APCER", metrics.apcer), ("attacks accepted (IAPAR)", metrics.attack_accept_rate)]
    return "Presentation attack detection, full gallery", rows


def _build_duplicate_tables(metrics: IdentificationMetrics) -> list[_Table]:
    rows: list[tuple[str, object]] = [
        (_format_label(duplicate.rejected), f"matches {_format_label(duplicate.enrolled)}, score {duplicate.score:.1f}")
        for duplicate in metrics.suspected_duplicates
    ]
    return [("Suspected duplicate labels, which enrollment rejected", rows)] if rows else []


def _format_label(capture: Capture) -> str:
    return f"{capture.sample.subject}/{capture.sample.finger}"


def _format_relation(name: str) -> str:
    return name.replace("_", "-")


def _format_operating_point(point: OperatingPoint | None) -> str:
    if point is None:
        return _INSUFFICIENT_TRIALS
    return f"{point.false_rejects}, false accepts {point.false_accepts.count:,} of {point.false_accepts.total:,}"


def _add_score_charts(page: Page, protocol: str, score_set: ScoreSet, x_label: str, y_label: str) -> None:
    """Add a DET curve and score histograms, unless there are no genuine or no impostor scores."""
    genuine_scores = score_set.genuine_scores[np.isfinite(score_set.genuine_scores)]
    impostor_scores = score_set.impostor_scores
    if not len(genuine_scores) or not len(impostor_scores):
        return

    _, false_accept_rates, false_reject_rates = score_set.compute_det_curve()
    min_accept_rate, min_reject_rate = 0.5 / len(impostor_scores), 0.5 / len(score_set.genuine_scores)
    # Subsample the curve evenly along the logarithmic x axis.
    indices = np.unique(np.searchsorted(-false_accept_rates, -np.geomspace(1, min_accept_rate, _DET_POINT_COUNT)))
    det_curve = Series(
        "zero errors are plotted as 0.5 errors",
        false_accept_rates[indices].clip(min_accept_rate),
        false_reject_rates[indices].clip(min_reject_rate),
    )
    x_axis, y_axis = (Axis(label, log=True, percent=True) for label in (x_label, y_label))
    page.add_chart(f"{protocol}: DET curve", [det_curve], x_axis, y_axis)

    bin_edges = np.histogram_bin_edges(np.r_[genuine_scores, impostor_scores], _HISTOGRAM_BIN_COUNT)
    histograms = [
        # Empty bins are clipped to 0.1, because the logarithmic axis would drop them and the line would skip the gap.
        Series(label, np.repeat(bin_edges, 2)[1:-1], np.repeat(np.histogram(scores, bin_edges)[0].clip(0.1), 2))
        for label, scores in (("genuine", genuine_scores), ("impostor", impostor_scores))
    ]
    page.add_chart(f"{protocol}: score distributions", histograms, Axis("score"), Axis("trials", log=True))


def _select_worst_cases(evaluation: Evaluation) -> Iterator[tuple[str, list[_Example]]]:
    """Yield a title and the examples for each kind of error."""
    pair_scores, captures = evaluation.pair_scores, evaluation.verification_captures
    sorted_indices = np.argsort(pair_scores.scores)
    sorted_indices = sorted_indices[np.isfinite(pair_scores.scores[sorted_indices])]
    for title, indices in (
        ("Lowest-scoring genuine pairs", sorted_indices[pair_scores.is_genuine[sorted_indices]]),
        ("Highest-scoring impostor pairs", sorted_indices[~pair_scores.is_genuine[sorted_indices]][::-1]),
    ):
        examples = []
        for index in indices[:_WORST_CASE_COUNT]:
            probe, reference = (
                captures[pair_scores.probe_indices[index]],
                captures[pair_scores.reference_indices[index]],
            )
            examples.append((f"{pair_scores.scores[index]:.2f}", [probe, reference]))
        yield title, examples

    attempts = sorted(evaluation.identification_result.non_mated_attempts, key=lambda attempt: -attempt.score)
    examples = []
    for attempt in attempts[:_WORST_CASE_COUNT]:
        if attempt.candidate and attempt.candidate.failure_reason != UNREADABLE_REASON:
            decision = "accepted" if attempt.is_accepted else "rejected"
            examples.append((f"{attempt.score:.2f}, {decision}", [attempt.probe, attempt.candidate]))
    yield "Highest-scoring non-mated probes, each with its rank-1 candidate", examples

    examples = [
        (capture.failure_reason, [capture])
        for capture in evaluation.captures
        if capture.failure_reason and capture.failure_reason != UNREADABLE_REASON
    ]
    yield "Failures to acquire", examples[:_FAILURE_EXAMPLE_COUNT]
