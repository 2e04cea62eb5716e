import numpy as np
import torch

from fvedge.runtime.extraction import MAP_SCALE
from fvedge.runtime.inference import MAP_SHAPE
from fvedge.runtime.matching import compute_similarities
from fvedge.training import losses, pretraining_loops, synthetic_data
from fvedge.training.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint
from fvedge.training.map_similarity import compute_map_similarities
from fvedge.training.models import COMPACT_BACKBONE, Encoder
from fvedge.training.pretrain import pretrain


def test_map_similarities_match_runtime():
    maps = np.random.default_rng(0).integers(-40, 40, (4, *MAP_SHAPE), np.int8)
    maps[1] = np.roll(maps[0], (3, -2), (0, 1))
    float_maps = torch.from_numpy(maps)[None] / MAP_SCALE
    expected = [compute_similarities(probe, maps) for probe in maps]
    is_mated = torch.eye(4, dtype=torch.bool)[None]
    assert np.allclose(compute_map_similarities(float_maps, float_maps, is_mated)[0], expected, atol=1e-4)


def test_losses_are_low_only_for_consistent_captures():
    torch.manual_seed(0)
    labels = torch.arange(12) // 3
    maps, embeddings = torch.randn(12, *MAP_SHAPE) / 64, torch.nn.functional.normalize(torch.randn(12, 512))
    assert (
        losses.compute_map_loss(maps[labels][None], labels[None])
        < 0.01
        < 1
        < losses.compute_map_loss(maps[None], labels[None])
    )
    assert (
        losses.compute_embedding_loss(embeddings[labels], labels)
        < 0.01
        < 1
        < losses.compute_embedding_loss(embeddings, labels)
    )


def test_encoder_group_is_determined_by_seed():
    first, repeated, other = (synthetic_data.render_encoder_group(seed, 0)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_pretrain_updates_both_networks(tmp_path):
    pretrain(
        tmp_path,
        start=BUNDLED_CHECKPOINT,
        detector_steps=2,
        encoder_steps=2,
        group_count=1,
        dataset_size=1,
        worker_count=0,
    )
    before, after = load_checkpoint().state_dict(), load_checkpoint(tmp_path).state_dict()
    assert all(tensor.isfinite().all() for tensor in after.values())
    for name in ("finder.verdict.weight", "encoder.vein_map.fine.weight", "encoder.embedding.2.weight"):
        assert not torch.equal(before[name], after[name])


def test_distillation_reduces_distance_to_teacher():
    torch.manual_seed(0)
    groups = torch.from_numpy(synthetic_data.render_encoder_group(0, 0)[0])[None, :8]
    teacher_maps = pretraining_loops.compute_teacher_maps(load_checkpoint().encoder, groups)
    student = Encoder(kind=COMPACT_BACKBONE)

    def measure_distance():
        return losses.compute_feature_energy(student(groups[0].float())[1] - teacher_maps[0]).mean().item()

    initial_distance = measure_distance()
    pretraining_loops.distill_encoder(student, groups, teacher_maps, step_count=15, group_count=1, rate=5e-3)
    assert measure_distance() < 0.6 * initial_distance
