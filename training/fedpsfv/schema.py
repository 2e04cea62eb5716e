"""The base model and the JSON keys of all messages, `progress.safetensors` and `run.json`."""

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

# Python field name -> JSON key. The keys are part of the format, and change only with FORMAT_VERSION.
# A field that is not listed here raises KeyError when its class is defined.
JSON_KEYS = {
    # Settings
    "round_count": "rounds",
    "seed": "seed",
    "learning_rate": "learning_rate",
    "backbone": "encoder",
    "use_vein_map": "vein_map",
    "from_imagenet": "from_imagenet",
    "share_prototypes": "share_prototypes",
    "use_edge_margin": "edge_margin",
    # ValidationMetrics
    "eer": "eer",
    "eer_lower_bound": "low",
    "eer_upper_bound": "high",
    "embedding_eer": "embedding_eer",
    "genuine_pair_count": "genuine_pairs",
    "impostor_pair_count": "impostor_pairs",
    "tsne_points": "tsne",
    # ModelSelection and ModelComparison
    "is_trained_model_eligible": "eligible",
    "trained": "trained",
    "personalized": "personalized",
    "baseline_fnmr": "baseline_fnmr",
    "candidate_fnmr": "candidate_fnmr",
    "subject_count": "subject_count",
    "p_value": "p_value",
    # Task and Reply
    "selection": "selection",
    "initial_image_digests": "initial_trained_on",
    "settings": "settings",
    "round_index": "round",
    "shared_fingers": "shared",
    "image_digests": "trained_on",
    "metrics": "assessment",
    "image_count": "images",
    "loss": "loss",
    # ClientRoundResult
    "task_size_bytes": "bytes_down",
    "reply_size_bytes": "bytes_up",
    "exclusion_reason": "left_out",
    # PrototypeRange
    "start": "start",
    "stop": "stop",
    # RunRecord and its file
    "input_digest": "origin",
    "round_results": "rounds",
    "prototype_ranges": "holdings",
    "format_version": "format",
    "record": "run",
}


class StrictModel(BaseModel):
    """An immutable model for untrusted input, which rejects unknown keys, NaN and infinity.

    Serialize it with `by_alias=True`, so that the output uses `JSON_KEYS`.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, alias_generator=JSON_KEYS.__getitem__, populate_by_name=True
    )
