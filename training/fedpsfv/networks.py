"""Create the initial and final networks of a run."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fvedge.runtime.errors import ModelError
from fvedge.training.checkpoint import Networks, load_checkpoint
from fvedge.training.fedpsfv.score_scaling import calibrate_output_gain, fit_whitening
from fvedge.training.fedpsfv.settings import Settings
from fvedge.training.models import COMPACT_BACKBONE, PAPER_BACKBONE, SENSOR_FILTER_KEY, Encoder, SensorFilter

# The `state_dict` entries that differ between an encoder with a vein map and an embedding-only encoder.
_VEIN_MAP_KEY_PREFIXES = ("vein_map.", "spectrum.", "embedding_whitening.", "sensor_filter.")


def get_default_backbone(from_imagenet: bool, checkpoint_path: Path | None) -> str:
    """Return the paper's backbone with `from_imagenet`, or else that of the checkpoint (None: the bundled one)."""
    return PAPER_BACKBONE if from_imagenet else load_checkpoint(checkpoint_path).encoder.kind


def create_initial_networks(settings: Settings, checkpoint_path: Path | None = None) -> Networks:
    """Create the networks that a run starts from.

    Args:
        settings: With `from_imagenet`, the encoder has an ImageNet backbone and randomly initialized heads.
        checkpoint_path: The checkpoint to fine-tune otherwise. None selects the bundled one.

    Raises:
        ModelError: The weights cannot be loaded, or the checkpoint's architecture does not match `settings`.
    """
    if settings.from_imagenet:
        if settings.backbone == COMPACT_BACKBONE:
            raise ModelError(f"The compact backbone has no ImageNet weights; use --encoder {PAPER_BACKBONE}.")
        networks = load_checkpoint()
        torch.manual_seed(settings.seed)
        try:
            networks.encoder = Encoder(True, settings.backbone, settings.use_vein_map)
        except Exception as error:  # the Hub client also raises the errors of its HTTP library
            raise ModelError(
                f"Cannot load the ImageNet weights of {settings.backbone} from the Hugging Face Hub; "
                "check the network connection, or copy the Hub cache from another machine."
            ) from error
        return networks
    networks = load_checkpoint(checkpoint_path)
    source = networks.encoder
    if source.kind != settings.backbone or (settings.use_vein_map and source.is_embedding_only):
        raise ModelError(
            f"{checkpoint_path or 'The bundled model'} does not match the requested architecture; add --from imagenet, "
            f"or use --encoder {source.kind}{' --no-vein-map' if source.is_embedding_only else ''}."
        )
    drop_vein_map = not settings.use_vein_map and not source.is_embedding_only
    networks.encoder = load_encoder(settings, source.state_dict(), drop_vein_map=drop_vein_map)
    return networks


def create_encoder(settings: Settings) -> Encoder:
    """Return a randomly initialized encoder with the architecture in `settings`, in evaluation mode."""
    return Encoder(False, settings.backbone, settings.use_vein_map).eval()


def load_encoder(settings: Settings, weights: Mapping[str, Tensor], *, drop_vein_map: bool = False) -> Encoder:
    """Create an encoder from weights.

    Args:
        settings: Selects the architecture.
        weights: Every floating-point `state_dict` entry. Integer buffers are optional, because messages omit them.
        drop_vein_map: Whether `weights` has a vein map head that the architecture does not use.

    Returns:
        The encoder, in evaluation mode.

    Raises:
        ModelError: Any other key is missing or unexpected.
    """
    encoder = create_encoder(settings)
    if SENSOR_FILTER_KEY in weights and settings.use_vein_map:
        encoder.sensor_filter = SensorFilter()
    state = encoder.state_dict()
    required_keys = {key for key, tensor in state.items() if tensor.is_floating_point()}
    ignored_prefixes = _VEIN_MAP_KEY_PREFIXES if drop_vein_map else ()
    missing_keys = sorted(key for key in required_keys - weights.keys() if not key.startswith(ignored_prefixes))
    unexpected_keys = sorted(key for key in weights.keys() - state.keys() if not key.startswith(ignored_prefixes))
    if missing_keys or unexpected_keys:
        raise ModelError(
            f"The weights do not match the {settings.backbone} encoder (missing keys: {missing_keys}; "
            f"unexpected keys: {unexpected_keys}); use weights written by this fvedge release."
        )
    encoder.load_state_dict(weights, strict=False)  # the keys are checked above
    return encoder


def create_final_networks(
    settings: Settings, weights: Mapping[str, Tensor], image_digests: Iterable[str] = ()
) -> Networks:
    """Calibrate the trained encoder, and combine it with the bundled finger detector that extracted its ROIs.

    Args:
        settings: The run's hyperparameters.
        weights: The final global weights.
        image_digests: Digests of the training images, to store in the checkpoint.

    Returns:
        The networks, with the result of `calibrate_output_gain` as their `deployment_failure`.
    """
    networks = load_checkpoint()
    networks.encoder, networks.trained_on = load_encoder(settings, weights), frozenset(image_digests)
    if settings.from_imagenet and settings.use_vein_map:
        fit_whitening(networks.encoder)
    networks.deployment_failure = calibrate_output_gain(networks.encoder)
    return networks


def create_baseline_networks(
    settings: Settings, initial_weights: Mapping[str, Tensor], image_digests: Iterable[str]
) -> Networks:
    """Create the initial model, which a client keeps unless the trained model is better.

    Args:
        settings: With `from_imagenet`, the initial weights are not a usable model, so the bundled model is returned.
        initial_weights: The weights that the run started from.
        image_digests: Digests of the images that `initial_weights` were trained on.
    """
    if settings.from_imagenet:
        return load_checkpoint()
    return create_final_networks(settings, initial_weights, image_digests)
