"""Final validation and logging of decisions."""

import inspect
import logging
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.enrollment import Gallery
from fvedge.runtime.errors import FvedgeError, InvalidInputError, UnknownPersonError
from fvedge.runtime.gallery import Event

Authorizer: TypeAlias = Callable[[Decision], object]  # a falsy result denies

MAX_FRAME_AGE_S = 1.0  # a match on an older frame is rejected

_logger = logging.getLogger(__name__)


class LoggedDecision(NamedTuple):
    """A final decision.

    Attributes:
        decision: The decision to act on.
        event: Its log entry.
        card: The card number of the accepted person, or None.
    """

    decision: Decision
    event: Event
    card: int | None


class DecisionLogger:
    """Applies the last checks to decisions, and writes them to the event log. It fails closed.

    Args:
        gallery: Provides the event log and the card numbers.
        reader_name: The reader that each event names, or None.
        authorize: The application's rule for acceptances, or None.

    Attributes:
        error_message: The error of the last write, or None if it succeeded.

    Raises:
        InvalidInputError: `authorize` is not a synchronous callable.
    """

    def __init__(self, gallery: Gallery, reader_name: str | None, authorize: Authorizer | None) -> None:
        if authorize is not None and (not callable(authorize) or inspect.iscoroutinefunction(authorize)):
            raise InvalidInputError(f"authorize must be a synchronous function of a Decision, got {authorize!r}.")
        self.error_message: str | None = None
        self._gallery = gallery
        self._reader_name = reader_name
        self._authorize = authorize

    def log_decision(self, decision: Decision, capture_time: float) -> LoggedDecision:
        """Validate a decision and write it to the log.

        Args:
            decision: The result of a presentation.
            capture_time: The `time.monotonic` time at which the deciding frame was captured.

        Returns:
            The final decision. An acceptance becomes a rejection if `authorize` denies it, the person has been
            removed, the frame is older than `MAX_FRAME_AGE_S`, or the write fails.
        """
        decision, detail = self._apply_authorization(decision)
        card = None
        try:
            card = None if decision.person_id is None else self._gallery.get_person(decision.person_id).card
        except UnknownPersonError:  # the person was removed after the match
            decision = Decision(Reason.UNKNOWN)
        except FvedgeError as error:
            _logger.error("%s", error)
            decision = decision.deny_access(Reason.FAULT)
        if decision.accepted and time.monotonic() - capture_time > MAX_FRAME_AGE_S:
            decision, detail = decision.deny_access(Reason.FAULT), f"frame older than {MAX_FRAME_AGE_S:g} s"
        event = Event.of(decision, detail, reader=self._reader_name)
        try:
            self._gallery.log.record(event)
            self.error_message = None
        except FvedgeError as error:
            _logger.error("%s", error)
            self.error_message = str(error)
            if decision.accepted:
                decision = decision.deny_access(Reason.FAULT)
            event = Event.of(decision, "not logged", reader=self._reader_name)
        return LoggedDecision(decision, event, card if decision.accepted else None)

    def _apply_authorization(self, decision: Decision) -> tuple[Decision, str | None]:
        """Return the decision after the application's rule, and the detail for its event."""
        if self._authorize is None or not decision.accepted:
            return decision, None
        try:
            result = self._authorize(decision)
            if inspect.isawaitable(result):  # truthy, although the rule has not run
                raise TypeError(f"authorize must return its result synchronously, got {result!r}")
            return decision if result else decision.deny_access(Reason.NOT_AUTHORIZED), None
        except Exception as error:
            _logger.exception("authorize raised an exception, so access is denied")
            return decision.deny_access(Reason.NOT_AUTHORIZED), f"authorize raised {type(error).__name__}"
