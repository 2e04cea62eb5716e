"""The server side of secure aggregation: Flower's `SecAggPlusWorkflow`, over the transport that carries the tasks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from types import SimpleNamespace

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, Parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from torch import Tensor

from fvedge.runtime.utils.arrays import Array
from fvedge.training.federation.flower import secagg_protocol as protocol
from fvedge.training.federation.peers import MIN_SECURE_CLIENT_COUNT
from fvedge.training.fedpsfv import ClientFailure, InvalidMessageError, SecureAggregate, Transport


class _ClientDroppedError(Exception):
    """A participant failed before the unmask stage, which ends the session."""


class _SessionGrid:
    """The part of Flower's `Grid` that the workflow calls. It also relays the participants and their signatures.

    Args:
        transport: Exchanges payloads with the clients.
        client_names: The name of each participant, by node ID.
        result: Receives the failures and the message sizes.
    """

    def __init__(self, transport: Transport, client_names: Mapping[int, str], result: SecureAggregate) -> None:
        self._transport, self._client_names, self._result = transport, client_names, result
        self._signatures = ConfigRecord()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        requests = {self._client_names[message.metadata.dst_node_id]: message for message in messages}
        stage = next(iter(requests.values())).content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        for request in requests.values():
            request.content[protocol.PARTICIPANTS_RECORD] = ConfigRecord({Key.NODE_ID_LIST: list(self._client_names)})
            request.content[protocol.SIGNATURES_RECORD] = self._signatures
        payloads = {name: protocol.serialize_records(request.content) for name, request in requests.items()}
        replies, failures = [], {}
        for name, response in self._transport(payloads).items():
            if isinstance(response, ClientFailure):
                failures[name] = response
                continue
            self._result.task_sizes[name] += len(payloads[name])
            self._result.reply_sizes[name] += len(response)
            try:
                replies.append(self._parse_reply(response, requests[name], stage))
            except (InvalidMessageError, KeyError):
                failures[name] = ClientFailure("invalid reply: malformed secure aggregation message")
        # In the unmask stage, a failed client's update is already in the sum, and the others' shares may suffice.
        if len(replies) < (protocol.compute_threshold(len(requests)) if stage == Stage.UNMASK else len(requests)):
            self._result.failures.update(failures)
            raise _ClientDroppedError
        return replies

    def _parse_reply(self, data: bytes, request: Message, stage: str) -> Message:
        records, node_key = protocol.parse_records(data), str(request.metadata.dst_node_id)
        if stage == Stage.SETUP:
            self._signatures[node_key] = records.config_records[protocol.SIGNATURES_RECORD][node_key]
        return Message(records, reply_to=request)


class _SessionStrategy(FedAvg):  # type: ignore[misc]
    """Selects the participants, and keeps the average that the workflow unmasks."""

    def __init__(self, node_ids: Iterable[int]) -> None:
        super().__init__()
        self._node_ids = node_ids
        self.average: list[Array] = []

    def configure_fit(self, _round: int, parameters: Parameters, _manager: object) -> list[tuple[object, FitIns]]:
        return [(SimpleNamespace(node_id=node_id), FitIns(parameters, {})) for node_id in self._node_ids]

    def aggregate_fit(
        self, _round: int, results: list[tuple[object, FitRes]], _failures: object
    ) -> tuple[None, dict[str, float]]:
        self.average = parameters_to_ndarrays(results[0][1].parameters)  # every result holds the same average
        return None, {}


def aggregate_securely(
    transport: Transport,
    public_keys: Mapping[str, bytes],
    global_weights: Mapping[str, Tensor],
    image_counts: Mapping[str, int],
) -> SecureAggregate:
    """Compute FedPSFV Eq. 17 from masked updates. If a client drops out, start a new session with the others.

    Args:
        transport: Exchanges payloads with the clients.
        public_keys: PEM key of each registered client, by name.
        global_weights: The weights that the clients trained from.
        image_counts: Number of training images of each client that holds an update.

    Returns:
        The result. It has no weights if fewer than MIN_SECURE_CLIENT_COUNT clients remain.

    Raises:
        InvalidMessageError: The replies do not combine into an average. The client at fault is unknown.
    """
    result = SecureAggregate(None, {}, Counter(), Counter())
    while len(names := [name for name in image_counts if name not in result.failures]) >= MIN_SECURE_CLIENT_COUNT:
        client_names = {protocol.compute_node_id(public_keys[name]): name for name in names}
        grid, total_image_count = (
            _SessionGrid(transport, client_names, result),
            sum(map(image_counts.__getitem__, names)),
        )
        try:
            average = _run_workflow(grid, list(client_names), total_image_count)
        except _ClientDroppedError:
            continue
        result.weights = protocol.apply_update(average, global_weights)
        break
    return result


def _run_workflow(grid: _SessionGrid, node_ids: list[int], total_image_count: int) -> Array:
    workflow = SecAggPlusWorkflow(
        num_shares=1.0,  # a fraction: every client masks with every other
        reconstruction_threshold=protocol.compute_threshold(len(node_ids)) / len(node_ids),
        max_weight=float(total_image_count),
        clipping_range=protocol.CLIPPING_RANGE,
        quantization_range=protocol.QUANTIZATION_RANGE,
        modulus_range=protocol.MODULUS_RANGE,
    )
    state = RecordDict(
        {
            constant.MAIN_CONFIGS_RECORD: ConfigRecord({constant.Key.CURRENT_ROUND: 1}),
            constant.MAIN_PARAMS_RECORD: ArrayRecord(),  # the clients already have the global weights
        }
    )
    strategy = _SessionStrategy(node_ids)
    context = Context(run_id=0, node_id=0, node_config={}, state=state, run_config={})
    try:
        workflow(grid, LegacyContext(context, strategy=strategy))
        (average,) = strategy.average
    except (ArithmeticError, AttributeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise InvalidMessageError("a client's key shares or masked weights are malformed") from error
    return average
