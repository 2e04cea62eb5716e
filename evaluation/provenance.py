"""Digests of a model's training images, used to detect overlap between training and evaluation data.

Images are identified by content, because subject and directory names are not unique across datasets.
"""

import hashlib
from collections.abc import Iterable, Mapping

from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import downscale_frame

TRAINED_ON_KEY = "fvedge.trained_on"


def compute_image_digest(frame: Array) -> str:
    """Compute a digest that is independent of the file name and of lossless encoding.

    Args:
        frame: Grayscale image, uint8, shape (height, width).

    Returns:
        The first 48 bits of the SHA-256 of the downscaled frame, in hexadecimal.
    """
    return hashlib.sha256(downscale_frame(frame).tobytes()).hexdigest()[:12]


def read_image_digests(metadata: Mapping[str, str]) -> frozenset[str]:
    """Read the digests of the training images.

    Args:
        metadata: Metadata of a checkpoint or an ONNX model.

    Returns:
        The digests; empty if the model was trained on synthetic data only.
    """
    return frozenset(metadata.get(TRAINED_ON_KEY, "").split())


def encode_image_digests(digests: Iterable[str]) -> dict[str, str]:
    """Encode digests as model metadata, sorted so that their order reveals neither client nor subject.

    Args:
        digests: Results of `compute_image_digest`.

    Returns:
        One metadata entry, or none if `digests` is empty.
    """
    value = " ".join(sorted(digests))
    return {TRAINED_ON_KEY: value} if value else {}
