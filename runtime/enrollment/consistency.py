"""Consistency check of the captures of one enrollment."""

from collections.abc import Sequence

from fvedge.runtime.errors import EnrollmentRejectedError
from fvedge.runtime.extraction import Template
from fvedge.runtime.matching import compare_templates

MAX_CAPTURES = 10
# On capture pairs of the real training subjects, this threshold gives an FNMR of about 1e-2 and an FMR of about 1e-4.
SAME_FINGER_THRESHOLD = 0.5


def select_consistent_captures(templates: Sequence[Template]) -> list[int]:
    """Find the largest single-linkage cluster of mutually matching captures.

    Args:
        templates: One template per capture, at least one.

    Returns:
        The indices of the cluster's templates, in ascending order.

    Raises:
        EnrollmentRejectedError: The cluster contains half of the captures or fewer.
    """
    clusters = [{index} for index in range(len(templates))]
    for index, template in enumerate(templates):
        neighbors = {index, *(compare_templates(template, templates) >= SAME_FINGER_THRESHOLD).nonzero()[0].tolist()}
        merged_cluster = set().union(*(cluster for cluster in clusters if cluster & neighbors))
        clusters = [cluster for cluster in clusters if not cluster & neighbors] + [merged_cluster]
    largest_cluster = max(clusters, key=len)
    if 2 * len(largest_cluster) <= len(templates):
        raise EnrollmentRejectedError(
            f"Only {len(largest_cluster)} of {len(templates)} captures can be attributed to the same finger, "
            "expected more than half; capture the finger again."
        )
    return sorted(largest_cluster)
