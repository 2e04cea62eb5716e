"""Coordinate a run with remote clients, as `fvedge federation serve` does."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fvedge.runtime.errors import ConfigurationError
from fvedge.training.checkpoint import Networks
from fvedge.training.federation.flower import (
    POLL_INTERVAL_S,
    SHUTDOWN_MESSAGE,
    ServerTransport,
    aggregate_securely,
    run_superlink,
)
from fvedge.training.federation.gateway import create_listener, run_gateway
from fvedge.training.federation.keys import read_registered_keys
from fvedge.training.federation.peers import MIN_SECURE_CLIENT_COUNT, UNMASKED_WARNING
from fvedge.training.fedpsfv import (
    ClientFailure,
    RunRecord,
    Settings,
    TooFewClientsError,
    TrainingError,
    TrainingRun,
    lock_output_directory,
)

DISCONNECT_TIMEOUT_S = 20
MAX_ROUND_ATTEMPT_COUNT = 3


@dataclass(frozen=True)
class ServerConfig:
    """The server's credentials, address and timeouts.

    Attributes:
        directory: The directory that `create_server_certificate` initialized.
        host: The address to listen on.
        port: The TCP port. 0 selects a free one.
        join_timeout_s: Maximum wait for all clients at the start, and for enough of them before each round.
        round_timeout_s: Maximum wait for the replies of one round.
    """

    directory: Path
    host: str
    port: int
    join_timeout_s: float
    round_timeout_s: float


def run_server(
    config: ServerConfig, settings: Settings, initial_networks: Networks, output_directory: Path
) -> RunRecord:
    """Run or resume training with the registered clients.

    Args:
        config: The server's credentials, address and timeouts.
        settings: The hyperparameters.
        initial_networks: The model to start from.
        output_directory: Receives the checkpoint, the report and Flower's log.

    Returns:
        The record of the finished run.

    Raises:
        ConfigurationError: No client is registered, or the address is not available.
        ConflictError: The output directory is locked, or contains a different run.
        TrainingError: No client joined, or too few completed a round.
    """
    public_keys = read_registered_keys(config.directory)
    if not (client_names := list(public_keys)):
        raise ConfigurationError(
            f"No client is registered in {config.directory}; add each with `fvedge federation admit`."
        )
    with lock_output_directory(output_directory):
        run = TrainingRun(output_directory, settings, initial_networks)
        if run.state.header.is_finished:
            return run.run_remaining_rounds(client_names, lambda _: {})
        with (
            create_listener(config.host, config.port) as listener,
            run_superlink(public_keys, output_directory) as (transport, superlink_address),
            run_gateway(listener, config.directory, public_keys.values(), superlink_address),
        ):
            port = listener.getsockname()[1]
            print(f"Waiting on port {port} for {', '.join(client_names)}.", file=sys.stderr, flush=True)
            _wait_until(lambda: len(transport.list_online_clients()) == len(client_names), config.join_timeout_s)
            if not transport.list_online_clients():
                raise TrainingError(
                    f"No client joined within {config.join_timeout_s:g} s; start the clients, and rerun this command."
                )
            record = _run_rounds(run, transport, public_keys, config)
            transport.send_tasks(dict.fromkeys(client_names, SHUTDOWN_MESSAGE), DISCONNECT_TIMEOUT_S)
            _wait_until(lambda: not transport.list_online_clients(), DISCONNECT_TIMEOUT_S)
            return record


def _run_rounds(
    run: TrainingRun, transport: ServerTransport, public_keys: Mapping[str, bytes], config: ServerConfig
) -> RunRecord:
    """Run the remaining rounds, with secure aggregation if enough clients are registered."""
    is_secure = len(public_keys) >= MIN_SECURE_CLIENT_COUNT
    print("Secure aggregation is on." if is_secure else UNMASKED_WARNING, file=sys.stderr, flush=True)
    exchange_messages = partial(transport.exchange_messages, timeout_s=config.round_timeout_s)
    secure_aggregator = partial(aggregate_securely, exchange_messages, public_keys) if is_secure else None

    def exchange_tasks(tasks: Mapping[str, bytes]) -> Mapping[str, bytes | ClientFailure]:
        task = run.state.header.next_task
        required_count = MIN_SECURE_CLIENT_COUNT if is_secure and task.is_training_round else 1
        if len(transport.list_online_clients()) < required_count:
            print(f"Round {task.round_index} is waiting for more clients to connect.", file=sys.stderr, flush=True)
        _wait_until(lambda: len(transport.list_online_clients()) >= required_count, config.join_timeout_s)
        if (online_count := len(transport.list_online_clients())) < required_count:
            raise TrainingError(
                f"Round {task.round_index} has {online_count} connected clients after {config.join_timeout_s:g} s, "
                f"and needs {required_count}; start the others, and run the same command to resume."
            )
        return exchange_messages(tasks)

    attempt_counts: Counter[int] = Counter()
    while True:
        try:
            return run.run_remaining_rounds(list(public_keys), exchange_tasks, secure_aggregator)
        except TooFewClientsError as error:
            round_index = run.state.header.next_task.round_index
            attempt_counts[round_index] += 1
            if attempt_counts[round_index] == MAX_ROUND_ATTEMPT_COUNT:
                raise TrainingError(f"{error}; correct the cause, and run the same command to resume.") from error
            print(f"{error}; repeating it.", file=sys.stderr, flush=True)


def _wait_until(predicate: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not predicate() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_S)
