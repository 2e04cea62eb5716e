import json

import cv2
import numpy as np
import pytest
from helpers import run_fvedge

from fvedge.evaluation.datasets import Split, read_dataset
from fvedge.runtime import Recognizer, read_image

pytestmark = pytest.mark.real


def test_serve_accepts_enrolled_subjects_and_rejects_impostors_on_sdumla(real_data, tmp_path):
    dataset = read_dataset(real_data / "sdumla")
    samples_by_finger = dataset.group_by_finger()
    subjects = sorted({sample.subject for sample in dataset.select_samples(Split.TRAIN)})
    subject_pairs = list(zip(subjects[:40], subjects[40:], strict=False))  # (enrolled subject, impostor)
    enrolled_subjects = [subject for subject, _ in subject_pairs]
    home, video_path = tmp_path / "home", tmp_path / "video.avi"
    with Recognizer(home) as recognizer:
        for subject in enrolled_subjects:
            samples = samples_by_finger[subject, "left index"][:3]
            recognizer.enroll(subject, [read_image(sample.path) for sample in samples])
    (home / "fvedge.toml").write_text("[door]\npause_seconds = 0\n")

    writer = cv2.VideoWriter(str(video_path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (320, 240), False)
    for subject in np.ravel(subject_pairs):
        probe = read_image(samples_by_finger[subject, "left index"][4].path)
        for frame in [probe] * 15 + [np.zeros((240, 320), np.uint8)] * 6:
            writer.write(frame)
    writer.release()
    result = run_fvedge("serve", "--camera", video_path, "--home", home, check=True)

    identities = [json.loads(line)["person"] for line in result.stdout.splitlines()]
    mated_results, impostor_results = identities[::2], identities[1::2]
    assert all(actual in (expected, None) for expected, actual in zip(enrolled_subjects, mated_results, strict=True))
    assert impostor_results == [None] * len(subject_pairs)
    assert sum(identity is not None for identity in mated_results) >= 0.9 * len(subject_pairs)
