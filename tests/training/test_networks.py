import pytest
import torch

from fvedge.runtime.errors import ModelError
from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.fedpsfv import Settings, create_initial_networks
from fvedge.training.fedpsfv.messages import copy_weights
from fvedge.training.fedpsfv.networks import create_encoder, load_encoder


@pytest.fixture(scope="module")
def weights():
    return copy_weights(load_checkpoint().encoder)


def test_load_encoder_restores_message_weights(weights):
    restored = copy_weights(load_encoder(Settings(), weights))
    assert all(torch.equal(restored[key], tensor) for key, tensor in weights.items())


def test_load_encoder_accepts_embedding_only_weights_without_integer_buffers():
    settings = Settings(use_vein_map=False)
    weights = copy_weights(create_encoder(settings))
    assert copy_weights(load_encoder(settings, weights)).keys() == weights.keys()


def test_load_encoder_rejects_missing_key(weights):
    with pytest.raises(ModelError, match=r"missing keys: \['whitening.mean'\]"):
        load_encoder(Settings(), {key: tensor for key, tensor in weights.items() if key != "whitening.mean"})


def test_load_encoder_rejects_unexpected_key(weights):
    with pytest.raises(ModelError, match=r"unexpected keys: \['vein_map.extra'\]"):
        load_encoder(Settings(), {**weights, "vein_map.extra": torch.zeros(1)})


def test_create_initial_networks_keeps_other_weights_without_vein_map(weights):
    restored = copy_weights(create_initial_networks(Settings(use_vein_map=False)).encoder)
    assert restored.keys() - weights.keys() == {"vein_map.signs"}
    assert all(torch.equal(restored[key], weights[key]) for key in restored.keys() & weights.keys())
