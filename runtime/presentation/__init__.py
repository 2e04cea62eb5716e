"""Conversion of a frame stream to one decision for each presentation."""

from fvedge.runtime.presentation.decision_logger import MAX_FRAME_AGE_S, Authorizer
from fvedge.runtime.presentation.enrollment_target import EnrollmentTarget
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.guided_enrollment import EnrollmentState, GuidedEnrollment
from fvedge.runtime.presentation.lockout import Pause
from fvedge.runtime.presentation.observation import Observation
from fvedge.runtime.presentation.prompt import Prompt
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.presentation.states import WatchState
from fvedge.runtime.presentation.watch import Watch

__all__ = [
    "MAX_FRAME_AGE_S",
    "Authorizer",
    "EnrollmentState",
    "EnrollmentTarget",
    "FrameAnalysis",
    "GuidedEnrollment",
    "Observation",
    "Pause",
    "Prompt",
    "RecognizerProtocol",
    "Watch",
    "WatchState",
]
