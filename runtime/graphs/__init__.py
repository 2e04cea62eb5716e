"""The recognition pipeline as ONNX graphs, for the export bundle and the GPU backends.

This package imports `onnx`, which takes longer than a CPU needs to start. Import it only where a graph is built.
"""

from fvedge.runtime.graphs.builder import IR_VERSION, OPSET, GraphBuilder, Tensor, concatenate_tensors
from fvedge.runtime.graphs.comparison import add_comparison
from fvedge.runtime.graphs.extraction import (
    FeatureTensors,
    OutlineTensors,
    add_detection,
    add_extraction,
    quantize_vein_map,
)
from fvedge.runtime.graphs.frame import FixedSizeFrame, Frame
from fvedge.runtime.graphs.texture import add_pattern_discount, add_texture

__all__ = [
    "IR_VERSION",
    "OPSET",
    "FeatureTensors",
    "FixedSizeFrame",
    "Frame",
    "GraphBuilder",
    "OutlineTensors",
    "Tensor",
    "add_comparison",
    "add_detection",
    "add_extraction",
    "add_pattern_discount",
    "add_texture",
    "concatenate_tensors",
    "quantize_vein_map",
]
