"""References: enrolled fingers that are stored outside a gallery, such as on a smart card."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.extraction import (
    MAX_CONTAINER_SIZE,
    PREPROCESSING_VERSION,
    SECTION_HEADER,
    Container,
    ContainerType,
    FrameTexture,
    Probe,
    Section,
    Template,
    check_model_digest,
    compute_mean_embedding,
    parse_container,
)
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.runtime.matching import verify_templates
from fvedge.runtime.utils.arrays import Array

MAX_REFERENCE_CAPTURES = 3

_INT8_MAX = 127
_GAIN = struct.Struct("<f")
_QUANTIZATION_STEPS = 1.04 ** np.arange(125)  # from lossless to the int8 range


@dataclass(frozen=True)
class Reference:
    """Up to three captures of one finger, in at most 7,680 bytes. `Recognizer.create_reference` creates it.

    It is biometric data, and is neither encrypted nor signed. References with equal bytes are equal.

    Attributes:
        model_digest: SHA-256 of the model that created it. No other model can use it.
        templates: One template for each capture, as decoded from the bytes.
    """

    model_digest: str
    templates: tuple[Template, ...] = field(compare=False, repr=False)
    _data: bytes = field(repr=False)

    @classmethod
    def from_templates(cls, templates: Sequence[Template], model_digest: str) -> "Reference":
        """Compress the first `MAX_REFERENCE_CAPTURES` of `templates`, which the model `model_digest` extracted."""
        templates = templates[:MAX_REFERENCE_CAPTURES]
        sections = {Section.EMBEDDING: _encode_mean_embedding(templates)}
        if pad_features := [template.pad_features for template in templates if template.pad_features is not None]:
            sections[Section.PAD_FEATURES] = np.array(pad_features, "<f2").tobytes()
        if textures := [template.texture for template in templates if template.texture]:
            sections[Section.FRAME_TEXTURE] = FrameTexture.from_majority(textures).pack()
        container = Container(ContainerType.REFERENCE, model_digest, PREPROCESSING_VERSION, sections)
        free_size = MAX_CONTAINER_SIZE - len(container.to_bytes()) - SECTION_HEADER.size
        vein_maps = _encode_vein_maps([template.vein_map for template in templates], free_size)
        return cls.from_bytes(replace(container, sections={**sections, Section.VEIN_MAPS: vein_maps}).to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Reference":
        """Parse the output of `to_bytes`.

        Raises:
            InvalidInputError: `data` is damaged, is not a reference, or has a newer format.
            ModelError: A release with different preprocessing created it.
        """
        with parse_container(data, ContainerType.REFERENCE, PREPROCESSING_VERSION) as container:
            embedding = _decode_embedding(container.sections[Section.EMBEDDING])
            vein_maps = _decode_vein_maps(container.sections[Section.VEIN_MAPS])
            pad_features = np.frombuffer(container.sections.get(Section.PAD_FEATURES, b""), "<f2")
            texture_data = container.sections.get(Section.FRAME_TEXTURE)
            texture = FrameTexture.unpack(texture_data) if texture_data else None
            templates = tuple(
                Template(embedding, vein_map, features if features.size else None, texture, container.model_digest)
                for vein_map, features in zip(vein_maps, np.split(pad_features, len(vein_maps)), strict=True)
            )
            return cls(container.model_digest, templates, bytes(data))

    def to_bytes(self) -> bytes:
        """Return the serialized reference, with its format version, model digest and checksum."""
        return self._data

    def verify_probe(self, probe: Probe, fpir: float) -> Decision:
        """Compare `probe` with each capture, and apply the threshold for `fpir`.

        There are no enrolled fingers to calibrate the score on, so it has the worst-case calibration.
        """
        match = verify_templates(probe.template, self.templates)
        return Decision(Reason.MATCH if match.meets_threshold(fpir) else Reason.UNKNOWN, score=match.score)

    def check_model(self, model_digest: str) -> None:
        """Raise `ModelError` unless the model with `model_digest` created this reference."""
        check_model_digest("reference", self.model_digest, model_digest)


def _encode_mean_embedding(templates: Sequence[Template]) -> bytes:
    """Return the mean embedding as int8. The candidate search uses only the mean of a finger's embeddings."""
    embedding = compute_mean_embedding(templates)
    return bytes(np.rint(embedding * (_INT8_MAX / abs(embedding).max())).astype(np.int8))


def _decode_embedding(data: bytes) -> Array:
    values = np.frombuffer(data, np.int8).reshape(EMBEDDING_SIZE).astype(np.float32)
    if not values.any():
        raise ValueError("the embedding is zero")
    embedding: Array = (values / np.linalg.norm(values)).astype(np.float16)
    return embedding


def _encode_vein_maps(vein_maps: Sequence[Array], max_size: int) -> bytes:
    """Quantize with the smallest uniform step whose Huffman code fits in `max_size` bytes."""
    for step in _QUANTIZATION_STEPS:
        compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        data = compressor.compress(b"".join(_quantize_vein_map(vein_map, step) for vein_map in vein_maps))
        data += compressor.flush()
        if len(data) <= max_size:
            return data
    raise AssertionError(f"The other sections leave only {max_size} bytes for the vein maps.")


def _quantize_vein_map(vein_map: Array, step: float) -> bytes:
    """Return a gain, then int8 levels. The gain restores the norm, so that impostor similarities do not increase."""
    levels: Array = np.rint(vein_map / step)
    gain = np.linalg.norm(vein_map.astype(np.float64)) / max(float(np.linalg.norm(levels)), 1.0)
    return _GAIN.pack(gain) + levels.astype(np.int8).tobytes()


def _decode_vein_maps(data: bytes) -> list[Array]:
    record_type = np.dtype([("gain", _GAIN.format), ("levels", np.int8, MAP_SHAPE)])
    decompressor = zlib.decompressobj()
    records = np.frombuffer(decompressor.decompress(data, MAX_REFERENCE_CAPTURES * record_type.itemsize), record_type)
    if not (decompressor.eof and records.size and np.isfinite(records["gain"]).all()):
        raise ValueError(f"expected 1 to {MAX_REFERENCE_CAPTURES} complete vein maps")
    values = records["gain"].astype(np.float64)[:, None, None, None] * records["levels"]
    return list(np.rint(values).clip(-_INT8_MAX - 1, _INT8_MAX).astype(np.int8))
