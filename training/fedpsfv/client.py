"""The client step: FedPSFV Algorithm 2."""

import torch

from fvedge.training.checkpoint import Networks
from fvedge.training.fedpsfv.dataset import ClientDataset
from fvedge.training.fedpsfv.errors import InvalidMessageError
from fvedge.training.fedpsfv.local_training import LocalTrainer
from fvedge.training.fedpsfv.messages import (
    Message,
    Reply,
    Task,
    copy_weights,
    create_empty_prototypes,
    parse_message,
    split_task_weights,
    validate_weights,
)
from fvedge.training.fedpsfv.networks import (
    create_baseline_networks,
    create_encoder,
    create_final_networks,
    load_encoder,
)
from fvedge.training.fedpsfv.prototype_aggregation import PrototypeAggregator
from fvedge.training.fedpsfv.selection import select_model
from fvedge.training.fedpsfv.validation import evaluate_model
from fvedge.training.models import SENSOR_FILTER_KEY, SensorFilter


class Client:
    """Trains and validates the global model on one dataset.

    A client keeps no training state between rounds, so it can stop and rejoin at any time.

    Args:
        dataset: The client's images.
        aggregator: Selects the prototypes to send.

    Attributes:
        dataset: The client's images.
        device: The CUDA device if one is available, otherwise the CPU.
    """

    def __init__(self, dataset: ClientDataset, aggregator: PrototypeAggregator) -> None:
        self.dataset = dataset
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._aggregator = aggregator
        self._trainer = LocalTrainer(dataset, self.device)

    def parse_task(self, data: bytes) -> Message[Task]:
        """Deserialize and validate a message from the server.

        Raises:
            InvalidMessageError: The message is malformed, or its weights do not match its settings.
        """
        try:
            task = parse_message(data, Task)
            expected_weights = copy_weights(create_encoder(task.header.settings))
            global_weights, initial_weights = split_task_weights(task.weights)
            validate_weights(global_weights, expected_weights)
            if SENSOR_FILTER_KEY in initial_weights:
                expected_weights[SENSOR_FILTER_KEY] = SensorFilter().basis
            validate_weights(initial_weights, expected_weights if task.header.is_final_round else {})
            if any(row_index >= len(task.prototypes) for row_index in task.header.shared_fingers.values()):
                raise InvalidMessageError("a shared finger's prototype index is out of range")
        except InvalidMessageError as error:
            raise InvalidMessageError(
                f"Invalid task from the server: {error}; install the same fvedge release on every machine."
            ) from error
        return task

    def run_round(self, task: Message[Task]) -> Message[Reply]:
        """Validate the global model, train it for one epoch, and compute the prototypes.

        Args:
            task: The output of `parse_task`.

        Returns:
            The reply. It has weights only in a training round, and prototypes only if the next round trains.
            It has a selection only in the final round.

        Raises:
            TrainingError: The loss is NaN or infinite.
        """
        header, settings, fingers = task.header, task.header.settings, self.dataset.training_fingers
        if header.is_final_round:
            return self.run_final_round(task)[0]
        encoder = load_encoder(settings, task.weights)
        encoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        metrics = evaluate_model(encoder, self.dataset.validation_fingers, include_tsne=not header.is_training_round)
        reply = Reply(round_index=header.round_index, metrics=metrics)
        weights, prototypes, image_count = {}, create_empty_prototypes(), self._trainer.image_count
        if image_count and header.is_training_round:
            loss = self._trainer.train_round(encoder, task)
            digests = sorted(digest for finger in fingers for digest in finger.image_digests)
            reply = reply.model_copy(update={"loss": loss, "image_count": image_count, "image_digests": digests})
            weights = copy_weights(encoder)
        if image_count and settings.share_prototypes and header.round_index < settings.round_count:
            prototypes, shared_fingers = self._aggregator.aggregate_prototypes(
                lambda: self._trainer.compute_prototypes(encoder), fingers
            )
            reply = reply.model_copy(update={"shared_fingers": shared_fingers})
        return Message(reply, weights, prototypes)

    def run_final_round(self, task: Message[Task]) -> tuple[Message[Reply], Networks, Networks]:
        """Validate the trained model, and run `select_model`.

        Args:
            task: The output of `parse_task` for the final round.

        Returns:
            The reply, the selected model and the trained model.
        """
        header, fingers = task.header, self.dataset.validation_fingers
        global_weights, initial_weights = split_task_weights(task.weights)
        initial = create_baseline_networks(header.settings, initial_weights, header.initial_image_digests)
        trained = create_final_networks(header.settings, global_weights, header.image_digests)
        for networks in (initial, trained):
            networks.encoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        selection, selected = select_model(initial, trained, self.dataset)
        metrics = evaluate_model(trained.encoder, fingers, include_tsne=True)
        reply = Reply(round_index=header.round_index, metrics=metrics, selection=selection)
        return Message(reply, {}, create_empty_prototypes()), selected, trained
