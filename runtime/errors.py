"""The exception hierarchy. Each message states the cause, with its values, and the corrective action."""

from collections.abc import Iterator
from contextlib import contextmanager

from fvedge.runtime.decision import Reason


class FvedgeError(Exception):
    """Base class of every error that fvedge raises for invalid input or a failed operation."""


class InvalidInputError(FvedgeError):
    """An argument, an image or an input file is malformed or out of range."""


class UnusableFrameError(InvalidInputError):
    """Failure to acquire: the frame contains no finger of sufficient quality.

    Args:
        reason: The quality check that failed. Also available as the `reason` attribute.
    """

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason.advice


class UnknownPersonError(FvedgeError):
    """The gallery has no person, or no finger, with the requested name or label."""


class ConflictError(FvedgeError):
    """The request is valid, but conflicts with the current state, such as a card number that is already assigned."""


class EnrollmentRejectedError(ConflictError):
    """The finger cannot be enrolled, for example because it is a duplicate. Nothing was written."""


class LabelConflictError(EnrollmentRejectedError):
    """The label belongs to a different finger of the person. `replace` overrides this check."""


class SimilarNameError(EnrollmentRejectedError):
    """The new name equals or nearly equals another person's. `allow_similar_name` overrides this check."""


class AmbiguousNameError(ConflictError):
    """Several people have the name, so the call needs a `Person`."""


class ConfigurationError(FvedgeError):
    """A setting is invalid, or does not match the installed hardware."""


class MissingDependencyError(ConfigurationError):
    """The operation requires an optional package that is not installed."""


class ModelError(FvedgeError):
    """A model or checkpoint is missing, invalid, or incompatible with the gallery."""


class BackendError(FvedgeError):
    """An inference backend is unavailable or has failed."""


class CameraError(FvedgeError):
    """A frame source cannot be opened, or has stopped delivering frames."""


class SyncError(FvedgeError):
    """The sync server is unreachable, rejects a request, or returns records that cannot be verified."""


class StorageError(FvedgeError):
    """Stored data cannot be read or written, for example because the disk is full."""


class DatabaseBusyError(StorageError):
    """Another process held the database lock for longer than the timeout."""


class CorruptDatabaseError(StorageError):
    """Stored data failed an integrity check."""


class DecryptionError(StorageError):
    """The key or passphrase is missing, or does not decrypt the data."""


@contextmanager
def require_extra(extra: str, task: str) -> Iterator[None]:
    """Translate a failed import of an optional dependency into an installation hint.

    Args:
        extra: Name of the package extra that installs the dependency.
        task: The operation that needs it, as the subject of the message.

    Raises:
        MissingDependencyError: An import inside the block failed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{task} requires {error.name}; install it with `pip install 'fvedge[{extra}]'`."
        ) from error
