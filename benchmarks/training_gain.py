"""Measure what a default training run gains on weak sensors, and what it costs on sensors that took no part.

python benchmarks/training_gain.py DATA_DIRECTORY --out DIR

DATA_DIRECTORY contains sdumla, vera-bf, usm-roi (FV-USM's first session) and usm2-finger (its second). Each cell is
the FNMR at FMR 0.01% and 0.1%, then the EER, in percent. The same command resumes an interrupted run.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from fvedge.evaluation.metrics import ScoreSet
from fvedge.runtime.matching import compute_similarities
from fvedge.simulator import Finger, Sensor
from fvedge.training import fedpsfv
from fvedge.training.checkpoint import load_checkpoint

# Of `Sensor.random(0)` to `(39)`, these have the bundled model's highest FNMR without a failure to acquire.
WEAK_SENSOR_SEEDS = (11, 13, 32)
OTHER_SENSOR_SEEDS = range(40, 46)
SUBJECT_COUNT, FINGERS_PER_SUBJECT, CAPTURES_PER_FINGER = 60, 4, 6
FIRST_CROSS_SESSION_SUBJECT = 31  # the others are reserved for the cross-session test of `fvedge evaluate`
TARGET_FMRS = (1e-4, 1e-3)
# (label, fields of `Settings`, prototype group size)
SEED_RUNS = [(f"seed {seed}", {"seed": seed}, 1) for seed in range(3)]
PROTOTYPE_RUNS = [("no prototypes", {"share_prototypes": False}, 1), ("noisy means", {}, 128)]


def load_dataset(directory):
    return fedpsfv.load_simulation_datasets([directory], fedpsfv.GalleryCredentials())[0]


def render_dataset(sensor_seed, subject_count, capture_count, output_directory):
    """Write the missing images of one synthetic sensor, and load them. No finger is present at two sensors."""
    directory, sensor = output_directory / "images" / f"sensor-{sensor_seed}", Sensor.random(sensor_seed)
    for index in range(subject_count * FINGERS_PER_SUBJECT):
        finger_directory = directory / str(index // FINGERS_PER_SUBJECT + 1) / str(index % FINGERS_PER_SUBJECT + 1)
        if not (finger_directory / f"{capture_count}.png").exists():
            finger_directory.mkdir(parents=True, exist_ok=True)
            finger = Finger(10_000 * sensor_seed + index)
            for capture in range(1, capture_count + 1):
                frame = sensor.capture(finger, capture_count * index + capture)
                cv2.imwrite(str(finger_directory / f"{capture}.png"), frame)
    return load_dataset(directory)


def list_fingers(dataset):
    return dataset.training_fingers + dataset.validation_fingers + dataset.test_fingers


def load_sessions(data_directory):
    """Return a dataset with both sessions of FV-USM, and the test fingers of each session."""
    first, second = (load_dataset(data_directory / name) for name in ("usm-roi", "usm2-finger"))
    splits = []
    for split_name in ("training_fingers", "validation_fingers", "test_fingers"):
        pairs = zip(getattr(first, split_name), getattr(second, split_name), strict=True)
        splits.append(
            [
                (early, replace(late, rois=[roi[::-1].copy() for roi in late.rois]))  # the second crops are mirrored
                for early, late in pairs
                if int(early.subject) >= FIRST_CROSS_SESSION_SUBJECT
            ]
        )
    merged_splits = [
        [
            replace(early, rois=early.rois + late.rois, image_digests=early.image_digests + late.image_digests)
            for early, late in pairs
        ]
        for pairs in splits
    ]
    return fedpsfv.ClientDataset("usm", *merged_splits), *zip(*splits[-1], strict=True)


def score_all_pairs(encoder, fingers):
    return fedpsfv.compute_pair_scores(fedpsfv.extract_templates(encoder, fingers), fingers)[0]


def score_across_sessions(encoder, reference_fingers, probe_fingers):
    """Compare each reference with each probe. A failure to acquire is a rejected genuine comparison."""
    references, probes = (
        [(label, template) for label, templates in enumerate(finger_templates) for template in templates]
        for finger_templates in map(partial(fedpsfv.extract_templates, encoder), (reference_fingers, probe_fingers))
    )
    is_acquired = np.array([template is not None for _, template in references])
    vein_maps = np.array([template.vein_map for _, template in references if template])
    scores = np.full((len(probes), len(references)), -np.inf)
    for row, (_, probe) in zip(scores, probes, strict=True):
        row[is_acquired] = compute_similarities(probe.vein_map, vein_maps) if probe else -np.inf
    probe_labels, reference_labels = np.meshgrid(
        [label for label, _ in probes], [label for label, _ in references], indexing="ij"
    )
    is_genuine = probe_labels == reference_labels
    is_impostor = ~is_genuine & np.isfinite(scores)
    return ScoreSet(scores[is_genuine], probe_labels[is_genuine], scores[is_impostor], probe_labels[is_impostor])


def format_errors(*score_sets):
    """Format the FNMR at TARGET_FMRS and the EER, each averaged over `score_sets`."""
    rates = [
        [*(scores.find_operating_point(fmr).false_rejects.rate for fmr in TARGET_FMRS), scores.compute_eer().rate]
        for scores in score_sets
    ]
    return " / ".join(f"{100 * rate:.2f}" for rate in np.mean(rates, 0))


def report_federation(datasets, scorers, other_sensors, runs, output_directory):
    """Print the errors of the bundled model, then those of each run's trained model and of its selected models."""

    def print_row(title, model_paths, include_others):
        encoders = [load_checkpoint(path).encoder for path in model_paths]
        cells = [format_errors(score(encoder)) for score, encoder in zip(scorers, encoders, strict=True)]
        for finger_lists in other_sensors.values() if include_others else ():
            cells.append(format_errors(*(score_all_pairs(encoders[0], fingers) for fingers in finger_lists)))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    print(f"\n| Model | {' | '.join([*(dataset.name for dataset in datasets), *other_sensors])} |")
    print_row("bundled", [None] * len(datasets), include_others=True)
    for label, fields, group_size in runs:
        settings, directory = fedpsfv.create_settings(**fields), output_directory / label.replace(" ", "-")
        networks = fedpsfv.create_initial_networks(settings)
        record = fedpsfv.run_simulation(datasets, settings, networks, directory, group_size=group_size)[directory]
        trained_paths = [directory / fedpsfv.CANDIDATE_DIRECTORY_NAME] * len(datasets)
        print_row(f"{label}, trained", trained_paths, include_others="seed" in fields)
        selected_paths = [fedpsfv.get_selected_directory(directory, record, dataset.name) for dataset in datasets]
        print_row(f"{label}, selected", selected_paths, include_others=fields.get("seed") == 0)


def main(
    data_directory: Path,
    output_directory: Annotated[Path, typer.Option("--out", help="Receives the synthetic images and each run.")],
) -> None:
    """Train on both FV-USM sessions, then on three weak synthetic sensors, and print a Markdown table for each."""
    other_sensors = {
        "sdumla": [load_dataset(data_directory / "sdumla").test_fingers],
        "vera-bf": [list_fingers(load_dataset(data_directory / "vera-bf"))],
        "other synthetic": [list_fingers(render_dataset(seed, 13, 3, output_directory)) for seed in OTHER_SENSOR_SEEDS],
    }
    sessions, references, probes = load_sessions(data_directory)
    scorers = [partial(score_across_sessions, reference_fingers=references, probe_fingers=probes)]
    report_federation([sessions], scorers, other_sensors, SEED_RUNS, output_directory / "real")

    datasets = [
        render_dataset(seed, SUBJECT_COUNT, CAPTURES_PER_FINGER, output_directory) for seed in WEAK_SENSOR_SEEDS
    ]
    scorers = [partial(score_all_pairs, fingers=dataset.test_fingers) for dataset in datasets]
    report_federation(datasets, scorers, other_sensors, SEED_RUNS + PROTOTYPE_RUNS, output_directory / "synthetic")


if __name__ == "__main__":
    typer.run(main)
