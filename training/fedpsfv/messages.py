"""The wire protocol between the server and a client: a safetensors file with a JSON header in one tensor."""

import json
import operator
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fvedge.runtime.inference import EMBEDDING_SIZE
from fvedge.training.fedpsfv.errors import InvalidMessageError
from fvedge.training.fedpsfv.schema import FORMAT_VERSION, StrictModel
from fvedge.training.fedpsfv.settings import Settings

MAX_WEIGHT_MAGNITUDE = 60_000  # an exported model stores weights in float16
MAX_VARIANCE = 1e12
MAX_TSNE_FINGER_COUNT = 10
SIGNIFICANCE_LEVEL = 0.05
INITIAL_WEIGHTS_PREFIX = "/initial/"  # of the initial model's weights in the final task
_HEADER_TENSOR, _PROTOTYPES_TENSOR = "/head", "/prototypes"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{12,64}$")]
Rate = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, le=10**7)]
Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]


class ValidationMetrics(StrictModel):
    """Verification accuracy on a client's validation subjects.

    Attributes:
        eer: Equal error rate of the vein map comparison, in [0, 1].
        eer_lower_bound: Lower end of the confidence interval of `eer`.
        eer_upper_bound: Upper end of that interval.
        embedding_eer: Equal error rate of the embedding comparison.
        genuine_pair_count: Number of genuine comparisons.
        impostor_pair_count: Number of impostor comparisons.
        tsne_points: For each plotted finger, the t-SNE (x, y) of each of its images.
    """

    eer: Rate
    eer_lower_bound: Rate
    eer_upper_bound: Rate
    embedding_eer: Rate
    genuine_pair_count: Count
    impostor_pair_count: Count
    tsne_points: list[list[tuple[Coordinate, Coordinate]]] = Field(default=[], max_length=MAX_TSNE_FINGER_COUNT)


class ModelComparison(StrictModel):
    """A paired test of two models on a client's validation subjects.

    Attributes:
        baseline_fnmr: FNMR of the model that is kept by default.
        candidate_fnmr: FNMR of the model that would replace it.
        subject_count: Number of subjects compared.
        p_value: One-sided p-value of the FNMR reduction.
    """

    baseline_fnmr: Rate
    candidate_fnmr: Rate
    subject_count: Count
    p_value: Rate

    @property
    def is_significant(self) -> bool:
        """Whether the candidate replaces the baseline."""
        return self.p_value < SIGNIFICANCE_LEVEL


class ModelSelection(StrictModel):
    """A client's choice of model.

    Attributes:
        is_trained_model_eligible: False if only the initial model is deployable.
        trained: The test of the trained model against the initial model, if it was possible.
        personalized: The test of a personalized model against the outcome of that test, if it was possible.
    """

    is_trained_model_eligible: bool = True
    trained: ModelComparison | None = None
    personalized: ModelComparison | None = None

    @property
    def is_trained_model_selected(self) -> bool:
        """Whether the trained model replaces the initial model."""
        return bool(self.trained and self.trained.is_significant)

    @property
    def is_personalized_model_selected(self) -> bool:
        """Whether the personalized model replaces both."""
        return bool(self.personalized and self.personalized.is_significant)


class Task(StrictModel):
    """The header of a message from the server to a client.

    Attributes:
        settings: The run's hyperparameters.
        round_index: 0 validates the initial model, 1 to `settings.round_count` train, and the next validates the
            final model.
        shared_fingers: Prototype row index of each shared finger, by the digest of its shared name.
        image_digests: Digests of all training images. Sent with the final model only.
        initial_image_digests: Those of `image_digests` that the initial model was trained on.
    """

    settings: Settings
    round_index: int = Field(ge=0)
    shared_fingers: dict[Digest, Count] = Field(default_factory=dict)
    image_digests: list[Digest] = Field(default_factory=list)
    initial_image_digests: list[Digest] = Field(default_factory=list, exclude_if=operator.not_)

    @property
    def is_training_round(self) -> bool:
        """Whether the client must train, as well as validate."""
        return 1 <= self.round_index <= self.settings.round_count

    @property
    def is_final_round(self) -> bool:
        """Whether the message contains the final model."""
        return self.round_index > self.settings.round_count


class Reply(StrictModel):
    """The header of a message from a client to the server.

    Attributes:
        round_index: The round of the task that this replies to.
        metrics: Accuracy of the weights received, before training.
        image_count: Number of training images. If 0, the message contains no weights.
        loss: Mean training loss of the round.
        shared_fingers: (prototype row index, image count) of each shared finger, by the digest of its shared name.
        image_digests: Digests of the client's training images.
        selection: The client's choice of model. Sent in the final round only.
    """

    round_index: int = Field(ge=0)
    metrics: ValidationMetrics | None = None
    image_count: Count = 0
    loss: Annotated[float, Field(ge=0, le=1e6)] | None = None
    shared_fingers: dict[Digest, tuple[Count, Annotated[Count, Field(ge=1)]]] = Field(default_factory=dict)
    image_digests: list[Digest] = Field(default_factory=list)
    selection: ModelSelection | None = Field(default=None, exclude_if=operator.not_)


HeaderT = TypeVar("HeaderT", bound=StrictModel)


@dataclass(frozen=True, eq=False)
class Message(Generic[HeaderT]):
    """A header with its tensors.

    Attributes:
        header: The JSON fields.
        weights: Encoder weights by `state_dict` key. May be empty.
        prototypes: float32, shape (N, EMBEDDING_SIZE).
    """

    header: HeaderT
    weights: dict[str, Tensor]
    prototypes: Tensor

    def to_bytes(self) -> bytes:
        """Serialize the message for `parse_message`."""
        envelope = {"format": FORMAT_VERSION, "head": self.header.model_dump(mode="json", by_alias=True)}
        tensors = {
            **self.weights,
            _PROTOTYPES_TENSOR: self.prototypes,
            _HEADER_TENSOR: torch.frombuffer(bytearray(json.dumps(envelope).encode()), dtype=torch.uint8),
        }
        return save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})


def parse_message(data: bytes, header_type: type[HeaderT]) -> Message[HeaderT]:
    """Deserialize a message, and validate its header and prototypes.

    Args:
        data: The output of `Message.to_bytes`.
        header_type: The expected type of the header.

    Returns:
        The message. Its weights are unchecked; see `validate_weights`.

    Raises:
        InvalidMessageError: The message is malformed, has another format version, or has invalid prototypes.
    """
    try:
        tensors = load(data)
        envelope = json.loads(tensors.pop(_HEADER_TENSOR).numpy().tobytes())
        if envelope["format"] != FORMAT_VERSION:
            raise InvalidMessageError(f"unsupported message format, expected version {FORMAT_VERSION}")
        header, prototypes = header_type.model_validate(envelope["head"]), tensors.pop(_PROTOTYPES_TENSOR)
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidMessageError("malformed message") from error
    if prototypes.shape[1:] != (EMBEDDING_SIZE,) or prototypes.dtype != torch.float32:
        raise InvalidMessageError(f"prototypes must be float32 with shape (N, {EMBEDDING_SIZE})")
    if not (prototypes.norm(dim=1) <= 1.001).all():
        raise InvalidMessageError("a prototype's norm is NaN or greater than 1")
    return Message(header, tensors, prototypes)


def validate_weights(weights: dict[str, Tensor], reference: dict[str, Tensor]) -> None:
    """Check that received weights can replace the reference weights.

    Args:
        weights: The received weights.
        reference: Weights with the expected keys, shapes and dtypes.

    Raises:
        InvalidMessageError: A key, shape or dtype differs, or a value is NaN or out of range.
    """
    if weights.keys() != reference.keys():
        raise InvalidMessageError(
            f"weights have {len(reference.keys() - weights.keys())} missing "
            f"and {len(weights.keys() - reference.keys())} unexpected keys"
        )
    for name, tensor in weights.items():
        expected = reference[name]
        if tensor.shape != expected.shape or tensor.dtype != expected.dtype:
            raise InvalidMessageError(f"{name} must be {expected.dtype} with shape {tuple(expected.shape)}")
        # NaN fails every comparison.
        if name.endswith("running_var"):
            is_in_range = (tensor >= 0) & (tensor < MAX_VARIANCE)
        else:
            is_in_range = tensor.abs() < MAX_WEIGHT_MAGNITUDE
        if not is_in_range.all():
            raise InvalidMessageError(f"NaN or out-of-range value in {name}")


def split_task_weights(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return a task's global weights, and its initial weights without INITIAL_WEIGHTS_PREFIX."""
    global_weights = {name: tensor for name, tensor in weights.items() if not name.startswith(INITIAL_WEIGHTS_PREFIX)}
    initial_names = weights.keys() - global_weights.keys()
    return global_weights, {name.removeprefix(INITIAL_WEIGHTS_PREFIX): weights[name] for name in initial_names}


def copy_weights(network: torch.nn.Module) -> dict[str, Tensor]:
    """Return CPU copies of the tensors that the server averages: the floating-point entries of `state_dict`."""
    state = network.state_dict()
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items() if tensor.is_floating_point()}


def create_empty_prototypes() -> Tensor:
    """Return a float32 tensor of shape (0, EMBEDDING_SIZE)."""
    return torch.zeros(0, EMBEDDING_SIZE)
