"""Measure membership inference from a client's prototypes: `python benchmarks/blends.py DATASET...`

In each trial, a random three quarters of a dataset's training subjects are the members of a client. The attacker has
the rows that the client sends and other captures of all of a subject's fingers, knows the subject's group and the
sensor's mean embedding, and decides whether the subject is a member. Noisy means are the same in every round, so one
release is all that an attacker who sees every round has.
"""

import random
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cosine_similarity, normalize

from fvedge.evaluation.acquisition import acquire_samples
from fvedge.evaluation.datasets import Split, read_dataset
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import Model
from fvedge.training.fedpsfv.equations import compute_class_means
from fvedge.training.fedpsfv.prototype_aggregation import compute_group_index, compute_group_sums, compute_noisy_means

GROUP_SIZES = (32, 128, 256)
REFERENCE_CAPTURE_COUNT = 3  # per finger; the later captures are the attacker's probes
MEMBER_FRACTION = 0.75


def extract_prototypes(dataset, model_path):
    """Return each finger's mean reference embedding, its mean probe embedding, and its subject index."""
    embeddings = defaultdict(lambda: ([], []))
    with closing(Extractor(Model.load(model_path))) as extractor:
        for capture in acquire_samples(extractor, dataset, dataset.select_samples(Split.TRAIN)):
            if capture.template:
                is_probe = capture.sample.capture_number > REFERENCE_CAPTURE_COUNT
                embeddings[capture.subject_index, capture.finger_index][is_probe].append(capture.template.embedding)
    keys = [key for key, halves in embeddings.items() if all(halves)]
    means = torch.tensor(np.array([[np.mean(half, 0, np.float32) for half in embeddings[key]] for key in keys]))
    return means[:, 0], means[:, 1], torch.tensor([subject for subject, _ in keys]).unique(return_inverse=True)[1]


def run_trial(prototypes, probes, subjects, rng):
    """Return (AUC, mean cosine of the rows to their noise-free values) by the description of the rows."""
    subject_count = int(subjects.max()) + 1
    is_member = torch.zeros(subject_count, dtype=torch.bool)
    is_member[rng.sample(range(subject_count), round(MEMBER_FRACTION * subject_count))] = True
    rows, row_subjects = prototypes[is_member[subjects]], [str(int(index)) for index in subjects[is_member[subjects]]]
    sensor_direction = normalize(probes.mean(0), dim=0)

    def remove_sensor_component(vectors):
        return normalize(vectors - (vectors @ sensor_direction)[:, None] * sensor_direction)

    finger_scores = (remove_sensor_component(probes) @ remove_sensor_component(rows).T).amax(1, keepdim=True)
    results = {"every prototype": (roc_auc_score(is_member, compute_class_means(finger_scores, subjects)[:, 0]), 1)}
    subject_probes = remove_sensor_component(compute_class_means(probes, subjects))
    for group_size in GROUP_SIZES:
        if group_count := len(rows) // group_size:
            sums = compute_group_sums(rows, row_subjects, group_count)
            group_indices = [compute_group_index(str(index), group_count) for index in range(subject_count)]
            for noise_label, means in (("no noise", sums), ("noise", compute_noisy_means(sums, rng))):
                scores = (subject_probes * remove_sensor_component(means)[group_indices]).sum(1)
                cosine = float(cosine_similarity(means, sums).mean())
                results[f"groups of {group_size}, {noise_label}"] = roc_auc_score(is_member, scores), cosine
    return results


def main(
    dataset_paths: Annotated[list[Path], typer.Argument(metavar="DATASET...")],
    model_path: Annotated[Path | None, typer.Option("--model", help="Default: the bundled model.")] = None,
    trial_count: Annotated[int, typer.Option("--trials", min=2)] = 200,
) -> None:
    """Print a Markdown table of membership inference results."""
    print("| dataset | rows sent | mean AUC | its standard error | cosine to the noise-free row |")
    for dataset in map(read_dataset, dataset_paths):
        prototypes, probes, subjects = extract_prototypes(dataset, model_path)
        results, rng = defaultdict(list), random.Random(0)
        for _ in range(trial_count):
            for description, values in run_trial(prototypes, probes, subjects, rng).items():
                results[description].append(values)
        for description, values in results.items():
            aucs, cosines = np.array(values).T
            cells = f"{aucs.mean():.3f} | {aucs.std() / len(aucs) ** 0.5:.3f} | {cosines.mean():.2f}"
            print(f"| {dataset.name}, {len(subjects.unique())} subjects | {description} | {cells} |")


if __name__ == "__main__":
    typer.run(main)
