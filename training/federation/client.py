"""Participate in a federated run, as `fvedge federation join` does."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fvedge.training.checkpoint import CHECKPOINT_FILE_NAME, save_checkpoint
from fvedge.training.federation.connection import ClientConnection, RemoteServer
from fvedge.training.federation.flower import UpdateMasker, is_secagg_message
from fvedge.training.federation.peers import PeerList
from fvedge.training.fedpsfv import (
    CANDIDATE_DIRECTORY_NAME,
    Client,
    GalleryCredentials,
    PrototypeAggregator,
    check_files_absent,
    format_client_round,
    format_selection,
    load_client_datasets,
    lock_output_directory,
    read_shared_fingers,
)

__all__ = ["FederatedClient", "RemoteServer", "join_federation"]

RELEASE_FILE_NAME = "prototypes.safetensors"


class FederatedClient:
    """A `Client` that also masks its weights, prints its progress, and saves the selected and the trained model.

    Args:
        client: Runs the rounds.
        peers: Decides whether the weights are masked.
        masker: Masks them.
        output_directory: Receives the checkpoints.

    Attributes:
        selection_summary: The output of `format_selection`, or None until the models are saved.
    """

    def __init__(self, client: Client, peers: PeerList, masker: UpdateMasker, output_directory: Path) -> None:
        self._peers, self._masker = peers, masker
        self._client, self._output_directory = client, output_directory
        self.selection_summary: str | None = None

    def handle_task(self, data: bytes) -> bytes:
        """Run one round or one stage of secure aggregation, and return the serialized reply."""
        if is_secagg_message(data):
            return self._masker.handle_message(data, self._peers.trusted_keys)
        task, name = self._client.parse_task(data), self._client.dataset.name
        if task.header.is_final_round:
            reply, selected, trained = self._client.run_final_round(task)
            save_checkpoint(trained, self._output_directory / CANDIDATE_DIRECTORY_NAME)
            save_checkpoint(selected, self._output_directory)
            self.selection_summary = format_selection(name, reply.header.selection, task.header.settings)
        else:
            reply = self._client.run_round(task)
            if reply.weights and self._peers.trusted_keys:
                reply = self._masker.withhold_weights(task, reply)
        summary = f"{format_client_round(name, task.header, reply.header)}; prototypes sent: {len(reply.prototypes)}"
        print(summary, file=sys.stderr, flush=True)
        return reply.to_bytes()

    def is_finished(self) -> bool:
        """Return whether the models have been saved."""
        return self.selection_summary is not None


def join_federation(
    server: RemoteServer,
    source: Path,
    output_directory: Path,
    *,
    credentials: GalleryCredentials,
    shared_fingers_file: Path | None,
    group_size: int | None,
    peer_key_paths: Sequence[Path],
    timeout_s: float,
) -> str:
    """Train in every round of a server's run, and save the model that this client selects.

    Args:
        server: The server. The stem of its `private_key_path` is this client's name.
        source: A dataset directory, gallery directory or backup file.
        output_directory: Receives the checkpoints and Flower's log.
        credentials: Used to open a gallery or a backup.
        shared_fingers_file: See `read_shared_fingers`.
        group_size: See `PrototypeAggregator`.
        peer_key_paths: See `PeerList`.
        timeout_s: Maximum time without contact with the server.

    Returns:
        A line that states which model this client selected, and why.

    Raises:
        ConfigurationError: The handshake failed permanently, or `PeerList` rejected the server's clients.
        ConflictError: The output directory is locked, or contains a checkpoint.
        TrainingError: The timeout expired, or the run ended without this client.
    """
    peers = PeerList(server.public_key, peer_key_paths, output_directory)
    server.fetch_handshake()  # report an invalid certificate or key before loading the images
    with lock_output_directory(output_directory):
        check_files_absent(output_directory, CHECKPOINT_FILE_NAME)
        sources = {server.private_key_path.stem: source}
        (dataset,) = load_client_datasets(sources, credentials, read_shared_fingers(shared_fingers_file))
        aggregator = PrototypeAggregator(group_size, output_directory / RELEASE_FILE_NAME)
        client = FederatedClient(Client(dataset, aggregator), peers, UpdateMasker(server.private_key), output_directory)
        connection = ClientConnection(
            server, peers.check_server_keys, client.handle_task, client.is_finished, timeout_s
        )
        connection.run_client_loop(output_directory)
    assert client.selection_summary is not None  # otherwise run_client_loop raises
    return client.selection_summary
