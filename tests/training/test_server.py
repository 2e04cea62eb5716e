"""The server step, on a network with a single weight."""

import math

import pytest
import torch
from torch import tensor

from fvedge.training.fedpsfv import ClientFailure, RunRecord, Settings, TrainingError
from fvedge.training.fedpsfv.messages import Message, Reply, Task, create_empty_prototypes, parse_message
from fvedge.training.fedpsfv.report import format_latest_round
from fvedge.training.fedpsfv.server import aggregate_round, create_task

BASIS = torch.eye(512)
SHARED_ID = "ab" * 32


@pytest.fixture
def state():
    """The server's state before round 1."""
    record = RunRecord(settings=Settings(round_count=3), input_digest="", round_results=[{}])
    return Message(record, {"w": torch.zeros(1)}, create_empty_prototypes())


def create_reply(weight=1.0, prototypes=BASIS[:0], **fields):
    weights = weight if isinstance(weight, dict) else {"w": tensor([weight])}
    return Message(Reply(**{"round_index": 1, "image_count": 10, **fields}), weights, prototypes).to_bytes()


def aggregate_responses(state, **responses):
    return aggregate_round(state, dict.fromkeys(responses, b"task"), responses)


def get_next_task(client_name, state):
    return parse_message(create_task(client_name, state, None), Task)


def test_create_task_contains_average_and_only_remote_prototypes(state):
    state = aggregate_responses(state, b=create_reply(5.0, BASIS[2:3], image_count=30), a=create_reply(1.0, BASIS[:2]))
    assert get_next_task("a", state).weights["w"].item() == 4
    assert torch.equal(get_next_task("a", state).prototypes, BASIS[2:3])
    assert torch.equal(get_next_task("b", state).prototypes, BASIS[:2])


def test_create_task_merges_prototypes_of_shared_finger(state):
    reply_a = create_reply(1.0, BASIS[:2], shared_fingers={SHARED_ID: (0, 6)})
    reply_b = create_reply(1.0, BASIS[2:4], shared_fingers={SHARED_ID: (1, 2)})
    task = get_next_task("a", aggregate_responses(state, a=reply_a, b=reply_b))
    assert task.header.shared_fingers == {SHARED_ID: 1}
    assert task.prototypes[:, :4].tolist() == [[0, 0, 1, 0], [0.375, 0, 0, 0.125]]


INVALID_RESPONSES = {
    "NaN weight": create_reply(math.nan),
    "infinite weight": create_reply(math.inf),
    "weight out of range": create_reply(1e30),
    "wrong shape": create_reply({"w": torch.ones(2)}),
    "wrong dtype": create_reply({"w": torch.ones(1, dtype=torch.int64)}),
    "wrong keys": create_reply({"v": torch.ones(1)}),
    "no weights": create_reply({}),
    "NaN prototypes": create_reply(9.0, BASIS[:1] * math.nan),
    "wrong prototype size": create_reply(9.0, BASIS[:1, :8]),
    "shared index out of range": create_reply(9.0, shared_fingers={SHARED_ID: (3, 1)}),
    "previous round": create_reply(9.0, round_index=0),
    "truncated": create_reply(9.0)[:-9],
    "empty": b"",
    "no reply": ClientFailure("disconnected"),
}


@pytest.mark.parametrize("response", INVALID_RESPONSES.values(), ids=INVALID_RESPONSES)
def test_aggregate_round_excludes_invalid_client_for_one_round(state, response):
    state = aggregate_responses(state, north=create_reply(2.0), south=response)
    assert state.weights["w"].item() == 2
    assert "south excluded (" in format_latest_round(state.header)
    state = aggregate_responses(state, north=create_reply(2.0, round_index=2), south=create_reply(4.0, round_index=2))
    assert state.weights["w"].item() == 3


def test_aggregate_round_fails_without_valid_reply(state):
    with pytest.raises(TrainingError, match=r"round 1 \(a: invalid reply: NaN"):
        aggregate_responses(state, a=create_reply(math.nan))
