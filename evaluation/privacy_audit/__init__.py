"""Re-identification attacks on the releases of `fvedge share` and on the patent's baseline methods."""

from fvedge.evaluation.privacy_audit.audit import DEFAULT_BASELINE_EPSILONS, check_dependencies, run_audit
from fvedge.evaluation.privacy_audit.baselines import BASELINE_METHODS, NoiseRegions, compute_noise_regions
from fvedge.evaluation.privacy_audit.bozorth import NbisTemplate
from fvedge.evaluation.privacy_audit.dataset import find_candidate_sets
from fvedge.evaluation.privacy_audit.fidelity import compute_minutiae_retention
from fvedge.evaluation.privacy_audit.report import build_page, format_summary, serialize_result
from fvedge.evaluation.privacy_audit.results import AuditResult, MethodResult
from fvedge.evaluation.privacy_audit.visualization import render_steps

__all__ = [
    "BASELINE_METHODS",
    "DEFAULT_BASELINE_EPSILONS",
    "AuditResult",
    "MethodResult",
    "NbisTemplate",
    "NoiseRegions",
    "build_page",
    "check_dependencies",
    "compute_minutiae_retention",
    "compute_noise_regions",
    "find_candidate_sets",
    "format_summary",
    "render_steps",
    "run_audit",
    "serialize_result",
]
