"""The client side of secure aggregation: Flower's `secaggplus_mod`, behind checks of every request.

The mod trusts the server with its parameters, the other clients' keys and the list of dropped clients. A server that
falsified any of them could unmask a single update.
"""

import hashlib
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage

from fvedge.runtime.utils.arrays import Array
from fvedge.training.federation.flower import secagg_protocol as protocol
from fvedge.training.federation.keys import is_signature_valid, serialize_public_key, sign_data
from fvedge.training.federation.peers import MIN_SECURE_CLIENT_COUNT
from fvedge.training.fedpsfv import InvalidMessageError, messages

MAX_TOTAL_IMAGE_COUNT = 10**8  # a larger total could round a small client's fraction of the average to 0


class _Update(NumPyClient):  # type: ignore[misc]
    """The result of one round of training, which Flower's mod reads through `fit` and masks."""

    def __init__(self, task: messages.Message[messages.Task], reply: messages.Message[messages.Reply]) -> None:
        self.round_index, self.image_count = task.header.round_index, reply.header.image_count
        self._vector = protocol.encode_update(reply.weights, task.weights)
        header = messages.Task(settings=task.header.settings, round_index=self.round_index)
        common_task = messages.Message(header, task.weights, messages.create_empty_prototypes())
        self.task_digest = hashlib.sha256(common_task.to_bytes()).digest()

    def fit(self, _parameters: object, _config: object) -> tuple[list[Array], int, dict[str, float]]:
        return [self._vector], self.image_count, {}


@dataclass(frozen=True)
class _Session:
    """One run of the protocol.

    Attributes:
        public_keys: Each participant's long-term PEM key, by node ID.
        digest: Covers the task, the participants and the parameters. Every participant must sign the same one.
        context: The state of Flower's mod.
    """

    public_keys: dict[int, bytes]
    digest: bytes
    context: Context

    def encode_signed_data(self, ephemeral_keys: list[bytes]) -> bytes:
        return b"fvedge secagg+ keys" + self.digest + b"".join(hashlib.sha256(key).digest() for key in ephemeral_keys)


class UpdateMasker:
    """Holds a client's trained weights, and releases them only as a term of a sum over three or more clients.

    Args:
        private_key: The client's long-term key, which signs its ephemeral keys.
    """

    def __init__(self, private_key: ec.EllipticCurvePrivateKey) -> None:
        self._private_key = private_key
        self._node_id = protocol.compute_node_id(serialize_public_key(private_key.public_key()))
        self._update: _Update | None = None
        self._session: _Session | None = None
        self._unmasked_participants: dict[int, set[int]] = {}  # by round index

    def withhold_weights(
        self, task: messages.Message[messages.Task], reply: messages.Message[messages.Reply]
    ) -> messages.Message[messages.Reply]:
        """Keep the weights of the reply to a training task for `handle_message`, and return the reply without them.

        Raises:
            InvalidMessageError: A weight is NaN or out of range, which the server could not detect after masking.
        """
        self._update = self._session = None
        messages.validate_weights(reply.weights, task.weights)
        self._update = _Update(task, reply)
        return replace(reply, weights={})

    def handle_message(self, data: bytes, trusted_keys: Collection[bytes]) -> bytes:
        """Run one stage of SecAgg+.

        Args:
            data: The server's request.
            trusted_keys: PEM keys of the clients that may participate, including this one.

        Returns:
            The serialized reply.

        Raises:
            InvalidMessageError: The request is malformed, or could expose this client's update. The session ends.
        """
        try:
            return protocol.serialize_records(self._run_stage(protocol.parse_records(data), trusted_keys))
        except Exception as error:  # Flower's mod can raise any exception type on a malformed request
            self._session = None
            reason = error if isinstance(error, InvalidMessageError) else "malformed request"
            print(f"Rejected secure aggregation: {reason}.", file=sys.stderr, flush=True)
            raise InvalidMessageError(f"rejected secure aggregation: {reason}") from error

    def _run_stage(self, request: RecordDict, trusted_keys: Collection[bytes]) -> RecordDict:
        if (update := self._update) is None:
            raise InvalidMessageError("this client has no trained weights")
        config = request.config_records[RECORD_KEY_CONFIGS]
        if (stage := config[Key.STAGE]) == Stage.SETUP:
            self._session = self._create_session(request, update, trusted_keys)
        if (session := self._session) is None:
            raise InvalidMessageError(f"expected the setup stage, got {stage!r}")
        if stage == Stage.SHARE_KEYS:
            _verify_ephemeral_keys(request, session)
        elif stage == Stage.COLLECT_MASKED_VECTORS:
            _check_equal_ids([*config[Key.SOURCE_LIST], self._node_id], session.public_keys, "key shares")
        elif stage == Stage.UNMASK:
            # The secret of a dropped client removes its pairwise masks, so the server must start a new session instead.
            _check_equal_ids(config[Key.DEAD_NODE_ID_LIST], [], "dropped clients")
            _check_equal_ids(config[Key.ACTIVE_NODE_ID_LIST], session.public_keys, "active clients")
            self._unmasked_participants[update.round_index] = set(session.public_keys)

        app = ClientApp(lambda _context: update.to_client(), mods=[secaggplus_mod])
        reply = app(Message(request, self._node_id, MessageType.TRAIN), session.context).content
        if stage == Stage.SETUP:
            keys = [reply.config_records[RECORD_KEY_CONFIGS][name] for name in (Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2)]
            signature = sign_data(self._private_key, session.encode_signed_data(keys))
            reply[protocol.SIGNATURES_RECORD] = ConfigRecord({str(self._node_id): signature})
        elif stage == Stage.COLLECT_MASKED_VECTORS:
            summary = f"Masked the weights of round {update.round_index} in a sum of {len(session.public_keys)} clients"
            print(f"{summary}.", file=sys.stderr, flush=True)
        return reply

    def _create_session(self, request: RecordDict, update: _Update, trusted_keys: Collection[bytes]) -> _Session:
        known_keys = {protocol.compute_node_id(key): key for key in trusted_keys}
        node_ids = set(request.config_records[protocol.PARTICIPANTS_RECORD][Key.NODE_ID_LIST])
        if self._node_id not in node_ids or not node_ids <= known_keys.keys():
            raise InvalidMessageError("the participants must be this client and its trusted peers")
        if len(node_ids) < MIN_SECURE_CLIENT_COUNT:
            raise InvalidMessageError(f"expected at least {MIN_SECURE_CLIENT_COUNT} participants, got {len(node_ids)}")
        # The difference between two sums of the same updates is the update of the client that is in only one.
        if self._unmasked_participants.get(update.round_index, node_ids) != node_ids:
            raise InvalidMessageError(
                f"round {update.round_index} was already summed with other participants; restart `join` to allow it"
            )
        config = dict(request.config_records[RECORD_KEY_CONFIGS])
        expected_config = {
            Key.STAGE: Stage.SETUP,
            Key.SAMPLE_NUMBER: len(node_ids),
            Key.SHARE_NUMBER: len(node_ids),
            Key.THRESHOLD: protocol.compute_threshold(len(node_ids)),
            Key.CLIPPING_RANGE: protocol.CLIPPING_RANGE,
            Key.TARGET_RANGE: protocol.QUANTIZATION_RANGE,
            Key.MOD_RANGE: protocol.MODULUS_RANGE,
            Key.MAX_WEIGHT: float(max(update.image_count, min(MAX_TOTAL_IMAGE_COUNT, config[Key.MAX_WEIGHT]))),
        }
        for name, expected in expected_config.items():
            if config[name] != expected:
                raise InvalidMessageError(f"expected {name} {expected}, got {config[name]!r}")
        digest = hashlib.sha256(update.task_digest + repr((sorted(node_ids), expected_config)).encode()).digest()
        context = Context(run_id=0, node_id=self._node_id, node_config={}, state=RecordDict(), run_config={})
        return _Session({node_id: known_keys[node_id] for node_id in node_ids}, digest, context)


def _verify_ephemeral_keys(request: RecordDict, session: _Session) -> None:
    """Check that each participant signed its keys, for the same task and parameters as this client."""
    config, signatures = request.config_records[RECORD_KEY_CONFIGS], request.config_records[protocol.SIGNATURES_RECORD]
    _check_equal_ids([int(name) for name in config if name != Key.STAGE], session.public_keys, "ephemeral keys")
    for node_id, public_key in session.public_keys.items():
        signed_data = session.encode_signed_data(config[str(node_id)])
        if not is_signature_valid(public_key, signatures[str(node_id)], signed_data):
            raise InvalidMessageError("a participant has an invalid signature, or received another task")


def _check_equal_ids(node_ids: Collection[int], expected_ids: Collection[int], description: str) -> None:
    if sorted(node_ids) != sorted(expected_ids):
        raise InvalidMessageError(f"the list of {description} does not match the participants")
