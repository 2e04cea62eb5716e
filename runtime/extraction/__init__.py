"""Feature extraction: finger detection, ROI normalization, quality checks and templates."""

from fvedge.runtime.extraction import finger_detector, outline, pad, pad_features, quality, roi
from fvedge.runtime.extraction.capture_quality import CaptureQuality, Pose, measure_quality
from fvedge.runtime.extraction.container import (
    MAX_CONTAINER_SIZE,
    SECTION_HEADER,
    Container,
    ContainerType,
    Section,
    parse_container,
)
from fvedge.runtime.extraction.extractor import Extractor, Features
from fvedge.runtime.extraction.finger_detector import detect_finger, make_thumbnail
from fvedge.runtime.extraction.frame_texture import FrameTexture
from fvedge.runtime.extraction.outline import KEYPOINT_COUNT, KEYPOINT_POSITIONS, Outline
from fvedge.runtime.extraction.pad import (
    PadDetector,
    Presentation,
    SensorBaseline,
    apply_pad_detectors,
    compute_print_score,
    passes_print_check,
)
from fvedge.runtime.extraction.pad_features import compute_pad_features
from fvedge.runtime.extraction.probe import Probe
from fvedge.runtime.extraction.quality import MIN_FEATURE_ENERGY, SATURATION_LEVEL, check_placement
from fvedge.runtime.extraction.roi import ROI_SHAPE, estimate_pose, extract_roi
from fvedge.runtime.extraction.template import (
    MAP_SCALE,
    PREPROCESSING_VERSION,
    Template,
    check_model_digest,
    compute_mean_embedding,
)
from fvedge.runtime.extraction.tracing import Stage, StageTrace, record_stage, trace_stages

__all__ = [
    "KEYPOINT_COUNT",
    "KEYPOINT_POSITIONS",
    "MAP_SCALE",
    "MAX_CONTAINER_SIZE",
    "MIN_FEATURE_ENERGY",
    "PREPROCESSING_VERSION",
    "ROI_SHAPE",
    "SATURATION_LEVEL",
    "SECTION_HEADER",
    "CaptureQuality",
    "Container",
    "ContainerType",
    "Extractor",
    "Features",
    "FrameTexture",
    "Outline",
    "PadDetector",
    "Pose",
    "Presentation",
    "Probe",
    "Section",
    "SensorBaseline",
    "Stage",
    "StageTrace",
    "Template",
    "apply_pad_detectors",
    "check_model_digest",
    "check_placement",
    "compute_mean_embedding",
    "compute_pad_features",
    "compute_print_score",
    "detect_finger",
    "estimate_pose",
    "extract_roi",
    "finger_detector",
    "make_thumbnail",
    "measure_quality",
    "outline",
    "pad",
    "pad_features",
    "parse_container",
    "passes_print_check",
    "quality",
    "record_stage",
    "roi",
    "trace_stages",
]
