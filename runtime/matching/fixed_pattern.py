"""Removal of the similarity that is due to a pattern fixed in the frame, such as a scratch, a smear or dust."""

from collections.abc import Sequence

from fvedge.runtime.extraction import Template

# These bound the fraction of the vein map that a pattern explains, as a function of the texture correlation. They were
# set on the training subjects of SDUMLA-HMT, FV-USM and VERA, with synthetic patterns of 10% to 70% opacity and the
# model of release 0.1.0, which is more sensitive to patterns than the bundled one.
MIN_TEXTURE_CORRELATION = 0.15  # typical of different fingers on a clean sensor
PATTERN_FRACTION_PER_CORRELATION = 0.7
MIN_CORRECTED_SIMILARITY = 0.25  # a lower similarity is far from any threshold, so the correction is skipped


def discount_fixed_pattern(probe: Template, references: Sequence[Template], similarities: Sequence[float]) -> float:
    """Return the highest of `similarities`, each reduced to the part that a fixed pattern cannot explain.

    Like a partial correlation, the remainder is rescaled, so a finger that has not moved keeps a high similarity.

    Args:
        probe: The probe. Without a texture it gets no correction.
        references: The templates of one finger.
        similarities: The probe's similarity to each of `references`.
    """
    best_similarity = -float("inf")
    for similarity, index in sorted(zip(similarities, range(len(references)), strict=True), reverse=True):
        if similarity <= best_similarity:
            break
        if similarity > MIN_CORRECTED_SIMILARITY and probe.texture and (texture := references[index].texture):
            excess_correlation = max(probe.texture.measure_correlation(texture) - MIN_TEXTURE_CORRELATION, 0)
            pattern_fraction = PATTERN_FRACTION_PER_CORRELATION * excess_correlation
            similarity -= max(1 - similarity, 0) * pattern_fraction / (1 - pattern_fraction)
        best_similarity = max(best_similarity, similarity)
    return best_similarity
