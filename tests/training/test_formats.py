"""Compatibility with the files in fixtures/, which fvedge 0.1.0 wrote for a network with a single weight.

They are from a run in which north replies and south is disconnected. progress.safetensors is the state after round 1.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer

from fvedge.cli.main import app
from fvedge.training.checkpoint import CHECKPOINT_FILE_NAME
from fvedge.training.fedpsfv import (
    ClientDataset,
    ClientFailure,
    FingerImages,
    RunRecord,
    Settings,
    TrainingRun,
    ValidationMetrics,
    run,
)
from fvedge.training.fedpsfv.messages import Message, Reply, Task, parse_message
from fvedge.training.fedpsfv.server import create_task

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
SETTINGS = Settings(round_count=2, seed=7, learning_rate=0.01, backbone="mobilenetv3", use_edge_margin=False)
IMAGE_DIGEST, SHARED_ID = "0123456789ab", "ab" * 32
DATASET_DIGEST = "443370339076b7e90eecd3584648f07887bbe55a11485448281d7983be190e1b"
DATASET_IDS = [f"north {DATASET_DIGEST} 1"]


@pytest.fixture
def initial_networks():
    encoder = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(encoder.weight)
    return SimpleNamespace(encoder=encoder, trained_on=frozenset())


def read_fixture(name):
    return (FIXTURE_DIRECTORY / name).read_bytes()


def create_reply(round_index):
    metrics = ValidationMetrics(
        eer=0.02,
        eer_lower_bound=0.01,
        eer_upper_bound=0.04,
        embedding_eer=0.05,
        genuine_pair_count=6,
        impostor_pair_count=9,
        tsne_points=[[(1.5, -2.0)]],
    )
    fields, weights = {}, {}
    if 1 <= round_index <= SETTINGS.round_count:
        fields = {"image_count": 3, "loss": 0.5, "image_digests": [IMAGE_DIGEST]}
        weights = {"weight": torch.full((1, 1), 2.0)}
    header = Reply(round_index=round_index, metrics=metrics, shared_fingers={SHARED_ID: (0, 3)}, **fields)
    return Message(header, weights, torch.eye(512)[:1]).to_bytes()


@pytest.mark.parametrize(("name", "header_type"), [("task", Task), ("reply", Reply), ("progress", RunRecord)])
def test_message_round_trip_preserves_bytes(name, header_type):
    data = read_fixture(f"{name}.safetensors")
    assert parse_message(data, header_type).to_bytes() == data


def test_reply_matches_fixture():
    assert create_reply(1) == read_fixture("reply.safetensors")


def test_task_matches_fixture(initial_networks):
    state = parse_message(read_fixture("progress.safetensors"), RunRecord)
    assert create_task("south", state, initial_networks) == read_fixture("task.safetensors")


def test_dataset_digest_is_stable():
    training, validation = FingerImages("1", [], [IMAGE_DIGEST], 0, SHARED_ID), FingerImages("5", [], ["ba9876543210"])
    assert ClientDataset("north", [training], [validation]).compute_digest() == DATASET_DIGEST


def test_federated_run_input_digest_is_stable(tmp_path, initial_networks):
    record = TrainingRun(tmp_path, SETTINGS, initial_networks).state.header
    assert record.input_digest == "0017f230fdf008deb8ec86dde846f66adccd26bc40bb56fc50664b91b856b647"


def test_resumed_run_writes_same_record_file(tmp_path, initial_networks, monkeypatch):
    def exchange_messages(tasks):
        round_index = parse_message(tasks["north"], Task).header.round_index
        return {"north": create_reply(round_index), "south": ClientFailure("it dropped out")}

    for function_name in ("create_baseline_networks", "create_final_networks", "save_checkpoint", "write_report"):
        monkeypatch.setattr(run, function_name, lambda *_: None)
    shutil.copy(FIXTURE_DIRECTORY / "progress.safetensors", tmp_path)
    training_run = TrainingRun(tmp_path, SETTINGS, initial_networks, DATASET_IDS)
    assert len(training_run.state.header.round_results) == 2
    training_run.run_remaining_rounds(["north", "south"], exchange_messages)
    actual, expected = json.loads((tmp_path / "run.json").read_text()), json.loads(read_fixture("run.json"))
    for record in (actual, expected):  # the final task of release 0.1.0 has no initial weights
        del record["run"]["rounds"][-1]["north"]["bytes_down"]
    assert actual == expected


def test_record_file_loads_as_finished_run(tmp_path, initial_networks):
    shutil.copy(FIXTURE_DIRECTORY / "run.json", tmp_path)
    (tmp_path / CHECKPOINT_FILE_NAME).touch()
    assert TrainingRun(tmp_path, SETTINGS, initial_networks, DATASET_IDS).state.header.is_finished


@pytest.mark.parametrize(("command_name", "expected"), json.loads(read_fixture("cli_options.json")).items())
def test_command_option_names_are_stable(command_name, expected):
    command = typer.main.get_command(app)
    for name in command_name.split():
        command = command.commands[name]
    options = (parameter for parameter in command.params if parameter.param_type_name == "option")
    assert [name for option in options for name in option.opts + option.secondary_opts] == expected
