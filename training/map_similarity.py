"""The runtime's elastic cross-correlation in PyTorch, with gradients.

The alignment search needs no gradient. Only the pairs that dominate a contrastive loss are then recomputed with one, at
their best alignment, which is several times faster than differentiating the search.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fvedge.runtime.matching import cross_correlation as correlation

SELECTED_PAIR_COUNT = 18  # for each probe: its mated references, then the hardest negatives
_STRIP_LENGTH = correlation.MAP_LENGTH // correlation.STRIP_COUNT


def compute_map_similarities(probes: Tensor, references: Tensor, is_mated: Tensor) -> Tensor:
    """Compute `matching.compute_similarities` for the mated pairs and the hardest negatives within each group.

    Args:
        probes: float32 vein maps of shape (groups, N, *MAP_SHAPE).
        references: float32 vein maps of shape (groups, M, *MAP_SHAPE).
        is_mated: Boolean, shape (groups, N, M). These pairs are selected first.

    Returns:
        Similarities of shape (groups, N, M). All except each probe's SELECTED_PAIR_COUNT pairs are -1.
    """
    padded_probes = functional.pad(probes, (0, 0, correlation.MAX_ROLL, correlation.MAX_ROLL))
    padded_references = functional.pad(references, (0, 0, 0, 0, correlation.MAX_SHIFT, correlation.MAX_SHIFT))
    overlap_gain = torch.from_numpy(correlation.OVERLAP_GAIN).to(probes.device)
    with torch.no_grad():
        products = _correlate_strips(padded_probes, padded_references)
        elastic = torch.maximum(products, _dilate_axis(_dilate_axis(products, 3), 5) * correlation.DISPLACEMENT_WEIGHT)
        similarities, alignments = (elastic.sum(1).transpose(2, 3) * overlap_gain).flatten(3).max(3)
        selected = (similarities + 10 * is_mated).topk(min(SELECTED_PAIR_COUNT, references.shape[1])).indices
        alignments = alignments.gather(2, selected)
        rolls, shifts, weights = _find_strip_alignments(products, selected, alignments)

    group, probe, _, strip = _make_index_grids(rolls)
    axial = strip[..., None] * _STRIP_LENGTH + torch.arange(_STRIP_LENGTH, device=probes.device)
    probe_rows = ((group * probes.shape[1] + probe)[..., None] * correlation.MAP_LENGTH + axial)[..., None]
    lateral = rolls[..., None, None] + torch.arange(correlation.MAP_WIDTH, device=probes.device)
    probe_cells = padded_probes.flatten(0, 3).index_select(0, (probe_rows * padded_probes.shape[3] + lateral).flatten())
    reference_rows = (group * references.shape[1] + selected[..., None]) * padded_references.shape[2] + shifts
    reference_cells = padded_references.flatten(0, 2).index_select(0, (reference_rows[..., None] + axial).flatten())
    strip_products = (probe_cells.view(*rolls.shape, -1) * reference_cells.view(*rolls.shape, -1)).sum(-1)
    selected_similarities = (strip_products * weights).sum(-1) * overlap_gain.flatten()[alignments]
    return torch.full_like(similarities, -1).scatter(2, selected, selected_similarities)


def _correlate_strips(padded_probes: Tensor, padded_references: Tensor) -> Tensor:
    """Return each strip's dot product at each alignment: (groups, STRIP_COUNT, N, ROLL_COUNT, M, SHIFT_COUNT)."""
    strips = correlation.STRIP_COUNT, _STRIP_LENGTH
    rolled = padded_probes.unfold(3, correlation.MAP_WIDTH, 1).unflatten(2, strips).permute(0, 2, 1, 4, 3, 6, 5)
    shifted = padded_references.unfold(2, correlation.MAP_LENGTH, 1).unflatten(5, strips).permute(0, 5, 1, 2, 6, 3, 4)
    products = rolled.flatten(4).flatten(2, 3) @ shifted.flatten(4).flatten(2, 3).transpose(2, 3)
    strip_products: Tensor = products.float().view(*rolled.shape[:4], *shifted.shape[2:4])
    return strip_products


def _dilate_axis(values: Tensor, axis: int) -> Tensor:
    """Return the maximum of each element and its two neighbors along `axis`."""
    dilated, length = values.clone(), values.shape[axis] - 1
    for start in (0, 1):
        dilated.narrow(axis, start, length).clamp_(min=values.narrow(axis, 1 - start, length))
    return dilated


def _find_strip_alignments(products: Tensor, selected: Tensor, alignments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best roll, shift and weight of each strip, as arrays of shape (*selected.shape, STRIP_COUNT)."""
    offsets = torch.cartesian_prod(*[torch.tensor([0, -1, 1], device=products.device)] * 2)
    weights = torch.where(offsets.any(1), correlation.DISPLACEMENT_WEIGHT, 1.0)
    shape = (*selected.shape, correlation.STRIP_COUNT, len(offsets))
    alignments = alignments[..., None, None]
    rolls = (alignments // correlation.SHIFT_COUNT + offsets[:, 0]).clamp(0, correlation.ROLL_COUNT - 1).expand(shape)
    shifts = (alignments % correlation.SHIFT_COUNT + offsets[:, 1]).clamp(0, correlation.SHIFT_COUNT - 1).expand(shape)
    group, probe, _, strip, _ = _make_index_grids(rolls)
    best = (products[group, strip, probe, rolls, selected[..., None, None], shifts] * weights).argmax(4, keepdim=True)
    return rolls.gather(4, best)[..., 0], shifts.gather(4, best)[..., 0], weights[best[..., 0]]


def _make_index_grids(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return the index of every element of `tensor` along each axis."""
    return torch.meshgrid([torch.arange(size, device=tensor.device) for size in tensor.shape], indexing="ij")
