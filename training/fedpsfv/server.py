"""The server step: FedPSFV Algorithm 3."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from fvedge.training.checkpoint import Networks
from fvedge.training.fedpsfv.equations import average_weights, merge_prototypes
from fvedge.training.fedpsfv.errors import InvalidMessageError, TrainingError
from fvedge.training.fedpsfv.messages import (
    INITIAL_WEIGHTS_PREFIX,
    Message,
    ModelSelection,
    Reply,
    Task,
    ValidationMetrics,
    copy_weights,
    create_empty_prototypes,
    parse_message,
    validate_weights,
)
from fvedge.training.fedpsfv.schema import StrictModel
from fvedge.training.fedpsfv.settings import Settings

MAX_PROTOTYPES_PER_CLIENT = 100_000
POOLED_CLIENT_NAME = "all sites"  # the only training client of a centralized run; stored in run.json


class ClientRoundResult(StrictModel):
    """One client's result in one round.

    Attributes:
        metrics: Accuracy of the global model at the start of the round.
        loss: Mean training loss.
        task_size_bytes: Size of the message to the client.
        reply_size_bytes: Size of the message from the client.
        exclusion_reason: Why the client was excluded from the round, or None.
        selection: The client's choice of model, in the final round.
    """

    metrics: ValidationMetrics | None = None
    loss: float | None = None
    task_size_bytes: int = 0
    reply_size_bytes: int = 0
    exclusion_reason: str | None = None
    selection: ModelSelection | None = Field(default=None, exclude_if=operator.not_)


class PrototypeRange(StrictModel):
    """The rows of the server's prototype tensor that contain one client's latest prototypes.

    Attributes:
        start: Index of the first row.
        stop: Index after the last row.
        shared_fingers: As in `Reply`, with row indices relative to `start`.
    """

    start: int
    stop: int
    shared_fingers: dict[str, tuple[int, int]]


class RunRecord(StrictModel):
    """The history of a run.

    Attributes:
        settings: The hyperparameters.
        input_digest: SHA-256 of the initial weights and, in a simulation, of the clients' data.
        image_digests: Digests of all images that the model was trained on.
        round_results: Results by client name for each completed round, starting with round 0.
        prototype_ranges: Each client's rows in the server's prototype tensor.
    """

    settings: Settings
    input_digest: str
    image_digests: list[str] = Field(default_factory=list)
    round_results: list[dict[str, ClientRoundResult]] = Field(default_factory=list)
    prototype_ranges: dict[str, PrototypeRange] = Field(default_factory=dict)

    @property
    def next_task(self) -> Task:
        """The part of the next round's task header that is the same for all clients."""
        return Task(settings=self.settings, round_index=len(self.round_results))

    @property
    def is_finished(self) -> bool:
        """Whether the final model has been validated."""
        return len(self.round_results) > self.settings.round_count + 1

    @property
    def selections(self) -> dict[str, ModelSelection | None]:
        """Each client's choice of model in a finished run, or None if it made none."""
        results = self.round_results[-1]
        return {name: results[name].selection for name in sorted(results) if name != POOLED_CLIENT_NAME}

    @property
    def is_trained_model_selected(self) -> bool:
        """Whether every client of a finished run selected the trained model."""
        return all(selection and selection.is_trained_model_selected for selection in self.selections.values())


@dataclass(frozen=True)
class ClientFailure:
    """The outcome for a client that returned no reply.

    Attributes:
        reason: A short phrase for the log and the report.
    """

    reason: str


@dataclass
class SecureAggregate:
    """The outcome of one round's secure aggregation.

    Attributes:
        weights: The average, or None if too few clients remained.
        failures: The clients that dropped out, whose weights are not in the average.
        task_sizes: Number of bytes sent to each client.
        reply_sizes: Number of bytes received from each client.
    """

    weights: dict[str, Tensor] | None
    failures: dict[str, ClientFailure]
    task_sizes: Counter[str]
    reply_sizes: Counter[str]


class TooFewClientsError(TrainingError):
    """A round had too few clients for secure aggregation. The state is unchanged, so the round can be repeated."""


# Receives the global weights, and the image count of each client that has trained.
SecureAggregator = Callable[[Mapping[str, Tensor], Mapping[str, int]], SecureAggregate]
ServerState = Message[RunRecord]  # with the global weights and all clients' prototypes


def create_task(client_name: str, state: ServerState, initial_networks: Networks) -> bytes:
    """Create a client's task for the next round.

    Args:
        client_name: The recipient.
        state: The state after the previous round.
        initial_networks: Sent in the final round, so that a client that joined late or restarted can select a model.

    Returns:
        A serialized `Message[Task]` with the global weights and, in a training round, the other clients' prototypes.
    """
    task, prototypes = state.header.next_task, create_empty_prototypes()
    weights = dict(state.weights)
    if task.is_training_round:
        prototypes, shared_fingers = _select_remote_prototypes(client_name, state)
        task = task.model_copy(update={"shared_fingers": shared_fingers})
    elif task.is_final_round:
        initial_digests = sorted(initial_networks.trained_on)
        task = task.model_copy(
            update={"image_digests": state.header.image_digests, "initial_image_digests": initial_digests}
        )
        initial_weights = copy_weights(initial_networks.encoder)
        weights |= {INITIAL_WEIGHTS_PREFIX + name: tensor for name, tensor in initial_weights.items()}
    return Message(task, weights, prototypes).to_bytes()


def aggregate_round(
    state: ServerState,
    tasks: Mapping[str, bytes],
    responses: Mapping[str, bytes | ClientFailure],
    secure_aggregator: SecureAggregator | None = None,
) -> ServerState:
    """Average the clients' weights and collect their prototypes.

    A client without a valid reply is excluded from the round, and its previous prototypes are retained.

    Args:
        state: The state before the round.
        tasks: The serialized task sent to each client.
        responses: Each client's serialized reply, or its failure.
        secure_aggregator: Computes the average if the replies contain no weights.

    Returns:
        The state after the round.

    Raises:
        TrainingError: No client completed the round, or the secure aggregate is invalid.
        TooFewClientsError: `secure_aggregator` returned no weights.
    """
    record, task = state.header, state.header.next_task
    results, replies = {}, {}
    for name, response in sorted(responses.items()):  # a fixed order makes the floating-point sums reproducible
        if isinstance(response, ClientFailure):
            results[name] = ClientRoundResult(exclusion_reason=response.reason)
            continue
        try:
            reply = replies[name] = _parse_reply(response, task, {} if secure_aggregator else state.weights)
            header = reply.header
            result = ClientRoundResult(metrics=header.metrics, loss=header.loss, selection=header.selection)
        except InvalidMessageError as error:
            result = ClientRoundResult(exclusion_reason=f"invalid reply: {error}")
        sizes = {"task_size_bytes": len(tasks[name]), "reply_size_bytes": len(response)}
        results[name] = result.model_copy(update=sizes)

    weights = state.weights
    image_counts = {name: reply.header.image_count for name, reply in replies.items() if reply.header.image_count}
    if secure_aggregator and task.is_training_round:
        weights = _aggregate_masked_updates(state, image_counts, results, secure_aggregator)
    elif not (image_counts if task.is_training_round else replies):
        raise TrainingError(
            f"No client completed round {task.round_index} ({_format_exclusions(results)}); "
            "correct the cause, and run the same command to resume."
        )
    elif image_counts:
        weights = average_weights([replies[name].weights for name in image_counts], list(image_counts.values()))
    updates = [replies[name] for name in image_counts if not results[name].exclusion_reason]
    prototype_ranges, prototypes = _update_prototypes(state, replies)
    changes = {
        "image_digests": sorted(set(record.image_digests).union(*(reply.header.image_digests for reply in updates))),
        "round_results": [*record.round_results, results],
        "prototype_ranges": prototype_ranges,
    }
    return Message(record.model_copy(update=changes), weights, prototypes)


def _aggregate_masked_updates(
    state: ServerState,
    image_counts: Mapping[str, int],
    results: dict[str, ClientRoundResult],
    secure_aggregator: SecureAggregator,
) -> dict[str, Tensor]:
    """Return the validated average, and add the failures and the message sizes of the protocol to `results`."""
    round_index = state.header.next_task.round_index
    try:
        aggregate = secure_aggregator(state.weights, image_counts)
        if aggregate.weights:
            validate_weights(aggregate.weights, state.weights)
    except InvalidMessageError as error:
        raise TrainingError(
            f"The secure aggregate of round {round_index} is invalid ({error}), and masking hides which of "
            f"{', '.join(image_counts)} caused it; check them, and run the same command to resume."
        ) from error
    for name in image_counts:
        changes = {
            "task_size_bytes": results[name].task_size_bytes + aggregate.task_sizes[name],
            "reply_size_bytes": results[name].reply_size_bytes + aggregate.reply_sizes[name],
            "exclusion_reason": aggregate.failures[name].reason if name in aggregate.failures else None,
        }
        results[name] = results[name].model_copy(update=changes)
    if aggregate.weights is None:
        raise TooFewClientsError(
            f"Too few clients completed round {round_index} for secure aggregation ({_format_exclusions(results)})"
        )
    return aggregate.weights


def _format_exclusions(results: Mapping[str, ClientRoundResult]) -> str:
    return "; ".join(
        f"{name}: {result.exclusion_reason}" for name, result in results.items() if result.exclusion_reason
    )


def _select_remote_prototypes(client_name: str, state: ServerState) -> tuple[Tensor, dict[str, int]]:
    """Return the other clients' prototypes, and the row index of each shared finger's merged prototype."""
    rows, contributions = [create_empty_prototypes()], defaultdict(list)
    for name, row_range in state.header.prototype_ranges.items():
        prototypes = state.prototypes[row_range.start : row_range.stop]
        for shared_id, (row_index, image_count) in row_range.shared_fingers.items():
            contributions[shared_id].append((name, prototypes[row_index], image_count))
        if name != client_name:
            shared_indices = {row_index for row_index, _ in row_range.shared_fingers.values()}
            rows.append(prototypes[sorted(set(range(len(prototypes))) - shared_indices)])
    shared_fingers = {}
    for shared_id, entries in sorted(contributions.items()):
        names, finger_prototypes, image_counts = zip(*entries, strict=True)
        if names != (client_name,):
            shared_fingers[shared_id] = sum(map(len, rows))
            rows.append(merge_prototypes(torch.stack(finger_prototypes), torch.tensor(image_counts))[None])
    return torch.cat(rows), shared_fingers


def _parse_reply(data: bytes, task: Task, expected_weights: dict[str, Tensor]) -> Message[Reply]:
    reply = parse_message(data, Reply)
    header, prototype_count = reply.header, len(reply.prototypes)
    if header.round_index != task.round_index:
        raise InvalidMessageError(f"expected round {task.round_index}, got {header.round_index}")
    if header.image_count and not task.is_training_round:
        raise InvalidMessageError(f"expected no training images in round {task.round_index}, got {header.image_count}")
    if prototype_count > MAX_PROTOTYPES_PER_CLIENT:
        raise InvalidMessageError(f"expected at most {MAX_PROTOTYPES_PER_CLIENT:,} prototypes, got {prototype_count:,}")
    if any(row_index >= prototype_count for row_index, _ in header.shared_fingers.values()):
        raise InvalidMessageError("a shared finger's prototype index is out of range")
    validate_weights(reply.weights, expected_weights if header.image_count else {})
    return reply


def _update_prototypes(
    state: ServerState, replies: Mapping[str, Message[Reply]]
) -> tuple[dict[str, PrototypeRange], Tensor]:
    """Concatenate each client's latest prototypes, in client name order."""
    latest = {
        name: (state.prototypes[row_range.start : row_range.stop], row_range.shared_fingers)
        for name, row_range in state.header.prototype_ranges.items()
    }
    latest |= {name: (reply.prototypes, reply.header.shared_fingers) for name, reply in replies.items()}
    prototype_ranges, rows = {}, [create_empty_prototypes()]
    for name in sorted(latest):
        start, (prototypes, shared_fingers) = sum(map(len, rows)), latest[name]
        prototype_ranges[name] = PrototypeRange(
            start=start, stop=start + len(prototypes), shared_fingers=shared_fingers
        )
        rows.append(prototypes)
    return prototype_ranges, torch.cat(rows)
