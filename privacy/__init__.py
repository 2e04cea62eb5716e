"""Privacy-protected export of fingerprint images: dp-rklap, synthesis, budget accounting and delivery.

Example:
    release = protect(read_print("thumb.png"), epsilon=1.0)
    share(release, "outbox", subject="ada")
"""

from fvedge.privacy.attributes import (
    Traits,
    denormalize_attributes,
    measure_attributes,
    normalize_attributes,
)
from fvedge.privacy.batch import Batch, protect_batch
from fvedge.privacy.delivery import DeliveryError, Receipt, share
from fvedge.privacy.epsilon import DEFAULT_EPSILON, validate_epsilon
from fvedge.privacy.estimation import SensorStatistics, decode_attributes, estimate, estimate_directory
from fvedge.privacy.image_files import find_subject_images, read_print
from fvedge.privacy.ledger import DEFAULT_EPSILON_LIMIT, Account, BudgetExceededError, Ledger, LedgerEntry
from fvedge.privacy.randomized_response import DEFAULT_POSITION, RandomizedResponseConfig, randomize_attributes
from fvedge.privacy.release import Release, Report, create_report, protect
from fvedge.privacy.validation import validate_fingerprint

__all__ = [
    "DEFAULT_EPSILON",
    "DEFAULT_EPSILON_LIMIT",
    "DEFAULT_POSITION",
    "Account",
    "Batch",
    "BudgetExceededError",
    "DeliveryError",
    "Ledger",
    "LedgerEntry",
    "RandomizedResponseConfig",
    "Receipt",
    "Release",
    "Report",
    "SensorStatistics",
    "Traits",
    "create_report",
    "decode_attributes",
    "denormalize_attributes",
    "estimate",
    "estimate_directory",
    "find_subject_images",
    "measure_attributes",
    "normalize_attributes",
    "protect",
    "protect_batch",
    "randomize_attributes",
    "read_print",
    "share",
    "validate_epsilon",
    "validate_fingerprint",
]
