"""The tensors through which the host code and the fused graph communicate."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fvedge.runtime.extraction import Outline
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.runtime.utils.arrays import Array

MAX_TEMPLATES_PER_FINGER = 10  # the limit of enrollment; the CPU compares any further ones

FINGER_AXIS, TEMPLATE_AXIS = "fingers", "templates"
# (minimum, typical, maximum) capacity. The maximum keeps every tensor below TensorRT's limit of 2**31 elements.
CAPACITY_RANGES = {FINGER_AXIS: (512, 6_000, 200_000), TEMPLATE_AXIS: (2_048, 18_000, 500_000)}

# An outline vector holds the finger logit, `vertical`, `start`, `end`, and the 8 elements of `edges`.
OUTLINE_VECTOR_SIZE = 12


@dataclass(frozen=True)
class ResidentTensor:
    """A graph input that stays on the device. An unused row is zero.

    Attributes:
        name: The ONNX tensor name.
        dtype: The element type.
        axis: The name of its first dimension, which is dynamic.
        row_shape: The other dimensions.
    """

    name: str
    dtype: DTypeLike
    axis: str
    row_shape: tuple[int, ...]


EMBEDDINGS = ResidentTensor("embeddings", np.float16, FINGER_AXIS, (EMBEDDING_SIZE,))
USED_FLAGS = ResidentTensor("used_flags", np.float32, FINGER_AXIS, (1,))
TEMPLATE_ROWS = ResidentTensor("template_rows", np.int32, FINGER_AXIS, (MAX_TEMPLATES_PER_FINGER,))
VEIN_MAPS = ResidentTensor("vein_maps", np.int8, TEMPLATE_AXIS, MAP_SHAPE)
RESIDENT_TENSORS = (EMBEDDINGS, USED_FLAGS, TEMPLATE_ROWS, VEIN_MAPS)


def encode_outline(outline: Outline | None, finger_logit: float) -> list[float]:
    """Return the outline vector of `outline` and `finger_logit`, or zeros for None."""
    if outline is None:
        return [0.0] * OUTLINE_VECTOR_SIZE
    return [finger_logit, outline.vertical, outline.start, outline.end, *outline.edges.ravel().tolist()]


def decode_outline(vector: Array) -> tuple[float, Outline]:
    """Return the finger logit and the outline of an outline `vector`."""
    finger_logit, vertical, start, end = vector[:4].tolist()
    return finger_logit, Outline(vertical > 0, vector[4:].astype(np.float64).reshape(2, -1), start, end)
