"""The SecAgg+ parameters and encodings on which the server and its clients must agree."""

import hashlib
import logging
import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from flwr.app import RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto import recorddict_pb2
from flwr.server.workflow import SecAggPlusWorkflow
from torch import Tensor

from fvedge.runtime.utils.arrays import Array
from fvedge.training.federation.peers import MIN_SECURE_CLIENT_COUNT
from fvedge.training.fedpsfv import InvalidMessageError

# The quantization step is 2 * CLIPPING_RANGE / QUANTIZATION_RANGE = 1.9e-6. The range is wide for batch-norm variances.
CLIPPING_RANGE = 1024.0
QUANTIZATION_RANGE = 2**30  # Flower quantizes to int32
MODULUS_RANGE = 2**48
# Records that fvedge adds to Flower's messages.
PARTICIPANTS_RECORD, SIGNATURES_RECORD = "fvedge.participants", "fvedge.signatures"
_MESSAGE_PREFIX = b"secagg+\n"  # a safetensors file cannot start with this, which it would read as its header length
_CHECK_VALUE, _CHECK_TOLERANCE = 1.0, 0.01


def compute_node_id(public_key: bytes) -> int:
    """Return a client's ID in the protocol. It is derived from the PEM key, so the server cannot reassign it."""
    return int.from_bytes(hashlib.sha256(public_key).digest()[:7], "big")


def compute_threshold(participant_count: int) -> int:
    """Return the number of clients whose shares reconstruct a secret: a majority, and at least three."""
    return max(MIN_SECURE_CLIENT_COUNT, participant_count // 2 + 1)


def is_secagg_message(data: bytes) -> bool:
    """Return whether `data` is the output of `serialize_records`."""
    return data.startswith(_MESSAGE_PREFIX)


def serialize_records(records: RecordDict) -> bytes:
    """Serialize a SecAgg+ message as a payload, which Flower sends in chunks, unlike a large `ConfigRecord`."""
    return _MESSAGE_PREFIX + bytes(recorddict_to_proto(records).SerializeToString())


def parse_records(data: bytes) -> RecordDict:
    """Deserialize the output of `serialize_records`.

    Raises:
        InvalidMessageError: `data` is malformed.
    """
    try:
        return recorddict_from_proto(recorddict_pb2.RecordDict.FromString(data.removeprefix(_MESSAGE_PREFIX)))
    except Exception as error:  # Flower's decoder can raise any exception type
        raise InvalidMessageError("malformed secure aggregation message") from error


def encode_update(weights: Mapping[str, Tensor], global_weights: Mapping[str, Tensor]) -> Array:
    """Return the change of each weight as a float64 vector, followed by a check value.

    The change of a weight larger than 1 is relative to its magnitude. An unchanged weight has no quantization error.
    """
    start = _flatten_weights(global_weights)
    return np.append(((_flatten_weights(weights) - start) / start.abs().clamp(min=1)).numpy(), _CHECK_VALUE)


def apply_update(update: Array, global_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights that result from an average of outputs of `encode_update`.

    Raises:
        InvalidMessageError: The length or the check value is wrong, as it is if the masks did not cancel.
    """
    start = _flatten_weights(global_weights)
    if update.shape != (len(start) + 1,) or not abs(update[-1] - _CHECK_VALUE) < _CHECK_TOLERANCE:
        raise InvalidMessageError("the masks did not cancel")
    values = start + torch.tensor(update[:-1]) * start.abs().clamp(min=1)
    names = sorted(global_weights)
    weights = {}
    for name, part in zip(names, values.split([global_weights[name].numel() for name in names]), strict=True):
        weights[name] = part.view(global_weights[name].shape).to(global_weights[name].dtype)
        if name.endswith("running_var"):  # quantization can round a variance near 0 to a negative value
            weights[name].clamp_(min=0)
    return weights


def expand_mask(seed: bytes, modulus: int, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Expand a seed with SHAKE256 into one int64 array per shape, uniform in [0, modulus) for a power of 2."""
    masks = []
    for index, shape in enumerate(shapes):
        stream = hashlib.shake_256(index.to_bytes(4, "big") + seed).digest(8 * math.prod(shape))
        masks.append((np.frombuffer(stream, "<i8") & (modulus - 1)).reshape(shape))
    return masks


def _flatten_weights(weights: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).double()


def _configure_flower() -> None:
    """Replace the mask generator on both sides of SecAgg+, and disable the log lines that fvedge reports itself.

    Flower's generator is a Mersenne Twister whose seed is reduced to 32 bits, which a server can search exhaustively.
    """
    for component in (secaggplus_mod, SecAggPlusWorkflow):
        namespace = vars(sys.modules[component.__module__])
        if "pseudo_rand_gen" not in namespace:
            raise ImportError(f"{component.__module__} has no pseudo_rand_gen; this Flower version is not supported")
        namespace["pseudo_rand_gen"] = expand_mask
    logging.getLogger("flwr").setLevel(logging.CRITICAL)


_configure_flower()
