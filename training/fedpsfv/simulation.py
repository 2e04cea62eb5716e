"""Run the server and all clients in one process, as `fvedge train` does."""

import os
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.progress import show_elapsed_time
from fvedge.training.checkpoint import Networks, save_checkpoint
from fvedge.training.fedpsfv.client import Client
from fvedge.training.fedpsfv.dataset import (
    ClientDataset,
    FingerImages,
    GalleryCredentials,
    load_client_datasets,
    read_shared_fingers,
)
from fvedge.training.fedpsfv.prototype_aggregation import PrototypeAggregator
from fvedge.training.fedpsfv.run import (
    PERSONALIZED_DIRECTORY_NAME,
    PROGRESS_FILE_NAME,
    RunMismatchError,
    TrainingRun,
    lock_output_directory,
)
from fvedge.training.fedpsfv.server import POOLED_CLIENT_NAME, ClientFailure, RunRecord
from fvedge.training.fedpsfv.settings import Settings

Method = Literal["fedpsfv", "local", "centralised"]  # the values of `--method`


def run_simulation(
    datasets: Sequence[ClientDataset],
    settings: Settings,
    initial_networks: Networks,
    output_directory: Path,
    method: Method = "fedpsfv",
    group_size: int = 1,
) -> dict[Path, RunRecord]:
    """Train on all datasets, or resume an interrupted run.

    Args:
        datasets: One per client.
        settings: The hyperparameters.
        initial_networks: The model to start from.
        output_directory: Receives the checkpoint and the report.
        method: "local" trains one model per client, each in a subdirectory. "centralised" pools the training sets.
        group_size: See `PrototypeAggregator`.

    Returns:
        The record of each run, by its checkpoint directory.

    Raises:
        ConflictError: The output directory is locked, or contains a different run.
        TrainingError: The loss diverged.
    """
    legacy_runs = _plan_runs([dataset.legacy_split or dataset for dataset in datasets], output_directory, method)
    records = {}
    for directory, run_datasets in _plan_runs(datasets, output_directory, method).items():
        try:
            records[directory] = _train_model(run_datasets, settings, initial_networks, directory, group_size)
        except RunMismatchError:  # a run that release 0.1.0 started resumes with its own split
            records[directory] = _train_model(legacy_runs[directory], settings, initial_networks, directory, group_size)
    return records


def load_simulation_datasets(
    sources: Sequence[Path], credentials: GalleryCredentials, shared_fingers_file: Path | None = None
) -> list[ClientDataset]:
    """Load the datasets of all clients of a simulation.

    Args:
        sources: One dataset directory, gallery directory or backup file per client.
        credentials: Used to open galleries and backups.
        shared_fingers_file: See `read_shared_fingers`.

    Returns:
        The datasets, named by `assign_client_names`.

    Raises:
        InvalidInputError: A source is invalid, or `shared_fingers_file` names an unknown client.
    """
    named_sources = assign_client_names(sources)
    shared_ids = read_shared_fingers(shared_fingers_file)
    if unknown_names := shared_ids.keys() - named_sources.keys():
        raise InvalidInputError(
            f"{shared_fingers_file} names the site {min(unknown_names)!r}; expected one of {', '.join(named_sources)}."
        )
    return load_client_datasets(named_sources, credentials, shared_ids)


def assign_client_names(sources: Sequence[Path]) -> dict[str, Path]:
    """Name each source by its last path components, using as few as make all names unique.

    Args:
        sources: One path per client.

    Returns:
        The sources by name. Components are joined with "-".

    Raises:
        InvalidInputError: A source is repeated, or no unique names exist.
    """
    paths = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100 - resolve() would rename a symlink
    if len({path.resolve() for path in paths}) < len(paths):
        raise InvalidInputError("Two SITE arguments resolve to the same path; pass each once.")
    for depth in range(1, max(len(path.parts) for path in paths)):
        names = ["-".join(path.parts[1:][-depth:]) for path in paths]
        if len({POOLED_CLIENT_NAME, *names}) > len(names):
            return dict(zip(names, sources, strict=True))
    raise InvalidInputError("Cannot derive unique client names from the SITE paths; rename a directory.")


def _plan_runs(
    datasets: Sequence[ClientDataset], output_directory: Path, method: Method
) -> dict[Path, list[ClientDataset]]:
    """Return the clients of each model to train, by its output directory."""
    if method == "local":
        return {output_directory / dataset.name: [dataset] for dataset in datasets}
    if method == "centralised":
        validation_only = (replace(dataset, training_fingers=[]) for dataset in datasets)
        return {output_directory: [ClientDataset(POOLED_CLIENT_NAME, _pool_fingers(datasets)), *validation_only]}
    return {output_directory: list(datasets)}


def _train_model(
    datasets: Sequence[ClientDataset],
    settings: Settings,
    initial_networks: Networks,
    output_directory: Path,
    group_size: int,
) -> RunRecord:
    if sum(bool(dataset.training_fingers) for dataset in datasets) == 1:  # no other client would use the prototypes
        settings = settings.model_copy(update={"share_prototypes": False})
    clients = {}
    for dataset in datasets:
        release_path = output_directory / f"{dataset.name}.{PROGRESS_FILE_NAME}"  # deleted when the run ends
        rng = random.Random(f"{settings.seed} {dataset.compute_digest()}")
        clients[dataset.name] = Client(dataset, PrototypeAggregator(group_size, release_path, rng))

    def handle_task(name: str, data: bytes) -> bytes:
        task = clients[name].parse_task(data)
        if not task.header.is_final_round:
            return clients[name].run_round(task).to_bytes()
        reply, selected, _ = clients[name].run_final_round(task)
        if reply.header.selection and reply.header.selection.is_personalized_model_selected:
            save_checkpoint(selected, output_directory / PERSONALIZED_DIRECTORY_NAME / name)
        return reply.to_bytes()

    def exchange_messages(tasks: Mapping[str, bytes]) -> dict[str, bytes | ClientFailure]:
        with show_elapsed_time("Current round"):
            return {name: handle_task(name, task) for name, task in tasks.items()}

    with lock_output_directory(output_directory):
        dataset_ids = [
            f"{name} {client.dataset.compute_digest()} {group_size}" for name, client in sorted(clients.items())
        ]
        run = TrainingRun(output_directory, settings, initial_networks, dataset_ids)
        device_type = next(iter(clients.values())).device.type
        print(f"Training on {device_type.upper()}; output directory: {output_directory}.", file=sys.stderr)
        return run.run_remaining_rounds(list(clients), exchange_messages)


def _pool_fingers(datasets: Sequence[ClientDataset]) -> list[FingerImages]:
    """Concatenate the training sets, and merge the fingers that have the same `shared_id`."""
    fingers: dict[object, FingerImages] = {}
    for finger in (finger for dataset in datasets for finger in dataset.training_fingers):
        if existing := fingers.get(finger.shared_id):
            finger = replace(
                existing, rois=existing.rois + finger.rois, image_digests=existing.image_digests + finger.image_digests
            )
        fingers[finger.shared_id or finger] = finger
    return list(fingers.values())
