"""Operations that need both a model and a gallery: enroll, merge, remove, restore and reindex."""

from fvedge.runtime.enrollment.captures import Captures, select_captures
from fvedge.runtime.enrollment.consistency import MAX_CAPTURES, select_consistent_captures
from fvedge.runtime.enrollment.enroll import (
    EnrollmentFrames,
    EnrollmentReport,
    EnrollmentRequest,
    enroll_finger,
    enroll_fingers,
)
from fvedge.runtime.enrollment.gallery import Gallery, describe_deployment_failure
from fvedge.runtime.enrollment.image_files import FileEnrollmentReport, enroll_image_files
from fvedge.runtime.enrollment.merge import merge_gallery
from fvedge.runtime.enrollment.reference import Reference
from fvedge.runtime.enrollment.restore import RestoreReport
from fvedge.runtime.enrollment.rules import EnrollmentOptions
from fvedge.runtime.enrollment.stored_templates import read_frames, read_packed_templates
from fvedge.runtime.enrollment.template_cache import TemplateCache, load_stored_model
from fvedge.runtime.gallery import ImportReport

__all__ = [
    "MAX_CAPTURES",
    "Captures",
    "EnrollmentFrames",
    "EnrollmentOptions",
    "EnrollmentReport",
    "EnrollmentRequest",
    "FileEnrollmentReport",
    "Gallery",
    "ImportReport",
    "Reference",
    "RestoreReport",
    "TemplateCache",
    "describe_deployment_failure",
    "enroll_finger",
    "enroll_fingers",
    "enroll_image_files",
    "load_stored_model",
    "merge_gallery",
    "read_frames",
    "read_packed_templates",
    "select_captures",
    "select_consistent_captures",
]
