"""Template comparison, 1:N search and score calibration."""

from fvedge.runtime.matching import cross_correlation
from fvedge.runtime.matching.calibration import WORST_CASE_CALIBRATION, Calibration
from fvedge.runtime.matching.cross_correlation import compute_similarities
from fvedge.runtime.matching.matcher import (
    DEFAULT_FPIR,
    Match,
    Matcher,
    check_fpir,
    compare_templates,
    verify_templates,
)

__all__ = [
    "DEFAULT_FPIR",
    "WORST_CASE_CALIBRATION",
    "Calibration",
    "Match",
    "Matcher",
    "check_fpir",
    "compare_templates",
    "compute_similarities",
    "cross_correlation",
    "verify_templates",
]
