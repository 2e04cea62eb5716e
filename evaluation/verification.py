"""The 1:1 verification protocol: every image is compared with every other image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from fvedge.evaluation.metrics import ScoreSet
from fvedge.runtime.extraction import Template
from fvedge.runtime.matching import WORST_CASE_CALIBRATION, compute_similarities
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import create_progress_bar


@dataclass(frozen=True, eq=False)
class PairScores:
    """The scores of P image pairs. Every array has shape (P,).

    A genuine pair that includes a failure to acquire scores -inf. Such an impostor pair is excluded, because it would
    lower the FMR.

    Attributes:
        probe_indices: Index of the first image, int32.
        reference_indices: Index of the second image, int32; greater than the probe index.
        is_genuine: Whether both images show the same finger, bool.
        scores: Calibrated vein-map scores, float32.
        embedding_scores: Cosine similarities of the embeddings, float32; the score used in the FedPSFV paper.
    """

    probe_indices: Array
    reference_indices: Array
    is_genuine: Array
    scores: Array
    embedding_scores: Array

    def select_pairs(self, is_selected: Array) -> "PairScores":
        """Return the pairs for which `is_selected`, a bool array of shape (P,), is true."""
        return PairScores(*(getattr(self, field.name)[is_selected] for field in fields(self)))

    def to_score_set(self, subject_indices: Array, use_embedding: bool = False) -> ScoreSet:
        """Separate the genuine and impostor scores.

        Args:
            subject_indices: Subject of each of the N images, shape (N,).
            use_embedding: Use `embedding_scores` instead of `scores`.

        Returns:
            The scores, each attributed to the subject of its probe.
        """
        scores = self.embedding_scores if use_embedding else self.scores
        subjects, is_genuine = subject_indices[self.probe_indices], self.is_genuine
        return ScoreSet(scores[is_genuine], subjects[is_genuine], scores[~is_genuine], subjects[~is_genuine])


def compare_all_pairs(
    templates: Sequence[Template | None], finger_indices: Array, progress_label: str = "pairs"
) -> PairScores:
    """Score every unordered pair of templates once.

    Args:
        templates: N templates, with None for a failure to acquire.
        finger_indices: Finger of each template, shape (N,).
        progress_label: Title of the progress bar.

    Returns:
        The pairs, sorted by probe index and then by reference index.
    """
    is_acquired = np.array([template is not None for template in templates], bool)
    acquired_templates = [template for template in templates if template is not None]
    is_same_finger = finger_indices[:, None] == finger_indices
    is_included = np.triu(is_same_finger | np.outer(is_acquired, is_acquired), 1)
    probe_indices, reference_indices = (indices.astype(np.int32) for indices in is_included.nonzero())
    is_scored = is_acquired[probe_indices] & is_acquired[reference_indices]

    vein_maps = np.array([template.vein_map for template in acquired_templates])
    embeddings = np.array([template.embedding for template in acquired_templates], np.float32)
    score_rows, cosine_rows = [np.empty(0, np.float32)], [np.empty(0, np.float32)]
    with create_progress_bar(progress_label, "pair", int(is_scored.sum())) as progress_bar:
        for index, probe in enumerate(acquired_templates[:-1]):
            similarities = compute_similarities(probe.vein_map, vein_maps[index + 1 :])
            score_rows.append(WORST_CASE_CALIBRATION.compute_score(similarities))
            cosine_rows.append(embeddings[index + 1 :] @ embeddings[index])
            progress_bar.update(len(acquired_templates) - index - 1)

    scores, cosines = np.full((2, len(probe_indices)), -np.inf, np.float32)
    scores[is_scored], cosines[is_scored] = np.concatenate(score_rows), np.concatenate(cosine_rows)
    is_genuine = is_same_finger[probe_indices, reference_indices]
    return PairScores(probe_indices, reference_indices, is_genuine, scores, cosines)
