import hashlib
import pickle

import pytest
import torch

from fvedge.runtime import ModelError
from fvedge.runtime.extraction import Template
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.runtime.matching import compute_similarities
from fvedge.training.checkpoint import CHECKPOINT_FILE_NAME, Networks, load_checkpoint, save_checkpoint
from fvedge.training.models.heads import EmbeddingAsMap


@pytest.mark.parametrize(("kind", "vein_map"), [("efficientnetv2-s", True), ("convnext-tiny", False)])
def test_checkpoint_restores_backbone_and_weights(tmp_path, kind, vein_map):
    networks, input_tensor = Networks(kind=kind, vein_map=vein_map).eval(), 255 * torch.rand(1, 2, 64, 128)
    networks.trained_on = frozenset({"0123456789ab"})
    loaded = load_checkpoint(save_checkpoint(networks, tmp_path))
    with torch.no_grad():
        outputs, expected = loaded.encoder(input_tensor), networks.encoder(input_tensor)
    assert [output.shape for output in outputs] == [(1, EMBEDDING_SIZE), (1, *MAP_SHAPE)]
    assert all(map(torch.equal, outputs, expected))
    assert loaded.trained_on == networks.trained_on


def test_embedding_as_map_preserves_cosines():
    first, other = torch.linalg.qr(torch.randn(EMBEDDING_SIZE, 2, generator=torch.Generator().manual_seed(0)))[0].T
    embeddings = torch.stack([first, 0.8 * first + 0.6 * other, 0.6 * first + 0.8 * other])
    outputs = zip(embeddings.numpy(), EmbeddingAsMap()(embeddings).numpy(), strict=True)
    maps = torch.stack([torch.from_numpy(Template.from_outputs(*output).vein_map) for output in outputs]).numpy()
    assert compute_similarities(maps[0], maps).tolist() == pytest.approx([1, 0.8, 0.6], abs=0.02)


def test_load_checkpoint_rejects_pickle(tmp_path):
    (tmp_path / CHECKPOINT_FILE_NAME).write_bytes(pickle.dumps({"weights": [1.0]}))
    with pytest.raises(ModelError, match="not a valid checkpoint"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(("vein_map", "expected_digest"), [(True, "c66d3dab7a535c44"), (False, "08e51046b26b58d2")])
def test_state_dict_keys_match_format_1(vein_map, expected_digest):
    """The expected values are digests of the sorted keys that release 0.1.0 writes."""
    keys = sorted(Networks(kind="mobilenetv3", vein_map=vein_map).state_dict())
    assert hashlib.sha256(" ".join(keys).encode()).hexdigest()[:16] == expected_digest
