"""The results of an accuracy evaluation. `serialization` maps them to the published JSON keys and CSV columns."""

from dataclasses import dataclass

from fvedge.evaluation.acquisition import Capture
from fvedge.evaluation.datasets import Split
from fvedge.evaluation.identification import IdentificationResult, SuspectedDuplicate
from fvedge.evaluation.metrics import EqualErrorRate, OperatingPoint, Rate
from fvedge.evaluation.verification import PairScores

SESSION_RELATIONS = {"same_session": False, "cross_session": True}  # whether two captures differ in their session


@dataclass(frozen=True)
class VerificationMetrics:
    """1:1 error rates over all image pairs. A metric is None if there are too few pairs to estimate it.

    Attributes:
        split: The evaluated split.
        subject_count: Number of subjects in the split.
        seen_subject_count: Number of those subjects with an image in the model's training data.
        finger_count: Number of fingers in the split.
        image_count: Number of images, including failures to acquire.
        eer: EER of the vein-map scores.
        embedding_eer: EER of the embeddings' cosine similarity.
        tar_at_far_1_percent: True accept rate at an FMR of 1%.
        points_by_fmr: The operating point for each target FMR. Its FRR includes failures to acquire.
        fnmrs_by_fmr: The FNMR at each of those points, which excludes failures to acquire.
        eers_by_session: The EER for each of SESSION_RELATIONS; empty with a single session.
    """

    split: Split
    subject_count: int
    seen_subject_count: int
    finger_count: int
    image_count: int
    eer: EqualErrorRate | None
    embedding_eer: EqualErrorRate | None
    tar_at_far_1_percent: Rate | None
    points_by_fmr: dict[float, OperatingPoint | None]
    fnmrs_by_fmr: dict[float, Rate | None]
    eers_by_session: dict[str, EqualErrorRate | None]


@dataclass(frozen=True)
class GalleryMetrics:
    """1:N error rates at the matcher's calibrated threshold, for one gallery size.

    Attributes:
        gallery_size: Number of enrolled fingers.
        fnir: Mated attempts that were not accepted as the correct subject.
        misidentification_rate: Mated attempts that were accepted as another subject; included in `fnir`.
        fpir: Non-mated attempts that were accepted.
        fnirs_by_session: `fnir` for each of SESSION_RELATIONS; empty with a single session.
    """

    gallery_size: int
    fnir: Rate
    misidentification_rate: Rate
    fpir: Rate
    fnirs_by_session: dict[str, Rate]


@dataclass(frozen=True)
class IdentificationMetrics:
    """1:N open-set error rates.

    Attributes:
        split: The evaluated split.
        subject_count: Number of subjects in the split.
        seen_subject_count: Number of those subjects with an image in the model's training data.
        target_fpir: The FPIR for which the matcher sets its threshold.
        failure_to_enroll_rate: Fingers that could not be enrolled.
        full_gallery: Metrics with all fingers enrolled.
        small_galleries: Metrics for each smaller gallery size.
        unseen_subjects: `full_gallery` for the probes of subjects outside the training data; None if no subject is
            in the training data.
        points_by_fpir: For each target FPIR, the operating point at a threshold chosen a posteriori from the scores;
            None if there are too few attempts.
        attack_accept_rate: Presentation attacks that were accepted (IAPAR); None if the dataset has none.
        apcer: Of the attacks that matched, those that passed PAD; None if the dataset has no attacks.
        bpcer: Of the mated attempts that matched, those that PAD rejected.
        suspected_duplicates: The fingers that enrollment rejected as duplicates.
    """

    split: Split
    subject_count: int
    seen_subject_count: int
    target_fpir: float
    failure_to_enroll_rate: Rate
    full_gallery: GalleryMetrics
    small_galleries: list[GalleryMetrics]
    unseen_subjects: GalleryMetrics | None
    points_by_fpir: dict[float, OperatingPoint | None]
    attack_accept_rate: Rate | None
    apcer: Rate | None
    bpcer: Rate
    suspected_duplicates: list[SuspectedDuplicate]


@dataclass(frozen=True)
class EvaluationSummary:
    """The metrics of one model on one dataset.

    Attributes:
        dataset_name: Name of the dataset's root directory.
        layout: Name of the dataset's layout.
        model_digest: SHA-256 of the model, in hexadecimal.
        backend: Name of the inference backend.
        contrast: Contrast factor applied to every image.
        notes: Caveats that affect the interpretation of the metrics.
        failure_to_acquire_rate: Images that produced no template.
        failure_counts: Failures to acquire by reason, most frequent first.
        verification: 1:1 metrics.
        identification: 1:N metrics.
    """

    dataset_name: str
    layout: str
    model_digest: str
    backend: str
    contrast: float
    notes: list[str]
    failure_to_acquire_rate: Rate
    failure_counts: dict[str, int]
    verification: VerificationMetrics
    identification: IdentificationMetrics


@dataclass(frozen=True)
class Evaluation:
    """The metrics, and the captures and scores from which they were computed.

    Attributes:
        summary: The metrics.
        captures: All processed bona fide captures.
        verification_captures: The captures that the indices in `pair_scores` refer to.
        pair_scores: The 1:1 scores.
        identification_result: The 1:N attempts against the full gallery.
    """

    summary: EvaluationSummary
    captures: list[Capture]
    verification_captures: list[Capture]
    pair_scores: PairScores
    identification_result: IdentificationResult
