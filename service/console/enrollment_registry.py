"""The recent enrollments, by the client that started each."""

import threading
from collections.abc import Callable
from typing import TypeAlias

from fvedge.runtime.presentation import GuidedEnrollment
from fvedge.service.console.upload_enrollment import UploadEnrollment

UPLOAD_LIFETIME_S = 60.0
_MAX_ENTRIES = 8  # bounds the memory of unconfirmed uploads

Enrollment: TypeAlias = GuidedEnrollment | UploadEnrollment


class EnrollmentRegistry:
    """Lets a client repeat a request, or read its result, after another enrollment has started. Thread-safe."""

    def __init__(self) -> None:
        self._enrollments: dict[str, Enrollment] = {}
        self._lock = threading.Lock()

    def find_enrollment(self, client_id: str) -> Enrollment | None:
        """Return the enrollment that a client started, if it is among the recent ones."""
        return self._enrollments.get(client_id)

    def start_once(self, client_id: str, start_enrollment: Callable[[], Enrollment]) -> Enrollment:
        """Start an enrollment, unless the client has already started one.

        Args:
            client_id: Identifies the session and the lease.
            start_enrollment: Creates the enrollment. Its exceptions propagate.

        Returns:
            The new enrollment, or the earlier one.
        """
        with self._lock:
            if enrollment := self._enrollments.get(client_id):
                return enrollment
            self._enrollments[client_id] = enrollment = start_enrollment()
            if isinstance(enrollment, UploadEnrollment):
                timer = threading.Timer(UPLOAD_LIFETIME_S, enrollment.cancel)
                timer.daemon = True
                timer.start()
            if len(self._enrollments) > _MAX_ENTRIES:
                self._evict_oldest_entry()
            return enrollment

    def _evict_oldest_entry(self) -> None:
        for client_id, enrollment in self._enrollments.items():
            if not (isinstance(enrollment, GuidedEnrollment) and enrollment.is_active):
                self._enrollments.pop(client_id).cancel()
                return
