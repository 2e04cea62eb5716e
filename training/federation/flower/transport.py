"""Transport bytes between the server and its clients through a Flower SuperLink and SuperNodes.

Flower's executor would start a process for each message and run the app that the server sent. This module acquires the
tasks instead, so a client runs only installed code and loads its images once. It uses private Flower APIs, so the
Flower version is pinned.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from flwr.app import Array, ArrayRecord, Error, Message, MessageType, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, fab_pb2, runtime_pb2
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fvedge.runtime.errors import FvedgeError
from fvedge.training.federation.daemon import Daemon, DaemonStoppedError, run_daemon
from fvedge.training.fedpsfv import ClientFailure, InvalidMessageError

POLL_INTERVAL_S = 0.25
SHUTDOWN_MESSAGE = b"goodbye"  # confirms to a client that the server has received its final reply
_TTL_MARGIN_S = 600
_MAX_ERROR_LENGTH = 200
# Flower requires an app for each run. This placeholder contains no code and is never loaded.
_APP_MANIFEST = b"""
[project]
name = "fvedge"
version = "1.0.0"
description = "FedPSFV"
license = "none"
[tool.flwr.app]
publisher = "fvedge"
components = { serverapp = "none:none", clientapp = "none:none" }
"""


class ServerTransport:
    """Sends tasks and receives replies through a SuperLink. Create it with `run_superlink`.

    Args:
        grid: Flower's messaging API for the run.
        node_ids: Flower node ID by client name.
    """

    def __init__(self, grid: Grid, node_ids: Mapping[str, int]) -> None:
        self._grid, self._node_ids = grid, node_ids

    def list_online_clients(self) -> list[str]:
        """Return the names of the connected clients."""
        online_ids = set(self._grid.get_node_ids())
        return [name for name, node_id in self._node_ids.items() if node_id in online_ids]

    def send_tasks(self, tasks: Mapping[str, bytes], timeout_s: float) -> dict[str, str]:
        """Send each connected client its task.

        Args:
            tasks: Payload by client name.
            timeout_s: Minimum time for which the SuperLink retains a message.

        Returns:
            Client name by message ID.
        """
        recipients: dict[str, str] = {}
        for name in tasks.keys() & self.list_online_clients():
            content = _wrap_payload(tasks[name])
            message = Message(content, self._node_ids[name], MessageType.TRAIN, ttl=timeout_s + _TTL_MARGIN_S)
            recipients |= dict.fromkeys(filter(None, self._grid.push_messages([message])), name)
        return recipients

    def exchange_messages(self, tasks: Mapping[str, bytes], timeout_s: float) -> dict[str, bytes | ClientFailure]:
        """Send the tasks, and wait for the replies.

        Args:
            tasks: Payload by client name.
            timeout_s: Maximum time to wait.

        Returns:
            A reply or a failure for every client in `tasks`.
        """
        pending, deadline = self.send_tasks(tasks, timeout_s), time.monotonic() + timeout_s
        responses: dict[str, bytes | ClientFailure] = dict.fromkeys(tasks, ClientFailure("not connected"))
        responses |= dict.fromkeys(pending.values(), ClientFailure(f"no reply within {timeout_s:g} s"))
        while pending and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_S)
            for message_id, name in list(pending.items()):
                if (response := self._poll_response(message_id)) is not None:
                    responses[name] = response
                    del pending[message_id]
        return responses

    def _poll_response(self, message_id: str) -> bytes | ClientFailure | None:
        try:
            for reply in self._grid.pull_messages([message_id]):
                if not reply.has_error():
                    return _unwrap_payload(reply)
                if reply.error.code != ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
                    return ClientFailure("disconnected")
                reason = "".join(filter(str.isprintable, reply.error.reason or ""))
                return ClientFailure(f"client error: {reason[:_MAX_ERROR_LENGTH]}")
        except httpx.HTTPError:
            raise
        except Exception:  # Flower's decoder can raise any exception type on a malformed message
            return ClientFailure("invalid reply: malformed message")
        return None


@contextmanager
def run_superlink(public_keys: Mapping[str, bytes], log_directory: Path) -> Iterator[tuple[ServerTransport, str]]:
    """Start a SuperLink with in-memory state, register the clients, and create a run.

    Args:
        public_keys: PEM public key by client name.
        log_directory: Receives Flower's log.

    Yields:
        The transport, and the SuperLink's HOST:PORT on loopback.

    Raises:
        DaemonStoppedError: The SuperLink exited or stopped responding.
    """
    # Without TLS, the SuperLink lets nodes register themselves. The gateway blocks that call and all unknown keys.
    with run_daemon("flower-superlink", ["--insecure"], log_directory) as daemon, _guard_loopback_requests(daemon):
        with ControlHttpClient(f"http://{daemon.address}") as control:
            node_ids = {
                name: control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key)).node_id
                for name, key in public_keys.items()
            }
            app_bundle = build_fab_from_files({"pyproject.toml": _APP_MANIFEST})[0]
            control.StartRun(control_pb2.StartRunRequest(fab=fab_pb2.Fab(content=app_bundle)))
        with _create_executor_client(daemon) as executor:
            token = _acquire_task(executor, TaskType.SERVER_APP)
        with _open_task_client(daemon, token) as client:
            task_input = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = task_input.task_id, task_input.run.run_id
            TaskIdentity.node_id = task_input.context.node_id
            grid = HttpGrid(daemon.address, insecure=True, token=token)
            grid._retry_invoker.max_tries = 3  # the default retries indefinitely after the SuperLink exits
            grid.set_run(run_from_proto(task_input.run))
            try:
                yield ServerTransport(grid, node_ids), daemon.address
            finally:
                grid.close()


class ClientTransport:
    """Receives tasks and sends replies through a SuperNode. Create it with `run_supernode`.

    Args:
        daemon: The SuperNode process.
        executor: An HTTP client that is authorized to acquire its tasks.
    """

    def __init__(self, daemon: Daemon, executor: RuntimeHttpClient) -> None:
        self._daemon, self._executor = daemon, executor

    def process_next_task(self, handle_task: Callable[[bytes], bytes]) -> bool:
        """Reply to the next task, or sleep for POLL_INTERVAL_S if there is none.

        Args:
            handle_task: Maps a task to its reply. An `FvedgeError` that it raises is sent to the server.

        Returns:
            Whether a task was processed.

        Raises:
            DaemonStoppedError: The SuperNode exited.
        """
        self._daemon.check_running()
        if not (token := _acquire_task(self._executor, TaskType.CLIENT_APP)):
            time.sleep(POLL_INTERVAL_S)
            return False
        with _open_task_client(self._daemon, token) as client:
            message, context, _, _ = pull_task_input(client)
            try:
                reply = Message(_wrap_payload(handle_task(_unwrap_payload(message))), reply_to=message)
            except FvedgeError as error:
                reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
            push_message(client, reply, context)
            push_task_output(client, context, SubStatus.COMPLETED, "")
        return True


@contextmanager
def run_supernode(
    server_address: str, certificate_path: Path, private_key_path: Path, log_directory: Path
) -> Iterator[ClientTransport]:
    """Start a SuperNode that connects to the server.

    Args:
        server_address: HOST:PORT of the gateway.
        certificate_path: The server's certificate.
        private_key_path: The client's key.
        log_directory: Receives Flower's log.

    Yields:
        The transport.

    Raises:
        DaemonStoppedError: The SuperNode exited or stopped responding.
    """
    arguments = [
        f"--superlink={server_address}",
        f"--root-certificates={certificate_path}",
        f"--auth-supernode-private-key={private_key_path}",
    ]
    with (
        run_daemon("flower-supernode", arguments, log_directory) as daemon,
        _guard_loopback_requests(daemon),
        _create_executor_client(daemon) as executor,
    ):
        yield ClientTransport(daemon, executor)


def _wrap_payload(data: bytes) -> RecordDict:
    """Use a single array, because Flower makes several HTTP requests per array and the encoder has hundreds."""
    return RecordDict({"message": ArrayRecord({"bytes": Array("uint8", (len(data),), "fvedge", data)})})


def _unwrap_payload(message: Message) -> bytes:
    try:
        return bytes(message.content.array_records["message"]["bytes"].data)
    except KeyError as error:
        raise InvalidMessageError(
            "The Flower message has no fvedge payload; install the same fvedge release on every machine."
        ) from error


def _create_executor_client(daemon: Daemon) -> RuntimeHttpClient:
    signer = SuperExecAuthHttpInterceptor(
        master_secret=daemon.secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    return RuntimeHttpClient(f"http://{daemon.address}", interceptors=[signer])


def _acquire_task(executor: RuntimeHttpClient, task_type: TaskType) -> str:
    """Return the token of a pending task, or an empty string if there is none."""
    return str(executor.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[task_type])).token)


@contextmanager
def _open_task_client(daemon: Daemon, token: str) -> Iterator[RuntimeHttpClient]:
    """Yield an HTTP client for one task, and send heartbeats so that the task does not expire."""

    def send_heartbeat() -> bool:
        with suppress(httpx.HTTPError):
            return bool(client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest()).success)
        return False

    with RuntimeHttpClient(f"http://{daemon.address}", interceptors=[RuntimeTokenHttpInterceptor(token)]) as client:
        heartbeat = HeartbeatSender(send_heartbeat)
        heartbeat.start()
        try:
            yield client
        finally:
            heartbeat.stop()


@contextmanager
def _guard_loopback_requests(daemon: Daemon) -> Iterator[None]:
    """Exclude loopback from the proxy variables that Flower honors, and raise HTTP errors as `DaemonStoppedError`."""
    os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}"
    try:
        yield
    except httpx.HTTPError as error:
        raise DaemonStoppedError(daemon.log_path) from error
