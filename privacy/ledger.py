"""Persistent accounting of the privacy budget of each subject, across runs and processes."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import platformdirs

from fvedge.privacy.epsilon import DEFAULT_EPSILON
from fvedge.privacy.ledger_file import LedgerDocument, is_ledger_created, open_document
from fvedge.privacy.subjects import compute_subject_key, normalize_subject
from fvedge.runtime.errors import ConflictError, InvalidInputError

DEFAULT_EPSILON_LIMIT = 10.0
_RELATIVE_TOLERANCE = 1e-9


class BudgetExceededError(ConflictError):
    """The releases would exceed a subject's epsilon limit. Nothing was recorded or delivered."""


@dataclass(frozen=True)
class Account:
    """The privacy budget of one subject.

    Attributes:
        subject: The normalized name, in one of its recorded spellings.
        release_count: The number of recorded releases.
        spent_epsilon: The sum of their true epsilons. Infinite after an identifying release.
        epsilon_limit: The maximum of `spent_epsilon`.
    """

    subject: str
    release_count: int
    spent_epsilon: float
    epsilon_limit: float

    @property
    def is_identified(self) -> bool:
        """Whether an identifying image of the subject has been shared."""
        return math.isinf(self.spent_epsilon)


@dataclass(frozen=True)
class LedgerEntry:
    """One recorded release.

    Attributes:
        subject: The normalized name.
        true_epsilon: The budget that the release spent. Infinite if it is identifying.
        time: The time of the record, in ISO 8601 format and UTC.
        recipient: The URL of the destination.
    """

    subject: str
    true_epsilon: float
    time: str
    recipient: str


class Ledger:
    """The encrypted `ledger.sqlite` database. Safe for concurrent threads and processes.

    Spellings of a name that differ in case, spacing, punctuation or accents use one account. Every method raises
    `StorageError` if the ledger is unusable, and `InvalidInputError` if a subject is not 1 to 200 printable characters.

    Args:
        home: The data directory. Defaults to FVEDGE_HOME, then to the platform's user data directory.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        data_directory = home or os.environ.get("FVEDGE_HOME") or platformdirs.user_data_path("fvedge")
        self.path = Path(data_directory) / "ledger.sqlite"

    def list_accounts(self) -> list[Account]:
        """Return the account of each subject that has a release or a limit, sorted by subject."""
        return sorted(_compute_accounts(self._read_document()).values(), key=lambda account: account.subject)

    def list_releases(self, subject: str | None = None) -> list[LedgerEntry]:
        """Return the recorded releases of `subject`, or of all subjects if it is None, oldest first."""
        entries = [LedgerEntry(*row) for row in self._read_document().releases]
        if subject is None:
            return entries
        subject_key = compute_subject_key(normalize_subject(subject))
        return [entry for entry in entries if compute_subject_key(entry.subject) == subject_key]

    def check_budgets(self, epsilons_by_subject: Mapping[str, Sequence[float]]) -> None:
        """Check that `record_releases` would succeed, without recording anything.

        Args:
            epsilons_by_subject: The true epsilon of each release of each subject.

        Raises:
            BudgetExceededError: The releases would exceed a limit.
        """
        _check_budgets(self._read_document(), epsilons_by_subject)

    def record_releases(self, epsilons_by_subject: Mapping[str, Sequence[float]], recipient: str) -> list[Account]:
        """Record the releases of one delivery atomically and durably.

        Args:
            epsilons_by_subject: The true epsilon of each release of each subject.
            recipient: The URL of the destination.

        Returns:
            The updated account of each subject.

        Raises:
            BudgetExceededError: The releases would exceed a limit.
        """
        with open_document(self.path) as document:
            subject_keys = _check_budgets(document, epsilons_by_subject)
            timestamp = datetime.now(timezone.utc).isoformat(timespec="seconds")
            for subject, epsilons in epsilons_by_subject.items():
                name = normalize_subject(subject)
                document.releases += [(name, float(epsilon), timestamp, recipient) for epsilon in epsilons]
            accounts = _compute_accounts(document)
            return [accounts[key] for key in subject_keys if key in accounts]

    def set_limit(self, subject: str, limit: float) -> Account:
        """Set the epsilon limit of a subject.

        Args:
            subject: The person to whom the limit applies.
            limit: The maximum total epsilon. 0 blocks all releases, and infinity removes the limit.

        Returns:
            The updated account.

        Raises:
            InvalidInputError: `limit` is negative or NaN.
        """
        if not limit >= 0:
            raise InvalidInputError(f"limit must be at least 0, got {limit}; use inf for no limit.")
        subject = normalize_subject(subject)
        subject_key = compute_subject_key(subject)
        with open_document(self.path) as document:
            spellings = [name for name in document.limits if compute_subject_key(name) == subject_key]
            document.limits.update(dict.fromkeys(spellings or [subject], float(limit)))
            return _compute_accounts(document)[subject_key]

    def _read_document(self) -> LedgerDocument:
        if not is_ledger_created(self.path):
            return LedgerDocument()
        with open_document(self.path) as document:
            return document


def _compute_accounts(document: LedgerDocument) -> dict[str, Account]:
    """Return the accounts by subject key. Format 1 could have a limit for each spelling, of which the lowest holds."""
    epsilons_by_name: dict[str, list[float]] = {name: [] for name in document.limits}
    for name, epsilon, _, _ in document.releases:
        epsilons_by_name.setdefault(name, []).append(epsilon)
    names_by_key = defaultdict(list)
    for name in epsilons_by_name:
        names_by_key[compute_subject_key(name)].append(name)
    accounts = {}
    for key, names in names_by_key.items():
        epsilons = [epsilon for name in names for epsilon in epsilons_by_name[name]]
        limit = min((document.limits[name] for name in names if name in document.limits), default=DEFAULT_EPSILON_LIMIT)
        accounts[key] = Account(names[0], len(epsilons), math.fsum(epsilons), limit)
    return accounts


def _check_budgets(document: LedgerDocument, epsilons_by_subject: Mapping[str, Sequence[float]]) -> list[str]:
    """Return the distinct subject keys, or raise with one line for each subject whose limit would be exceeded."""
    accounts, epsilons_by_key = _compute_accounts(document), defaultdict[str, list[float]](list)
    for subject, epsilons in epsilons_by_subject.items():
        if not all(epsilon > 0 for epsilon in epsilons):
            raise InvalidInputError(f"Every epsilon must be positive, got {list(epsilons)!r:.60}.")
        name = normalize_subject(subject)
        key = compute_subject_key(name)
        accounts.setdefault(key, Account(name, 0, 0, DEFAULT_EPSILON_LIMIT))
        epsilons_by_key[key] += epsilons
    violations = (_describe_violation(accounts[key], epsilons) for key, epsilons in epsilons_by_key.items())
    if message := "\n".join(filter(None, violations)):
        raise BudgetExceededError(message)
    return list(epsilons_by_key)


def _describe_violation(account: Account, epsilons: Sequence[float]) -> str | None:
    """An identifying release requires at least the budget of a default release, and then exhausts any finite limit."""
    spent_epsilon, limit = account.spent_epsilon, account.epsilon_limit
    if math.isinf(limit):
        return None
    if account.is_identified:
        return (
            f"An identifying image of '{account.subject}' has been shared, which exceeds any finite limit; "
            "remove the limit with `fvedge ledger limit SUBJECT inf`."
        )
    required_epsilon = math.fsum(DEFAULT_EPSILON if math.isinf(epsilon) else epsilon for epsilon in epsilons)
    if spent_epsilon + required_epsilon > limit * (1 + _RELATIVE_TOLERANCE):
        return (
            f"Subject '{account.subject}' has spent epsilon {spent_epsilon:g} of a limit of {limit:g}, and this "
            f"delivery requires {required_epsilon:g}; share fewer images, or raise the limit with "
            "`fvedge ledger limit SUBJECT EPSILON`."
        )
    return None
