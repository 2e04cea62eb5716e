"""The hyperparameters that the server and all clients of a run share."""

from typing import Literal

from pydantic import Field, ValidationError

from fvedge.runtime.errors import ConfigurationError
from fvedge.training.fedpsfv.schema import StrictModel

BackboneName = Literal["compact", "mobilenetv3", "efficientnetv2-s", "convnext-tiny"]

# The fields whose range the command-line parser does not check.
_OPTION_NAMES = {"round_count": "--rounds", "seed": "--seed", "learning_rate": "--learning-rate"}


class Settings(StrictModel):
    """The hyperparameters of a run.

    Attributes:
        round_count: Number of training rounds. Each is one epoch on every client.
        seed: Seed of batch sampling and augmentation.
        learning_rate: Peak learning rate.
        backbone: The encoder's backbone.
        use_vein_map: Whether the encoder has a vein map head. If false, it produces an embedding only.
        from_imagenet: Whether training starts from ImageNet weights instead of a checkpoint.
        share_prototypes: Whether each client's classifier is extended with the other clients' prototypes.
        use_edge_margin: Whether the loss margin depends on edge intensity. If false, it depends on the feature norm.
    """

    round_count: int = Field(default=8, ge=1, le=1000)
    seed: int = Field(default=0, ge=0, lt=2**32)
    learning_rate: float = Field(default=1.5e-3, gt=0, le=0.1)
    backbone: BackboneName = "compact"
    use_vein_map: bool = True
    from_imagenet: bool = False
    share_prototypes: bool = True
    use_edge_margin: bool = True


def create_settings(**values: object) -> Settings:
    """Create validated settings from command-line values.

    Args:
        **values: Fields of `Settings`. None selects a field's default.

    Raises:
        ConfigurationError: A value is out of range, or a name is not a field of `Settings`.
    """
    if unknown_names := values.keys() - Settings.model_fields.keys():
        raise ConfigurationError(
            f"Unknown setting {min(unknown_names)!r}; expected one of {', '.join(Settings.model_fields)}."
        )
    try:
        return Settings.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        details = error.errors()[0]
        field_name = str(details["loc"][0])
        raise ConfigurationError(
            f"Invalid {_OPTION_NAMES.get(field_name, field_name)}: {details['msg'].lower()}, got {details['input']}."
        ) from error
