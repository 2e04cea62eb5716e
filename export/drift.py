"""Score drift: the difference between the comparison scores of a rewritten encoder and the float32 encoder."""

from dataclasses import dataclass

import numpy as np

from fvedge.evaluation.metrics import ScoreSet
from fvedge.export.calibration_data import InputSet
from fvedge.runtime.extraction import Template
from fvedge.runtime.inference import Session
from fvedge.runtime.matching import compare_templates
from fvedge.runtime.utils.arrays import Array

# A score is -log10(FMR), so a drift of 0.1 changes the FMR by about 25%.
MAX_RMS_DRIFT = 0.1
MAX_PEAK_DRIFT = 0.5
MIN_EMBEDDING_COSINE = 0.98


@dataclass(frozen=True)
class ScoreDrift:
    """Drift statistics over all pairs of a validation set.

    Attributes:
        pair_count: Number of compared pairs.
        rms_drift: Root mean square of the score differences.
        peak_drift: Largest absolute score difference.
        min_cosine: Lowest cosine similarity between the original and the new embedding of an input.
        eers: EER before and after the rewrite, or None if the inputs are unlabeled (not synthetic).
    """

    pair_count: int
    rms_drift: float
    peak_drift: float
    min_cosine: float
    eers: tuple[float, float] | None

    def is_within_tolerance(self, tolerance_factor: float = 1) -> bool:
        """Compare the drift with its limits. The EER is not checked, because there are too few genuine pairs.

        Args:
            tolerance_factor: Scales `MAX_RMS_DRIFT` and `MAX_PEAK_DRIFT`. Its square root scales the limit on the
                embedding's cosine distance, which keeps the CPU graph within the tolerance of the test vector.

        Returns:
            Whether the scores and the embeddings are within the limits.
        """
        return (
            self.rms_drift <= tolerance_factor * MAX_RMS_DRIFT
            and self.peak_drift <= tolerance_factor * MAX_PEAK_DRIFT
            and 1 - self.min_cosine <= tolerance_factor**0.5 * (1 - MIN_EMBEDDING_COSINE)
        )

    def __str__(self) -> str:
        source = "synthetic fingers" if self.eers else "user frames"
        eer_text = ", EER {:.2%} before and {:.2%} after".format(*self.eers) if self.eers else ""
        return (
            f"score drift {self.rms_drift:.3f} RMS and {self.peak_drift:.3f} peak on {self.pair_count:,} pairs of"
            f" {source}, minimum embedding cosine {self.min_cosine:.4f}{eer_text}"
        )


class DriftEvaluator:
    """Compares encoders with a baseline on a fixed validation set.

    Args:
        baseline_encoder: The float32 encoder.
        validation_set: At least two inputs.
    """

    def __init__(self, baseline_encoder: Session, validation_set: InputSet) -> None:
        self._validation_set = validation_set
        self._baseline_embeddings, self._baseline_scores = self._run_encoder(baseline_encoder)

    def measure_drift(self, encoder: Session) -> ScoreDrift:
        """Measure the drift of an encoder from the baseline.

        Args:
            encoder: The rewritten encoder.

        Returns:
            The drift statistics.
        """
        embeddings, scores = self._run_encoder(encoder)
        differences = scores - self._baseline_scores
        eers = None
        if (labels := self._validation_set.finger_labels) is not None:
            probe_indices, reference_indices = np.triu_indices(len(labels), 1)
            is_genuine = labels[probe_indices] == labels[reference_indices]
            eers = _compute_eer(self._baseline_scores, is_genuine), _compute_eer(scores, is_genuine)
        return ScoreDrift(
            pair_count=len(differences),
            rms_drift=float(np.sqrt(np.mean(differences**2))),
            peak_drift=float(abs(differences).max()),
            min_cosine=float((embeddings * self._baseline_embeddings).sum(1).min()),
            eers=eers,
        )

    def _run_encoder(self, encoder: Session) -> tuple[Array, Array]:
        """Return the embeddings, and the scores of all pairs in `np.triu_indices` order."""
        outputs = map(encoder, self._validation_set.input_tensors)
        templates = [Template.from_outputs(embedding, vein_map) for embedding, vein_map in outputs]
        score_rows = [compare_templates(probe, templates[index + 1 :]) for index, probe in enumerate(templates[:-1])]
        return np.array([template.embedding for template in templates], np.float32), np.concatenate(score_rows)


def _compute_eer(scores: Array, is_genuine: Array) -> float:
    pair_indices = np.arange(len(scores))
    score_set = ScoreSet(scores[is_genuine], pair_indices[is_genuine], scores[~is_genuine], pair_indices[~is_genuine])
    eer = score_set.compute_eer()
    return eer.rate if eer else float("nan")
