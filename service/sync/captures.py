"""The encoding of a finger's frames and templates on the server."""

import json
from typing import NamedTuple

from fvedge.runtime.gallery import TemplateVersion, pack_blobs, unpack_blobs


class SharedCaptures(NamedTuple):
    """A finger's captures. A door with another template version extracts its own templates from the frames.

    Attributes:
        version: The version of `templates`.
        frames: JPEGs. Empty if the enrolling gallery keeps no images.
        templates: Serialized templates.
    """

    version: TemplateVersion
    frames: list[bytes]
    templates: list[bytes]

    @classmethod
    def decode_value(cls, value: bytes) -> "SharedCaptures":
        """Parse the output of `encode_value`."""
        header, *blobs = unpack_blobs(value)
        model_digest, preprocessing_version, frame_count = json.loads(header)
        return cls(TemplateVersion(model_digest, preprocessing_version), blobs[:frame_count], blobs[frame_count:])

    def encode_value(self, max_bytes: int) -> bytes:
        """Serialize the captures, omitting the last frames if that is necessary to fit in `max_bytes`."""
        for frame_count in range(len(self.frames), -1, -1):
            header = json.dumps([*self.version, frame_count]).encode()
            if len(value := pack_blobs([header, *self.frames[:frame_count], *self.templates])) <= max_bytes:
                break
        return value
