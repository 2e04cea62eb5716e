"""The recognition library that a device embeds.

>>> with Recognizer("/var/lib/door") as recognizer, Camera(0) as camera:
...     for decision in recognizer.watch(camera):
...         if decision:
...             unlock(decision.person)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.errors import (
    AmbiguousNameError,
    BackendError,
    CameraError,
    ConfigurationError,
    ConflictError,
    CorruptDatabaseError,
    DatabaseBusyError,
    DecryptionError,
    EnrollmentRejectedError,
    FvedgeError,
    InvalidInputError,
    LabelConflictError,
    MissingDependencyError,
    ModelError,
    SimilarNameError,
    StorageError,
    UnknownPersonError,
    UnusableFrameError,
)

if TYPE_CHECKING:
    from fvedge.runtime.brightness import BrightnessController
    from fvedge.runtime.enrollment import Gallery, Reference
    from fvedge.runtime.extraction import CaptureQuality, Presentation, Template
    from fvedge.runtime.gallery import Event, Finger, Person
    from fvedge.runtime.presentation import Observation, Pause, Prompt, Watch
    from fvedge.runtime.recognizer import Recognizer
    from fvedge.runtime.video import Camera, read_image

__all__ = [
    "AmbiguousNameError",
    "BackendError",
    "BrightnessController",
    "Camera",
    "CameraError",
    "CaptureQuality",
    "ConfigurationError",
    "ConflictError",
    "CorruptDatabaseError",
    "DatabaseBusyError",
    "Decision",
    "DecryptionError",
    "EnrollmentRejectedError",
    "Event",
    "Finger",
    "FvedgeError",
    "Gallery",
    "InvalidInputError",
    "LabelConflictError",
    "MissingDependencyError",
    "ModelError",
    "Observation",
    "Pause",
    "Person",
    "Presentation",
    "Prompt",
    "Reason",
    "Recognizer",
    "Reference",
    "SimilarNameError",
    "StorageError",
    "Template",
    "UnknownPersonError",
    "UnusableFrameError",
    "Watch",
    "read_image",
]

# Imported on first use: these modules load OpenCV, FAISS and ONNX Runtime, which would delay `fvedge --help`.
_LAZY_MODULES = {
    "BrightnessController": "brightness",
    "Camera": "video",
    "CaptureQuality": "extraction",
    "Event": "gallery",
    "Finger": "gallery",
    "Gallery": "enrollment",
    "Observation": "presentation",
    "Pause": "presentation",
    "Person": "gallery",
    "Presentation": "extraction",
    "Prompt": "presentation",
    "Recognizer": "recognizer",
    "Reference": "enrollment",
    "Template": "extraction",
    "Watch": "presentation",
    "read_image": "video",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
