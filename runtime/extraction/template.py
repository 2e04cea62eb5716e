"""The biometric template and its serialization."""

import math
import struct
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import cv2
import numpy as np

from fvedge.runtime.errors import InvalidInputError, ModelError
from fvedge.runtime.extraction.capture_quality import CaptureQuality, Pose
from fvedge.runtime.extraction.container import Container, ContainerType, Section, parse_container
from fvedge.runtime.extraction.frame_texture import FrameTexture
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.runtime.utils.arrays import Array

# Increment this when the same frame and model produce a different template. Galleries then re-extract theirs.
PREPROCESSING_VERSION = 2
# int8 quantization scale. A vein map has a norm of at most 1, so typical values are 1/64; the range is 8 times that.
MAP_SCALE = 1024

_QUALITY = struct.Struct("<7dB")  # the fields of CaptureQuality and Pose, in order


@dataclass(frozen=True, eq=False, repr=False)
class Template:
    """The features of one capture. Only templates from the same model are comparable.

    Attributes:
        embedding: float16 unit vector of shape (EMBEDDING_SIZE,).
        vein_map: int8 of shape MAP_SHAPE: the encoder's vein map multiplied by MAP_SCALE.
        pad_features: float16 vector for presentation attack detection, or None if it was not computed.
        texture: The frame's fine detail, which reveals a pattern on the sensor, or None if it was not computed.
        model_digest: SHA-256 of the model that extracted it. `Recognizer.extract` sets it; a gallery does not.
        quality: The capture's quality figures. `Recognizer.extract` sets them.
    """

    embedding: Array
    vein_map: Array
    pad_features: Array | None = None
    texture: FrameTexture | None = None
    model_digest: str | None = None
    quality: CaptureQuality | None = None

    @property
    def feature_energy(self) -> float:
        """The squared norm of the vein map: about 0 without veins, and at most 1."""
        return float(cv2.norm(self.vein_map.reshape(1, -1), cv2.NORM_L2SQR)) / MAP_SCALE**2

    @classmethod
    def from_outputs(
        cls, embedding: Array, vein_map: Array, pad_features: Array | None = None, texture: FrameTexture | None = None
    ) -> "Template":
        """Quantize the encoder's float32 `embedding` and `vein_map`, and any `pad_features`, for one capture."""
        values = vein_map.reshape(1, -1)
        quantized = cv2.addWeighted(values, MAP_SCALE, values, 0, 0, dtype=cv2.CV_8S)  # scale, round, clip in one pass
        pad_features = None if pad_features is None else pad_features.astype(np.float16)
        embedding = embedding.reshape(EMBEDDING_SIZE).astype(np.float16)
        return cls(embedding, quantized.reshape(MAP_SHAPE), pad_features, texture)

    @classmethod
    def unpack(cls, data: bytes) -> "Template":
        """Parse the output of `pack`. The arrays are read-only views of `data`.

        Raises:
            ValueError: `data` is truncated.
        """
        embedding = np.frombuffer(data, "<f2", EMBEDDING_SIZE)
        vein_map = np.frombuffer(data, np.int8, math.prod(MAP_SHAPE), embedding.nbytes).reshape(MAP_SHAPE)
        if not (extension := data[embedding.nbytes + vein_map.nbytes :]):
            return cls(embedding, vein_map)
        pad_features = np.frombuffer(extension, "<f2", extension[0], 1)
        texture = extension[1 + pad_features.nbytes :]
        return cls(
            embedding,
            vein_map,
            pad_features if pad_features.size else None,
            FrameTexture.unpack(texture) if texture else None,
        )

    def pack(self) -> bytes:
        """Return the form that a gallery stores.

        It has the embedding and the vein map (5,120 bytes; all of format 1), a uint8 count of PAD features, those
        features, and any texture. Floats are little-endian. There is no header, because the gallery records the
        model and authenticates the data.
        """
        pad_features = b"" if self.pad_features is None else self.pad_features.astype("<f2").tobytes()
        extension = bytes([len(pad_features) // 2]) + pad_features + (self.texture.pack() if self.texture else b"")
        return self.embedding.astype("<f2").tobytes() + self.vein_map.tobytes() + extension

    @classmethod
    def from_bytes(cls, data: bytes) -> "Template":
        """Parse the output of `to_bytes`.

        Raises:
            InvalidInputError: `data` is damaged, is not a template, or has a newer format.
            ModelError: A release with different preprocessing created it.
        """
        with parse_container(data, ContainerType.TEMPLATE, PREPROCESSING_VERSION) as container:
            quality = None
            if Section.QUALITY in container.sections:
                mean_level, saturated_fraction, sharpness, *pose, score = _QUALITY.unpack(
                    container.sections[Section.QUALITY]
                )
                quality = CaptureQuality(mean_level, saturated_fraction, sharpness, Pose(*pose), score)
            template = cls.unpack(container.sections[Section.PACKED_TEMPLATE])
            return replace(template, model_digest=container.model_digest, quality=quality)

    def to_bytes(self) -> bytes:
        """Serialize the template without loss, with a format version, the model's digest and a checksum.

        Raises:
            InvalidInputError: `model_digest` is None.
        """
        if self.model_digest is None:
            raise InvalidInputError("The template has no model_digest; create it with Recognizer.extract.")
        sections = {Section.PACKED_TEMPLATE: self.pack()}
        if self.quality and self.quality.pose:
            *figures, pose, score = astuple(self.quality)
            sections[Section.QUALITY] = _QUALITY.pack(*figures, *pose, score)
        return Container(ContainerType.TEMPLATE, self.model_digest, PREPROCESSING_VERSION, sections).to_bytes()


def check_model_digest(name: str, digest: str | None, expected_digest: str | None) -> None:
    """Check that features are comparable. A digest of None is unknown, and passes.

    Raises:
        ModelError: The `digest` of the object called `name` differs from `expected_digest`.
    """
    if digest and expected_digest and digest != expected_digest:
        raise ModelError(
            f"The {name} is from model {digest[:12]}, expected {expected_digest[:12]}; "
            "create it again with that model, or use its own model."
        )


def compute_mean_embedding(templates: Sequence[Template]) -> Array:
    """Return the unit vector that represents a finger in the candidate search."""
    embedding_sum = np.array([template.embedding for template in templates], np.float32).sum(axis=0)
    mean_embedding: Array = embedding_sum / np.linalg.norm(embedding_sum)
    return mean_embedding
