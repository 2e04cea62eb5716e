"""Audit results as a text summary, JSON and an HTML page. None contains an image or a file name of the dataset."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fvedge.evaluation.privacy_audit.attacks import ATTACKS, NBIS_ATTACKS
from fvedge.evaluation.privacy_audit.baselines import BASELINE_METHODS
from fvedge.evaluation.privacy_audit.bozorth import MATCH_THRESHOLD
from fvedge.evaluation.privacy_audit.results import (
    CONFIDENCE_LEVEL,
    DEFAULT_METHODS,
    OTHER_CAPTURE,
    SCENARIOS,
    AuditResult,
    MethodResult,
)
from fvedge.evaluation.privacy_audit.visualization import render_steps
from fvedge.evaluation.reporting import Axis, Page, Series
from fvedge.simulator import Fingerprint

_METHOD_ORDER = (*BASELINE_METHODS, *DEFAULT_METHODS)


def format_summary(audit: AuditResult) -> str:
    """Return one paragraph that states whether an attack re-identified the default release or batch, with counts."""
    sentences = [
        f"{'No attack exceeds chance on' if result.is_anonymous else 'An attack succeeds against'} the default "
        f"{name}: NBIS matched {result.max_match_count} of {result.release_count}, and the best attack ranked the "
        f"correct finger first {result.max_rank1_count} times (chance: {sum(result.chance_rates):.0f} expected, at "
        f"most {result.chance_upper_bound} at {CONFIDENCE_LEVEL:.0%} confidence)."
        for name, result in (("release", audit.default_result), ("batch", audit.batch_result))
    ]
    return " ".join([*sentences, f"Rejected files: {len(audit.rejection_messages)}."])


def serialize_result(audit: AuditResult) -> dict[str, Any]:
    """Return the object that `fvedge audit --json` prints. Its keys are published, and infinite values are None."""
    return {
        "anonymous": audit.is_anonymous,
        "refused": len(audit.rejection_messages),
        "results": [_serialize_method_result(result) for result in _sort_results(audit)],
    }


def build_page(audit: AuditResult) -> Page:
    """Build the HTML report: the summary, the steps on a synthetic fingerprint, and fidelity and attack charts.

    Args:
        audit: The result of `run_audit`.

    Returns:
        The page, not yet written to a file.
    """
    results = _sort_results(audit)
    page = Page("Privacy audit")
    page.add_paragraph(format_summary(audit), warning=not audit.is_anonymous)
    page.add_heading("Processing steps, on a synthetic fingerprint")
    page.add_images(render_steps(Fingerprint(1).capture(0)).values(), "At epsilon 1. No dataset image is shown.")

    def add_chart(title: str, y_axis: Axis, get_value: Callable[[MethodResult], float]) -> None:
        series = [
            Series(method, [result.epsilon for result in points], [get_value(result) for result in points])
            for method in _METHOD_ORDER
            if (points := [result for result in results if result.method == method])
        ]
        page.add_chart(title, series, Axis("requested epsilon", log=True), y_axis)

    page.add_heading("Fidelity")
    retention_axis = Axis("minutiae retained", percent=True)
    add_chart("Minutiae retention", retention_axis, lambda result: result.mean_fidelity.minutiae_retention)
    add_chart("PSNR", Axis("dB"), lambda result: result.mean_fidelity.psnr)
    add_chart("SSIM", Axis("similarity"), lambda result: result.mean_fidelity.ssim)
    fidelity_columns = ("method", "epsilon", "releases", "minutiae retained", "PSNR", "SSIM")
    page.add_table(fidelity_columns, map(_format_fidelity_row, results))
    page.add_heading(f"Attacks, with {OTHER_CAPTURE} of each finger")
    for attack in ATTACKS:
        add_chart(attack, Axis("rank-1 identification rate", percent=True), partial(_compute_rank1_rate, attack))
    attack_columns = ("method", "epsilon", "match", "match after cleaning", *ATTACKS)
    for scenario in SCENARIOS:
        page.add_heading(f"Attacker's reference: {scenario}")
        page.add_table(attack_columns, (_format_attack_row(result, scenario) for result in results))
    page.add_paragraph(
        f"A match is a mated Bozorth3 score of at least {MATCH_THRESHOLD}. The last five columns are rank-1 "
        "identification rates among up to ten fingers from the same sensor. Epsilon is a differential privacy "
        f"guarantee only for the synthetic methods, {' and '.join(DEFAULT_METHODS)}."
    )
    return page


def _serialize_method_result(result: MethodResult) -> dict[str, Any]:
    fidelity = result.mean_fidelity
    metrics = {
        "epsilon": result.epsilon,
        "minutiae_kept": fidelity.minutiae_retention,
        "psnr": fidelity.psnr,
        "ssim": fidelity.ssim,
    }
    return {
        "method": result.method,
        **{key: float(value) if math.isfinite(value) else None for key, value in metrics.items()},
        "releases": result.release_count,
        "matched": result.match_counts,
        "picked_out": result.rank1_counts,
        "chance_allows": result.chance_upper_bound,
    }


def _compute_rank1_rate(attack: str, result: MethodResult) -> float:
    return result.rank1_counts[OTHER_CAPTURE][attack] / result.release_count


def _format_fidelity_row(result: MethodResult) -> list[str]:
    retention, psnr, ssim = result.mean_fidelity
    metrics = [f"{retention:.0%}", f"{psnr:.1f}", f"{ssim:.2f}"]
    return [result.method, f"{result.epsilon:g}", str(result.release_count), *metrics]


def _format_attack_row(result: MethodResult, scenario: str) -> list[str]:
    counts = [result.match_counts[scenario][attack] for attack in NBIS_ATTACKS]
    counts += [result.rank1_counts[scenario][attack] for attack in ATTACKS]
    return [result.method, f"{result.epsilon:g}", *(f"{count / result.release_count:.1%}" for count in counts)]


def _sort_results(audit: AuditResult) -> list[MethodResult]:
    """Sort by method, starting with the unprotected images, then by epsilon."""
    ranks = {method: index for index, method in enumerate(_METHOD_ORDER)}
    return sorted(audit.method_results.values(), key=lambda result: (ranks.get(result.method, -1), result.epsilon))
