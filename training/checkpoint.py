"""Checkpoint format 1: the weights of the finger detector and the encoder in one safetensors file."""

import os
from pathlib import Path
from typing import ClassVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fvedge.evaluation.provenance import encode_image_digests, read_image_digests
from fvedge.runtime.errors import ModelError
from fvedge.runtime.inference import BACKBONE_KEY, NOT_DEPLOYABLE_KEY
from fvedge.runtime.utils.files import write_atomically
from fvedge.training.models import (
    BACKBONES,
    PAPER_BACKBONE,
    SENSOR_FILTER_KEY,
    Encoder,
    FingerDetector,
    SensorFilter,
    StoredNameModule,
)

CHECKPOINT_FILE_NAME = "checkpoint.safetensors"
BUNDLED_CHECKPOINT = Path(__file__).parent / "assets" / CHECKPOINT_FILE_NAME
CHECKPOINT_FORMAT = 1
_FORMAT_KEY = "fvedge.format"
_EMBEDDING_ONLY_KEY = "fvedge.plain"
_GAIN_KEY = "fvedge.gain"


class Networks(StoredNameModule):
    """The finger detector and the encoder. The arguments are those of `Encoder`.

    Attributes:
        trained_on: Digests of the real images that the encoder was trained on.
        deployment_failure: The failed checks, if the model may be used only for comparison and not in a gallery.
    """

    STORED_NAMES: ClassVar[dict[str, str]] = {"detector": "finder"}

    def __init__(self, imagenet: bool = False, kind: str = PAPER_BACKBONE, vein_map: bool = True) -> None:
        super().__init__()
        self.detector = FingerDetector()
        self.encoder = Encoder(imagenet, kind, vein_map)
        self.trained_on: frozenset[str] = frozenset()
        self.deployment_failure: str | None = None

    def get_metadata(self) -> dict[str, str]:
        """Return the metadata that is stored in both the checkpoint and its ONNX export."""
        optional_entries = {
            _EMBEDDING_ONLY_KEY: "yes" if self.encoder.is_embedding_only else None,
            NOT_DEPLOYABLE_KEY: self.deployment_failure,
        }
        return {
            BACKBONE_KEY: self.encoder.kind,
            _GAIN_KEY: str(self.encoder.gain),
            **{key: value for key, value in optional_entries.items() if value is not None},
            **encode_image_digests(self.trained_on),
        }


def save_checkpoint(networks: Networks, directory: Path, half: bool = False) -> Path:
    """Write `checkpoint.safetensors` atomically.

    Args:
        networks: The networks to store.
        directory: Created if it does not exist.
        half: Whether to store tensors of two or more dimensions as float16.

    Returns:
        The path of the file.
    """
    tensors = {
        name: tensor.to("cpu", torch.float16 if half and tensor.ndim > 1 else tensor.dtype).contiguous()
        for name, tensor in networks.state_dict().items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / CHECKPOINT_FILE_NAME
    write_atomically(path, save(tensors, {_FORMAT_KEY: str(CHECKPOINT_FORMAT), **networks.get_metadata()}))
    return path


def load_checkpoint(source: str | os.PathLike[str] | None = None) -> Networks:
    """Read a checkpoint.

    Args:
        source: A checkpoint file or its directory. None selects the bundled checkpoint.

    Returns:
        The networks on the CPU, in evaluation mode.

    Raises:
        ModelError: The file is missing, corrupt, or of an unsupported format.
    """
    path = Path(source or BUNDLED_CHECKPOINT)
    path = path / CHECKPOINT_FILE_NAME if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            kind = metadata.get(BACKBONE_KEY, PAPER_BACKBONE)
            if metadata.get(_FORMAT_KEY) != str(CHECKPOINT_FORMAT) or kind not in BACKBONES:
                raise ModelError(
                    f"{path} is not an fvedge checkpoint of format {CHECKPOINT_FORMAT}; create one with `fvedge train`."
                )
            networks = Networks(kind=kind, vein_map=_EMBEDDING_ONLY_KEY not in metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            networks.encoder.sensor_filter = SensorFilter() if f"encoder.{SENSOR_FILTER_KEY}" in tensors else None
            networks.load_state_dict(tensors)
            networks.trained_on = read_image_digests(metadata)
            networks.deployment_failure = metadata.get(NOT_DEPLOYABLE_KEY)
            networks.encoder.gain = float(metadata.get(_GAIN_KEY, 1))
    except (OSError, SafetensorError, RuntimeError, ValueError) as error:
        raise ModelError(f"{path} is not a valid checkpoint; pass the output directory of `fvedge train`.") from error
    return networks.eval()
