"""The round loop, and the output directory from which an interrupted run resumes."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors.torch import save

from fvedge.runtime.errors import ConflictError, FvedgeError, StorageError
from fvedge.runtime.utils.files import lock_directory, write_atomically
from fvedge.runtime.utils.progress import show_elapsed_time
from fvedge.training.checkpoint import CHECKPOINT_FILE_NAME, Networks, load_checkpoint, save_checkpoint
from fvedge.training.fedpsfv.messages import Message, copy_weights, create_empty_prototypes, parse_message
from fvedge.training.fedpsfv.networks import create_baseline_networks, create_final_networks
from fvedge.training.fedpsfv.report import format_latest_round, write_report
from fvedge.training.fedpsfv.schema import FORMAT_VERSION, StrictModel
from fvedge.training.fedpsfv.server import (
    ClientFailure,
    RunRecord,
    SecureAggregator,
    ServerState,
    aggregate_round,
    create_task,
)
from fvedge.training.fedpsfv.settings import Settings
from fvedge.training.models import SENSOR_FILTER_KEY

PROGRESS_FILE_NAME = "progress.safetensors"
RECORD_FILE_NAME = "run.json"
REPORT_FILE_NAME = "report.html"
CANDIDATE_DIRECTORY_NAME = "candidate"  # contains the trained model, whether or not it is selected
PERSONALIZED_DIRECTORY_NAME = "personalized"  # contains the personalized models that clients selected, by client name

Transport = Callable[[Mapping[str, bytes]], Mapping[str, bytes | ClientFailure]]


class RunMismatchError(ConflictError):
    """The output directory contains a run with other inputs."""


class RecordFile(StrictModel):
    """The content of `run.json`.

    Attributes:
        format_version: FORMAT_VERSION at the time of writing.
        record: The finished run, without image digests or prototype ranges.
    """

    format_version: int
    record: RunRecord


class TrainingRun:
    """A new or resumed run. Use it inside `lock_output_directory`.

    Args:
        output_directory: Stores the state after each round, and the results.
        settings: The hyperparameters.
        initial_networks: The model to start from.
        dataset_ids: Identify the clients' data, if the server has access to it. A resumed run must have the same.

    Attributes:
        state: The server's state after the last completed round.

    Raises:
        ConflictError: The directory contains a different run, or unrelated files that would be overwritten.
        StorageError: The stored run is corrupt, or has another format version.
    """

    def __init__(
        self, output_directory: Path, settings: Settings, initial_networks: Networks, dataset_ids: Sequence[str] = ()
    ) -> None:
        self._output_directory, self._initial_networks = output_directory, initial_networks
        weights = copy_weights(initial_networks.encoder)
        weights.pop(SENSOR_FILTER_KEY, None)  # it describes one sensor, and is fitted again after training
        serialized_weights = save({name: tensor.contiguous() for name, tensor in weights.items()})
        input_digest = hashlib.sha256(serialized_weights + repr(dataset_ids).encode()).hexdigest()
        record = RunRecord(
            settings=settings, input_digest=input_digest, image_digests=sorted(initial_networks.trained_on)
        )
        self.state: ServerState = self._load_state() or Message(record, weights, create_empty_prototypes())
        if (self.state.header.settings, self.state.header.input_digest) != (settings, input_digest):
            raise RunMismatchError(
                f"{output_directory} contains a run with different settings, images or initial weights; "
                "use another --out."
            )

    def run_remaining_rounds(
        self, client_names: Sequence[str], transport: Transport, secure_aggregator: SecureAggregator | None = None
    ) -> RunRecord:
        """Run the rounds that are not yet complete, and write the checkpoints, the report and `run.json`.

        The output directory's checkpoint is the trained model if every client selected it, or else the initial model.
        In a simulation with one client, it is the personalized model if that client selected one.

        Args:
            client_names: The clients that receive a task in each round.
            transport: Delivers serialized tasks and returns the replies, both by client name.
            secure_aggregator: See `aggregate_round`.

        Returns:
            The record of the finished run.

        Raises:
            TrainingError: Too few clients completed a round. The run can be resumed.
        """
        if completed_count := len(self.state.header.round_results):
            status = "is finished" if self.state.header.is_finished else f"resumes after round {completed_count - 1}"
            print(f"The run in {self._output_directory} {status}.", file=sys.stderr)
        while not self.state.header.is_finished:
            tasks = {name: create_task(name, self.state, self._initial_networks) for name in client_names}
            self.state = aggregate_round(self.state, tasks, transport(tasks), secure_aggregator)
            write_atomically(self._output_directory / PROGRESS_FILE_NAME, self.state.to_bytes(), 0o600)
            print(format_latest_round(self.state.header), file=sys.stderr, flush=True)
        if self.state.weights:  # empty if the state was loaded from the results of a finished run
            self._write_results()
        # Progress files contain prototypes. The pattern also matches the temporary file of an interrupted write.
        for path in self._output_directory.glob(f"*{PROGRESS_FILE_NAME}*"):
            path.unlink()
        return self.state.header

    def _write_results(self) -> None:
        record = self.state.header
        with show_elapsed_time("Writing the model"):
            networks = create_final_networks(record.settings, self.state.weights, record.image_digests)
            save_checkpoint(networks, self._output_directory / CANDIDATE_DIRECTORY_NAME)
            personalized_directories = list((self._output_directory / PERSONALIZED_DIRECTORY_NAME).glob("*"))
            if personalized_directories and len(record.selections) == 1:
                networks = load_checkpoint(personalized_directories[0])
            elif not record.is_trained_model_selected:
                initial = self._initial_networks
                networks = create_baseline_networks(record.settings, copy_weights(initial.encoder), initial.trained_on)
            save_checkpoint(networks, self._output_directory)
            write_report(record, self._output_directory / REPORT_FILE_NAME)
        summary = record.model_copy(update={"image_digests": [], "prototype_ranges": {}})
        content = RecordFile(format_version=FORMAT_VERSION, record=summary).model_dump_json(by_alias=True)
        write_atomically(self._output_directory / RECORD_FILE_NAME, content.encode())

    def _load_state(self) -> ServerState | None:
        directory = self._output_directory
        progress_path, record_path = directory / PROGRESS_FILE_NAME, directory / RECORD_FILE_NAME
        try:
            if progress_path.exists():
                return parse_message(progress_path.read_bytes(), RunRecord)
            if record_path.exists() and (directory / CHECKPOINT_FILE_NAME).exists():
                record = RecordFile.model_validate_json(record_path.read_bytes()).record
                return Message(record, {}, create_empty_prototypes())
        except (FvedgeError, ValueError) as error:
            raise StorageError(
                f"The run in {directory} is corrupt, or was written by a later release; use another --out."
            ) from error
        check_files_absent(
            directory,
            CHECKPOINT_FILE_NAME,
            CANDIDATE_DIRECTORY_NAME,
            PERSONALIZED_DIRECTORY_NAME,
            RECORD_FILE_NAME,
            REPORT_FILE_NAME,
        )
        return None


def get_selected_directory(output_directory: Path, record: RunRecord, client_name: str) -> Path:
    """Return the directory of the model that a client of a finished simulation selected."""
    selection = record.selections[client_name]
    if not selection or len(record.selections) == 1:
        return output_directory
    if selection.is_personalized_model_selected:
        return output_directory / PERSONALIZED_DIRECTORY_NAME / client_name
    is_in_minority = selection.is_trained_model_selected and not record.is_trained_model_selected
    return output_directory / CANDIDATE_DIRECTORY_NAME if is_in_minority else output_directory


def check_files_absent(output_directory: Path, *file_names: str) -> None:
    """Check that none of `file_names` exists in `output_directory`.

    Raises:
        ConflictError: One of the files exists.
    """
    for file_name in file_names:
        if (output_directory / file_name).exists():
            raise ConflictError(f"{output_directory / file_name} exists and would be overwritten; use another --out.")


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Create `output_directory` if necessary, and hold an exclusive lock on it.

    Raises:
        ConflictError: Another run holds the lock.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(output_directory, wait=False))
        except BlockingIOError as error:
            raise ConflictError(
                f"{output_directory} is locked by another run; wait for it to finish, or use another --out."
            ) from error
        yield
