"""Encode a client's ROIs, and measure verification accuracy on its validation subjects."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fvedge.evaluation.metrics import ScoreSet
from fvedge.evaluation.verification import PairScores, compare_all_pairs
from fvedge.runtime.extraction import MAP_SCALE, MIN_FEATURE_ENERGY, Template
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.training.fedpsfv.dataset import FingerImages
from fvedge.training.fedpsfv.messages import MAX_TSNE_FINGER_COUNT, ValidationMetrics
from fvedge.training.models import Encoder

BATCH_SIZE = 32
# Comparing within blocks keeps every genuine pair, and enough impostor pairs to estimate the EER.
FINGERS_PER_BLOCK = 24


@torch.no_grad()
def encode_rois(encoder: Encoder, rois: Sequence[Array], progress_title: str) -> tuple[Tensor, Tensor]:
    """Switch the encoder to evaluation mode and run it in batches.

    Args:
        encoder: The encoder, on any device.
        rois: N uint8 images of shape ROI_SHAPE.
        progress_title: Label of the progress bar.

    Returns:
        Embeddings (N, EMBEDDING_SIZE) and vein maps (N, *MAP_SHAPE), float32 on the CPU.
    """
    device = next(encoder.eval().parameters()).device
    offsets = track_progress(range(0, len(rois), BATCH_SIZE), progress_title, "step")
    batches = (np.array([enhance(roi) for roi in rois[offset : offset + BATCH_SIZE]]) for offset in offsets)
    embeddings, vein_maps = zip(*(encoder(torch.from_numpy(batch).to(device)) for batch in batches), strict=True)
    return torch.cat(embeddings).cpu(), torch.cat(vein_maps).cpu()


def evaluate_model(encoder: Encoder, fingers: Sequence[FingerImages], include_tsne: bool) -> ValidationMetrics | None:
    """Measure the EER with the runtime's comparison function.

    Args:
        encoder: The encoder to evaluate.
        fingers: The validation fingers.
        include_tsne: Whether to compute t-SNE points for the report.

    Returns:
        The metrics, or None if there is no genuine pair or no impostor pair.
    """
    if not any(finger.rois for finger in fingers):
        return None
    templates = extract_templates(encoder, fingers)
    score_sets = compute_block_scores(templates, fingers)
    map_eer, embedding_eer = (scores.compute_eer() for scores in score_sets)
    if map_eer is None or embedding_eer is None:
        return None
    return ValidationMetrics(
        eer=map_eer.rate,
        eer_lower_bound=map_eer.low,
        eer_upper_bound=map_eer.high,
        embedding_eer=embedding_eer.rate,
        genuine_pair_count=map_eer.operating_point.false_rejects.total,
        impostor_pair_count=map_eer.operating_point.false_accepts.total,
        tsne_points=_compute_tsne_points(templates) if include_tsne else [],
    )


def extract_templates(encoder: Encoder, fingers: Sequence[FingerImages]) -> list[list[Template | None]]:
    """Extract a template from every image.

    Args:
        encoder: The encoder.
        fingers: Fingers with at least one ROI among them.

    Returns:
        One list per finger, with None for each failure to acquire.
    """
    rois = [roi for finger in fingers for roi in finger.rois]
    outputs = zip(*(output.numpy() for output in encode_rois(encoder, rois, "Validation")), strict=True)
    templates = (
        template if _has_sufficient_energy(template) else None
        for template in itertools.starmap(Template.from_outputs, outputs)
    )
    return [[*itertools.islice(templates, len(finger.rois)), *[None] * finger.unusable_count] for finger in fingers]


def compute_block_scores(
    templates: list[list[Template | None]], fingers: Sequence[FingerImages]
) -> tuple[ScoreSet, ScoreSet]:
    """Run `compute_pair_scores` on blocks of at most FINGERS_PER_BLOCK fingers."""
    return compute_pair_scores(templates, fingers, math.ceil(len(fingers) / FINGERS_PER_BLOCK))


def compute_pair_scores(
    templates: list[list[Template | None]], fingers: Sequence[FingerImages], block_count: int = 1
) -> tuple[ScoreSet, ScoreSet]:
    """Compare all pairs of images within each block of fingers.

    Args:
        templates: The output of `extract_templates`.
        fingers: The same fingers, in the same order.
        block_count: Number of blocks. 1 compares all pairs.

    Returns:
        The vein map scores and the embedding scores.
    """
    all_templates = list(itertools.chain.from_iterable(templates))
    labels = np.repeat(np.arange(len(fingers)), list(map(len, templates)))
    subject_indices = np.unique([finger.subject for finger in fingers], return_inverse=True)[1][labels]
    blocks = []
    for block_index in range(block_count):
        indices = np.flatnonzero(labels % block_count == block_index)
        pairs = compare_all_pairs([all_templates[index] for index in indices], labels[indices])
        blocks.append(
            (
                indices[pairs.probe_indices],
                indices[pairs.reference_indices],
                pairs.is_genuine,
                pairs.scores,
                pairs.embedding_scores,
            )
        )
    pairs = PairScores(*map(np.concatenate, zip(*blocks, strict=True)))
    return pairs.to_score_set(subject_indices), pairs.to_score_set(subject_indices, use_embedding=True)


def _has_sufficient_energy(template: Template) -> bool:
    """Apply the runtime's feature energy check."""
    return bool(np.square(template.vein_map / MAP_SCALE).sum() >= MIN_FEATURE_ENERGY)


def _compute_tsne_points(templates: list[list[Template | None]]) -> list[list[tuple[float, float]]]:
    """Run t-SNE on the client, so that the server receives two coordinates per image instead of its embedding."""
    from sklearn.manifold import TSNE

    acquired = ([template for template in finger if template] for finger in templates)
    fingers = [finger for finger in acquired if finger][:MAX_TSNE_FINGER_COUNT]
    embeddings = np.array([template.embedding for finger in fingers for template in finger], np.float32)
    tsne = TSNE(perplexity=min(8, len(embeddings) - 1), init="random", random_state=0, method="exact")
    points = iter(tsne.fit_transform(embeddings).round(1).tolist())
    return [list(itertools.islice(points, len(finger))) for finger in fingers]
