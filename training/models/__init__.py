"""The PyTorch networks."""

from fvedge.training.models.encoder import BACKBONES, COMPACT_BACKBONE, PAPER_BACKBONE, SENSOR_FILTER_KEY, Encoder
from fvedge.training.models.finger_detector import FingerDetector
from fvedge.training.models.layers import StoredNameModule
from fvedge.training.models.sensor_filter import SensorFilter
from fvedge.training.models.whitening import Whitening

__all__ = [
    "BACKBONES",
    "COMPACT_BACKBONE",
    "PAPER_BACKBONE",
    "SENSOR_FILTER_KEY",
    "Encoder",
    "FingerDetector",
    "SensorFilter",
    "StoredNameModule",
    "Whitening",
]
