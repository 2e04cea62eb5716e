"""Enrollment from uploaded images, which are stored only after a confirmation."""

import io
import secrets
import threading
from collections.abc import Sequence
from typing import Any

from fvedge.runtime import read_image
from fvedge.runtime.errors import ConflictError, FvedgeError
from fvedge.runtime.gallery import Finger
from fvedge.runtime.presentation import EnrollmentState, EnrollmentTarget


class _UploadedImage(io.BytesIO):
    """An in-memory image file whose `str` identifies it in error messages."""

    def __init__(self, data: bytes, display_name: str) -> None:
        super().__init__(data)
        self._display_name = display_name

    def __str__(self) -> str:
        return self._display_name


class UploadEnrollment:
    """The counterpart of `GuidedEnrollment` for image files, with the same attributes. Thread-safe.

    It starts in the state `CAPTURED`, and does not use the sensor.

    Args:
        target: The person and the finger label.
        images: The encoded image files.
    """

    # Decoding takes up to 210 MB, so all enrollments share one lock.
    _lock = threading.Lock()

    def __init__(self, target: EnrollmentTarget, images: Sequence[bytes]) -> None:
        self.id = secrets.token_hex(16)
        self.name = target.name
        self.finger = target.label
        self.capture_count = self.required_capture_count = len(images)
        self.state = EnrollmentState.CAPTURED
        self.enrolled_finger: Finger | None = None
        self.error: str | None = None
        self._target = target
        self._images = images

    def confirm(self) -> Finger:
        """Store the finger. A repeated call returns the same record.

        Returns:
            The new record, once it is synced to disk.

        Raises:
            FvedgeError: An image is unreadable, or the finger is rejected.
            ConflictError: The enrollment was canceled, or an earlier call failed.
        """
        with self._lock:
            if self.state is EnrollmentState.CAPTURED:
                self._store_finger()
        if self.enrolled_finger is None:
            raise ConflictError(self.error)
        return self.enrolled_finger

    def cancel(self) -> None:
        """Discard the images. If the finger is being stored, wait for that result instead."""
        with self._lock:
            if self.state is EnrollmentState.CAPTURED:
                self._set_final_state(EnrollmentState.CANCELLED, "The enrollment was canceled; start it again.")

    def _store_finger(self) -> None:
        files: list[Any] = [_UploadedImage(data, f"Image {number}") for number, data in enumerate(self._images, 1)]
        try:
            self.enrolled_finger = self._target.store_finger(map(read_image, files))
        except FvedgeError as error:
            self._set_final_state(EnrollmentState.FAILED, str(error))
            raise
        self._set_final_state(EnrollmentState.DONE, None)

    def _set_final_state(self, state: EnrollmentState, error: str | None) -> None:
        self._images = []
        self.error = error
        self.state = state
