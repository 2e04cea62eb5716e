"""`fvedge federation`, with a real SuperLink and real SuperNodes on loopback."""

import base64
import json
import math
import shutil
import signal
import ssl
import threading
from contextlib import ExitStack, suppress
from functools import partial

import pytest

pytest.importorskip("flwr")

import httpx
import numpy as np
import torch
from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.supercore.task_identity import TaskIdentity
from helpers import find_free_port, invoke_fvedge, wait_until

from fvedge.runtime.errors import ConfigurationError, ConflictError, InvalidInputError
from fvedge.training.checkpoint import CHECKPOINT_FILE_NAME, load_checkpoint
from fvedge.training.federation import create_client_key, create_server_certificate, read_public_key
from fvedge.training.federation.client import FederatedClient
from fvedge.training.federation.connection import ClientConnection, RemoteServer
from fvedge.training.federation.daemon import DaemonStoppedError
from fvedge.training.federation.flower import (
    SHUTDOWN_MESSAGE,
    UpdateMasker,
    aggregate_securely,
    run_superlink,
    run_supernode,
)
from fvedge.training.federation.flower import secagg_protocol as protocol
from fvedge.training.federation.gateway import HANDSHAKE_PATH, PUBLIC_KEY_HEADER, create_listener, run_gateway
from fvedge.training.federation.keys import read_private_key, read_registered_keys
from fvedge.training.federation.peers import PeerList
from fvedge.training.fedpsfv import (
    Client,
    ClientFailure,
    GalleryCredentials,
    InvalidMessageError,
    PrototypeAggregator,
    RunRecord,
    Settings,
    TooFewClientsError,
    TrainingError,
    load_client_datasets,
)
from fvedge.training.fedpsfv.messages import Message, Reply, Task, copy_weights, create_empty_prototypes, parse_message
from fvedge.training.fedpsfv.server import aggregate_round, create_task


class Federation:
    """A server directory with the clients north and south registered, as in docs/federation.md."""

    def __init__(self, directory, start_fvedge):
        self._directory, self._start_fvedge, self.port = directory, start_fvedge, find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.certificate_path = directory / "server" / "server.pem"
        invoke_fvedge("federation", "init", directory / "server", "--host", "127.0.0.1")
        for name in ("north", "south"):
            self.register_client(name)

    def register_client(self, name):
        invoke_fvedge("federation", "key", name, "--out", self._directory)
        invoke_fvedge("federation", "admit", self._directory / "server", self._directory / f"{name}.pub")

    def start_server(self, *options):
        return self._start_fvedge(
            *("federation", "serve", self._directory / "server", "--out", self._directory / "output"),
            *("--host", "127.0.0.1", "--port", self.port, "--wait", 120, *options),
        )

    def start_client(self, source, *options):
        return self._start_fvedge(
            *("federation", "join", source, "--out", self._directory / source.name, "--wait", 120),
            *("--server", self.address, "--certificate", self.certificate_path),
            *("--key", self._directory / f"{source.name}.key", *options),
        )


@pytest.fixture
def federation(tmp_path, start_fvedge):
    return Federation(tmp_path, start_fvedge)


def wait_for_output(process, expected_text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if expected_text in line:
            return
    pytest.fail(f"The process exited without printing {expected_text!r}: {''.join(lines)}")


def wait_for_exit(process, expected_code=0):
    """Check the exit code, and return the remaining output."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == expected_code, output
    return output


def compute_unmasked_round(sources, output_directory):
    """Return the global weights after the only round of a run in this process, with one thread like the clients."""
    record = RunRecord(settings=Settings(round_count=1), input_digest="", round_results=[{}])
    state = Message(record, copy_weights(load_checkpoint().encoder), create_empty_prototypes())
    datasets = load_client_datasets({source.name: source for source in sources}, GalleryCredentials(), {})
    aggregator, thread_count = PrototypeAggregator(None, output_directory), torch.get_num_threads()
    tasks = {dataset.name: create_task(dataset.name, state, None) for dataset in datasets}
    torch.set_num_threads(1)
    clients = {dataset.name: Client(dataset, aggregator) for dataset in datasets}
    replies = {name: client.run_round(client.parse_task(tasks[name])).to_bytes() for name, client in clients.items()}
    torch.set_num_threads(thread_count)
    return aggregate_round(state, tasks, replies).weights


def test_secure_federation_matches_unmasked_average_after_server_restart(federation, client_directories, tmp_path):
    east_directory = shutil.copytree(client_directories[1], tmp_path / "data" / "east")
    shutil.rmtree(east_directory / "1")
    sources = [*client_directories, east_directory]
    federation.register_client("east")
    server = federation.start_server("--rounds", 1)
    clients = [federation.start_client(source) for source in client_directories]
    clients.append(
        federation.start_client(east_directory, "--peer", tmp_path / "north.pub", "--peer", tmp_path / "south.pub")
    )
    wait_for_output(server, "Initial model: ")
    server.kill()
    server.wait()
    assert not len(parse_message((tmp_path / "output" / "progress.safetensors").read_bytes(), RunRecord).prototypes)
    server = federation.start_server("--rounds", 1)
    expected_weights = compute_unmasked_round(sources, tmp_path)
    assert "resumes after round 0" in wait_for_exit(server)
    assert all("Masked the weights of round 1 in a sum of 3 clients" in wait_for_exit(client) for client in clients)

    for directory_name in ("output", "north", "south", "east"):
        candidate = load_checkpoint(tmp_path / directory_name / "candidate")
        assert len(candidate.trained_on) == 36
        for name, tensor in copy_weights(candidate.encoder.backbone).items():
            torch.testing.assert_close(tensor, expected_weights[f"backbone.{name}"], atol=1e-5, rtol=1e-5)


def test_client_that_joins_in_final_round_keeps_better_initial_model(client_directories, tmp_path):
    initial = load_checkpoint()
    initial.trained_on = frozenset({"0123456789ab"})
    weights = copy_weights(initial.encoder)
    weights["whitening.mean"] += 100  # the offset dominates every vein map
    record = RunRecord(settings=Settings(round_count=1), input_digest="", round_results=[{}, {}])
    (dataset,) = load_client_datasets({"north": client_directories[0]}, GalleryCredentials(), {})
    client = FederatedClient(Client(dataset, PrototypeAggregator(None, tmp_path)), None, None, tmp_path)
    client.handle_task(create_task("north", Message(record, weights, create_empty_prototypes()), initial))
    assert client.selection_summary.startswith("north: selected the initial model: ")
    assert load_checkpoint(tmp_path).get_metadata() == initial.get_metadata()
    assert load_checkpoint(tmp_path).encoder.whitening.mean.equal(initial.encoder.whitening.mean)
    assert "impostor scores" in load_checkpoint(tmp_path / "candidate").deployment_failure


@pytest.fixture
def gateway(federation, tmp_path):
    """Run a SuperLink and its gateway. Yield the transport, and a function that stops the gateway."""
    public_keys = read_registered_keys(tmp_path / "server")
    with (
        create_listener("127.0.0.1", federation.port) as listener,
        run_superlink(public_keys, tmp_path) as (transport, superlink_address),
        ExitStack() as stack,
    ):
        stack.enter_context(run_gateway(listener, tmp_path / "server", public_keys.values(), superlink_address))
        yield transport, stack.close


def test_supernode_exits_if_connection_closes_during_tls_handshake(federation, gateway, tmp_path):
    server_transport, stop_gateway = gateway
    supernode = run_supernode(federation.address, federation.certificate_path, tmp_path / "south.key", tmp_path)
    with pytest.raises(DaemonStoppedError), supernode as transport:
        wait_until(server_transport.list_online_clients, 60)
        stop_gateway()
        with create_listener("127.0.0.1", federation.port) as listener:
            listener.settimeout(0.25)
            for _ in range(120):
                with suppress(TimeoutError), listener.accept()[0] as connection:
                    connection.recv(2**16)
                transport.process_next_task(bytes)


def test_gateway_rejects_unauthorized_requests(federation, gateway, tmp_path):
    key_path = tmp_path / "south.key"
    headers = {PUBLIC_KEY_HEADER: base64.b64encode(read_public_key(tmp_path / "south.pub")).decode()}
    ssl_context = ssl.create_default_context(cafile=federation.certificate_path)
    with httpx.Client(base_url=f"https://{federation.address}", headers=headers, verify=ssl_context) as client:
        for path in ("/v1/control/start-run", "/v1/fleet/register-node", "/v1/runtime/acquire-task", "/docs"):
            assert client.post(path).status_code == 404
        # A registered public key is not sufficient without a signature.
        response = client.post("/v1/fleet/pull-messages", headers={"content-type": "application/protobuf"})
        assert response.status_code == 401
        assert client.get(HANDSHAKE_PATH).json().keys() == {"instance", "time", "clients"}

    unregistered_key_path, _ = create_client_key("west", tmp_path)
    with pytest.raises(ConfigurationError, match="is not registered"):
        RemoteServer(federation.address, federation.certificate_path, unregistered_key_path).fetch_handshake()
    other_certificate_path = create_server_certificate(tmp_path / "other", ["127.0.0.1"])
    with pytest.raises(ConfigurationError, match="Certificate verification failed"):
        RemoteServer(federation.address, other_certificate_path, key_path).fetch_handshake()


def test_server_excludes_failing_client_until_it_rejoins(federation, client_directories, tmp_path):
    server, north = federation.start_server("--rounds", 2), federation.start_client(client_directories[0])
    wait_for_output(server, "Waiting on port")
    received_rounds = []

    def handle_task(data):
        """Act as south: send NaN in round 1, and disconnect in round 2."""
        task = parse_message(data, Task)
        round_index, is_training = task.header.round_index, task.header.is_training_round
        received_rounds.append(round_index)
        if round_index == 2:
            north.send_signal(signal.SIGSTOP)  # prevents the run from finishing before south rejoins
            raise KeyboardInterrupt
        weights = {name: tensor * (math.nan if round_index == 1 else 1) for name, tensor in task.weights.items()}
        header = Reply(round_index=round_index, image_count=int(is_training))
        return Message(header, weights if is_training else {}, create_empty_prototypes()).to_bytes()

    def resume_north():
        wait_until(lambda: (tmp_path / "output" / "flower.log").read_text().count("Activated node_id") >= 3, 600)
        north.send_signal(signal.SIGCONT)

    remote_server = RemoteServer(federation.address, federation.certificate_path, tmp_path / "south.key")
    connection = ClientConnection(remote_server, lambda _keys: None, handle_task, lambda: 3 in received_rounds, 120)
    with pytest.raises(KeyboardInterrupt):
        connection.run_client_loop(tmp_path)
    threading.Thread(target=resume_north, daemon=True).start()
    connection.run_client_loop(tmp_path)

    output = wait_for_exit(server)
    assert "south excluded (invalid reply: NaN" in output
    assert "south excluded (disconnected)" in output
    assert json.loads((tmp_path / "output" / "run.json").read_text())["run"]["rounds"][-1]["south"]["left_out"] is None
    assert all("the server sees each client's weights" in text for text in (output, wait_for_exit(north)))
    assert (tmp_path / "north" / CHECKPOINT_FILE_NAME).exists()


def test_serve_fails_if_no_client_joins(federation, tmp_path):
    options = "--out", tmp_path / "output", "--host", "127.0.0.1", "--port", 0, "--wait", 0
    with pytest.raises(TrainingError, match="No client joined"):
        invoke_fvedge("federation", "serve", tmp_path / "server", *options)


def test_serve_option_sets_only_its_setting(parse_settings, settings_case, tmp_path):
    options, fields = settings_case
    settings, _ = parse_settings("federation", "serve", tmp_path, "--out", tmp_path, "--host", "127.0.0.1", *options)
    assert settings == Settings(**fields)


def test_protocol_constants_are_stable():
    assert (HANDSHAKE_PATH, SHUTDOWN_MESSAGE) == ("/v1/fvedge/hello", b"goodbye")


def test_server_directory_layout_is_stable(federation, tmp_path):
    paths = sorted(str(path.relative_to(tmp_path / "server")) for path in (tmp_path / "server").rglob("*.*"))
    assert paths == ["server.key", "server.pem", "sites/north.pub", "sites/south.pub"]


def test_private_keys_are_owner_only(federation, tmp_path):
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*.key")] == [0, 0, 0]


def test_private_keys_are_not_overwritten(federation, tmp_path):
    for arguments in (("init", tmp_path / "server", "--host", "localhost"), ("key", "north", "--out", tmp_path)):
        with pytest.raises(ConflictError, match="already exists"):
            invoke_fvedge("federation", *arguments)


def test_register_client_rejects_private_key_file(federation, tmp_path):
    with pytest.raises(ConfigurationError, match=r"not a valid \.pub"):
        invoke_fvedge("federation", "admit", tmp_path / "server", tmp_path / "north.key")


def test_create_client_key_rejects_path_in_name(tmp_path):
    with pytest.raises(InvalidInputError, match="client name must be"):
        invoke_fvedge("federation", "key", "../north", "--out", tmp_path / "keys")


class SecureRound:
    """Round 1 in this process, on a network with one tensor. Client i of "abcd" adds i + 1 to it, on i + 1 images.

    Attributes:
        edit_request: Called with each request's client name, stage and records, which it may modify. If it returns a
            true value, the client is disconnected.
        edit_reply: Called in the same way with each reply.
        replies: The records of each client's latest reply, by (name, stage).
    """

    def __init__(self, directory):
        record = RunRecord(settings=Settings(), input_digest="", round_results=[{}])
        self.state = Message(record, {"w": torch.zeros(1000)}, create_empty_prototypes())
        key_paths = {name: create_client_key(name, directory) for name in "abcd"}
        self.public_keys = {name: read_public_key(paths[1]) for name, paths in key_paths.items()}
        self.trusted_keys = set(self.public_keys.values())
        self.maskers = {name: UpdateMasker(read_private_key(paths[0])) for name, paths in key_paths.items()}
        self.edit_request = self.edit_reply = lambda *_: None
        self.replies = {}

    def train_client(self, name, start_value=0.0, change=None):
        count = "abcd".index(name) + 1
        task = Message(self.state.header.next_task, {"w": torch.full((1000,), start_value)}, self.state.prototypes)
        weights = {"w": task.weights["w"] + (change or count)}
        reply = Message(Reply(round_index=1, image_count=count), weights, self.state.prototypes)
        return self.maskers[name].withhold_weights(task, reply).to_bytes()

    def run_round(self, names="abcd", **responses):
        responses = {name: responses.get(name) or self.train_client(name) for name in names}
        aggregator = partial(aggregate_securely, self._exchange_messages, self.public_keys)
        return aggregate_round(self.state, dict.fromkeys(names, b""), responses, aggregator)

    def _exchange_messages(self, payloads):
        return {name: self._deliver_request(name, protocol.parse_records(data)) for name, data in payloads.items()}

    def _deliver_request(self, name, request):
        stage = request[RECORD_KEY_CONFIGS][Key.STAGE]
        if self.edit_request(name, stage, request):
            return ClientFailure("disconnected")
        try:
            data = self.maskers[name].handle_message(protocol.serialize_records(request), self.trusted_keys)
        except InvalidMessageError as error:
            return ClientFailure(str(error))
        reply = self.replies[name, stage] = protocol.parse_records(data)
        self.edit_reply(name, stage, reply)
        return protocol.serialize_records(reply)


@pytest.fixture
def secure_round(tmp_path):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # the transport sets these in a real run
    return SecureRound(tmp_path)


def test_secure_round_sends_only_weights_masked_with_shake256(secure_round, monkeypatch):
    seeds, shake_256 = [], protocol.hashlib.shake_256
    monkeypatch.setattr(protocol.hashlib, "shake_256", lambda seed: seeds.append(seed[4:]) or shake_256(seed))
    assert secure_round.run_round("abc").weights["w"].tolist() == pytest.approx([14 / 6] * 1000, abs=1e-5)
    assert len(set(seeds)) == 6  # three private masks and three pairwise masks
    reply = secure_round.replies["a", Stage.COLLECT_MASKED_VECTORS]
    assert not any(reply.array_records.values())
    masked_values = bytes_to_ndarray(reply[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS][1]) / protocol.MODULUS_RANGE
    assert np.histogram(masked_values, 4, (0, 1))[0].tolist() == pytest.approx([250] * 4, abs=80)


@pytest.mark.parametrize(
    ("failed_stage", "expected_weight", "expected_reason"),
    [*((stage, 14 / 6, "disconnected") for stage in Stage.all()[:3]), (Stage.UNMASK, 3, None)],
)
def test_secure_round_survives_one_of_four_clients_dropping_out(
    secure_round, failed_stage, expected_weight, expected_reason
):
    secure_round.edit_request = lambda name, stage, _: (name, stage) == ("d", failed_stage)
    state = secure_round.run_round()
    assert state.weights["w"].mean().item() == pytest.approx(expected_weight, abs=1e-5)
    assert state.header.round_results[-1]["d"].exclusion_reason == expected_reason


def test_secure_round_unmasks_nothing_with_two_remaining_clients(secure_round):
    secure_round.edit_request = lambda name, stage, _: (name, stage) == ("c", Stage.COLLECT_MASKED_VECTORS)
    with pytest.raises(TooFewClientsError, match=r"round 1 for secure aggregation \(c: disconnected\)"):
        secure_round.run_round("abc")
    assert ("a", Stage.UNMASK) not in secure_round.replies


def test_secure_round_rejects_masks_that_do_not_cancel(secure_round):
    def replace_masked_weights(name, stage, reply):
        if (name, stage) == ("c", Stage.COLLECT_MASKED_VECTORS):
            reply[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS][1] = ndarray_to_bytes(np.zeros(1001, np.int64))

    secure_round.edit_reply = replace_masked_weights
    with pytest.raises(TrainingError, match="the masks did not cancel"):
        secure_round.run_round("abc")


@pytest.mark.parametrize(
    ("edited_stage", "record_name", "key", "edit_value", "message"),
    [
        (Stage.SETUP, RECORD_KEY_CONFIGS, Key.THRESHOLD, lambda _: 2, "expected threshold 3, got 2"),
        (Stage.SETUP, RECORD_KEY_CONFIGS, Key.MOD_RANGE, lambda _: 2, "expected mod_range"),
        (Stage.SETUP, RECORD_KEY_CONFIGS, Key.MAX_WEIGHT, lambda _: 1000.0, "invalid signature"),
        (Stage.SETUP, protocol.PARTICIPANTS_RECORD, Key.NODE_ID_LIST, lambda ids: ids[:2], "at least 3 participants"),
        (Stage.SETUP, protocol.PARTICIPANTS_RECORD, Key.NODE_ID_LIST, lambda ids: [*ids, 1], "trusted peers"),
        (Stage.COLLECT_MASKED_VECTORS, RECORD_KEY_CONFIGS, Key.SOURCE_LIST, lambda ids: ids[:1] * 2, "key shares"),
        (Stage.UNMASK, RECORD_KEY_CONFIGS, Key.DEAD_NODE_ID_LIST, lambda _: [1], "dropped clients"),
        (Stage.UNMASK, RECORD_KEY_CONFIGS, Key.ACTIVE_NODE_ID_LIST, lambda ids: ids[:1] * 3, "active clients"),
    ],
)
def test_masker_rejects_unsafe_request(secure_round, edited_stage, record_name, key, edit_value, message):
    def edit_request(name, stage, request):
        if (name, stage) == ("a", edited_stage):
            request[record_name][key] = edit_value(request[record_name][key])

    secure_round.edit_request = edit_request
    with pytest.raises(TooFewClientsError, match=f"a: rejected secure aggregation: [^;]*{message}"):
        secure_round.run_round("abc")


def test_masker_rejects_peer_that_received_other_global_weights(secure_round):
    with pytest.raises(TooFewClientsError, match="received another task"):
        secure_round.run_round("abc", c=secure_round.train_client("c", start_value=1.0))


def test_masker_repeats_round_only_with_same_participants(secure_round):
    secure_round.run_round("abcd")
    secure_round.run_round("abcd")
    with pytest.raises(TooFewClientsError, match="already summed with other participants"):
        secure_round.run_round("abc")


def test_masker_rejects_nan_weights(secure_round):
    with pytest.raises(InvalidMessageError, match="NaN"):
        secure_round.train_client("a", change=math.nan)


def test_peer_list_rejects_downgrade_and_new_key_after_restart(secure_round, tmp_path):
    keys = list(secure_round.public_keys.values())
    PeerList(keys[0], [], tmp_path).check_server_keys(frozenset(keys[:3]))
    for server_keys, message in ((keys[:2], "requires secure aggregation"), (keys, "does not trust")):
        with pytest.raises(ConfigurationError, match=message):
            PeerList(keys[0], [], tmp_path).check_server_keys(frozenset(server_keys))


def test_peer_option_requires_masking_from_first_contact(secure_round, tmp_path):
    keys = list(secure_round.public_keys.values())
    with pytest.raises(ConfigurationError, match="requires secure aggregation"):
        PeerList(keys[0], [tmp_path / "b.pub", tmp_path / "c.pub"], tmp_path).check_server_keys(frozenset(keys[:2]))
    with pytest.raises(ConfigurationError, match="at least 2 other clients, got 1"):
        PeerList(keys[0], [tmp_path / "a.pub", tmp_path / "b.pub"], tmp_path)
