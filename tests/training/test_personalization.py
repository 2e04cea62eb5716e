"""Personalization for one sensor, from the filter to `fvedge train`."""

import cv2
import numpy as np
import pytest
import torch
from helpers import invoke_fvedge

from fvedge.export.onnx_export import export_checkpoint
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import MAP_SHAPE, Model
from fvedge.runtime.matching import compute_similarities
from fvedge.simulator import Finger, Sensor
from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.fedpsfv import GalleryCredentials, load_simulation_datasets
from fvedge.training.fedpsfv.personalization import personalize_model
from fvedge.training.models import SensorFilter

DIRTY_SENSOR = Sensor.random(11)


def compute_cosine(first, second):
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), 0))


@pytest.fixture(scope="module")
def random_maps():
    return torch.randn(201, *MAP_SHAPE, generator=torch.Generator().manual_seed(0)) / 64


def test_sensor_filter_removes_shared_pattern_and_preserves_norm(random_maps):
    maps, sensor_filter = random_maps[1:] + random_maps[0], SensorFilter()
    sensor_filter.fit(maps[2:])
    filtered = sensor_filter(maps[:2])
    assert compute_cosine(*maps[:2]) > 0.45
    assert abs(compute_cosine(*filtered)) < 0.05
    assert filtered.norm().item() == pytest.approx(maps[:2].norm().item(), rel=1e-3)


def test_sensor_filter_adds_no_similarity_once_pattern_is_absent(random_maps):
    sensor_filter = SensorFilter()
    sensor_filter.fit(random_maps[3:] + random_maps[0])
    filtered = sensor_filter(random_maps[1:3])
    assert compute_cosine(filtered[0], random_maps[1]) > 0.99
    assert abs(compute_cosine(*filtered)) < 0.05


def test_personalize_model_requires_enough_fingers(client_directories):
    (dataset,) = load_simulation_datasets(client_directories[:1], GalleryCredentials())
    assert personalize_model(load_checkpoint(), dataset.training_fingers) is None


@pytest.fixture(scope="module")
def dirty_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("sensors") / "dirty"
    for index in range(100):
        directory, finger = root / f"subject-{index // 2}x" / str(index % 2), Finger(index)
        directory.mkdir(parents=True)
        for capture in range(3):
            cv2.imwrite(str(directory / f"{capture}.png"), DIRTY_SENSOR.capture(finger, 3 * index + capture))
    return root


@pytest.fixture(scope="module")
def personalized_run(dirty_directory, client_directories, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("personalized")
    options = "--out", output_directory, "--rounds", 1, "--learning-rate", 1e-9  # only the filter can gain
    result = invoke_fvedge("train", dirty_directory, client_directories[0], *options)
    return output_directory, result.stdout


def test_train_personalizes_only_for_client_that_gains(personalized_run):
    output_directory, output = personalized_run
    assert "dirty: selected the personalized model" in output
    assert f"For dirty, export its selected model with: fvedge export {output_directory}/personalized/dirty" in output
    assert [path.name for path in (output_directory / "personalized").iterdir()] == ["dirty"]
    assert load_checkpoint(output_directory).encoder.sensor_filter is None


def test_exported_personalized_model_lowers_impostor_similarity(personalized_run):
    frames, mean_similarities = [DIRTY_SENSOR.capture(Finger(1000 + index), index) for index in range(12)], []
    for model in (Model.load(), Model(export_checkpoint(personalized_run[0] / "personalized" / "dirty"))):
        extractor = Extractor(model, "cpu")
        vein_maps = np.array([extractor.extract(frame).vein_map for frame in frames])
        mean_similarities.append(compute_similarities(vein_maps[0], vein_maps[1:]).mean())
    assert mean_similarities[1] < 0.85 * mean_similarities[0]


def test_train_from_personalized_model_keeps_its_filter_in_initial_model(
    personalized_run, client_directories, tmp_path
):
    initial_directory = personalized_run[0] / "personalized" / "dirty"
    invoke_fvedge("train", client_directories[1], "--from", initial_directory, "--out", tmp_path, "--rounds", 1)
    initial, selected = (load_checkpoint(directory).encoder for directory in (initial_directory, tmp_path))
    assert torch.equal(selected.sensor_filter.basis, initial.sensor_filter.basis)
    assert load_checkpoint(tmp_path / "candidate").encoder.sensor_filter is None
