import dataclasses
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from fvedge.privacy import (
    BudgetExceededError,
    Ledger,
    Traits,
    batch_statistics,
    find_subject_images,
    measure_attributes,
    protect_batch,
    share,
)
from fvedge.privacy import batch as batch_module
from fvedge.privacy.batch_statistics import SENSITIVITY, quantize_subject, randomize_batch_means
from fvedge.runtime.errors import InvalidInputError
from fvedge.simulator import Fingerprint

ATTRIBUTES = Traits(0.4, 0.6, 227, 30, 0.7)


@pytest.fixture(scope="module")
def batch(fingerprint):
    return protect_batch({"Ada": [fingerprint] * 2, "A.D.A.": [fingerprint], "bob": [fingerprint[:371, :307]]})


def test_batch_has_one_image_and_one_epsilon_per_subject(batch):
    assert [image.shape for image in batch.images] == [(320, 320)] * 2
    assert batch.epsilons_by_subject == {"ada": (1,), "bob": (1,)}
    assert batch.report.redrawn and not batch.report.identifying


def test_batch_images_depend_only_on_noisy_means(fingerprint, monkeypatch):
    other_fingerprint = Fingerprint(2).capture(2, (371, 307))
    monkeypatch.setattr(batch_module, "randomize_batch_means", lambda attributes, epsilon: ATTRIBUTES)
    monkeypatch.setattr(np.random, "default_rng", lambda: np.random.Generator(np.random.PCG64(0)))
    first, second = protect_batch({"ada": [fingerprint]}), protect_batch({"bob": [other_fingerprint] * 2})
    assert np.array_equal(first.images, second.images) and first.report == second.report
    assert measure_attributes(first.images[0]) == pytest.approx(ATTRIBUTES._replace(brightness=210), rel=0.1)


def test_subject_contribution_is_bounded_by_sensitivity():
    values = (-math.inf, -1e9, math.nan, 0.3, 1e9)
    for first_value, second_value in itertools.product(values, repeat=2):
        contribution = quantize_subject([Traits(*[first_value] * 5)] * 9 + [Traits(*[second_value] * 5)])
        assert contribution.dtype == np.int64 and 0 <= contribution.min() <= contribution.max() <= SENSITIVITY


def test_noise_is_added_once_at_sensitivity_over_epsilon(monkeypatch):
    calls = []
    monkeypatch.setattr(batch_statistics, "sample_k_norm_noise", lambda *arguments: calls.append(arguments) or [0] * 5)
    means = randomize_batch_means([[ATTRIBUTES] * 7, [ATTRIBUTES._replace(brightness=27)]], 0.25)
    assert calls == [(5, Fraction(4 * SENSITIVITY))]
    assert means == pytest.approx(ATTRIBUTES._replace(brightness=127), rel=1e-4)


@pytest.mark.parametrize(("subject_count", "expected_error"), [(5, 191), (80, 11.9)])
def test_brightness_error_is_inversely_proportional_to_subject_count(subject_count, expected_error):
    errors = [randomize_batch_means([[ATTRIBUTES]] * subject_count, 1).brightness - 227 for _ in range(300)]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(expected_error, rel=0.25)
    assert batch_statistics.compute_batch_standard_errors(subject_count, 1)[2] == pytest.approx(expected_error, 0.01)


def test_share_records_every_subject(batch, tmp_path):
    receipt = share(batch, tmp_path / "output")
    assert [(account.subject, account.spent_epsilon) for account in receipt.accounts] == [("ada", 1), ("bob", 1)]


def test_one_blocked_subject_blocks_batch(batch, tmp_path):
    Ledger().set_limit("bob", 0)
    with pytest.raises(BudgetExceededError, match="bob"):
        share(batch, tmp_path / "output")
    assert Ledger().list_releases() == [] and not (tmp_path / "output").exists()


def test_share_rejects_modified_batch(batch, fingerprint, tmp_path):
    for changes in ({"images": (fingerprint,)}, {"means": ATTRIBUTES}, {"epsilons_by_subject": {"ada": (1.0,)}}):
        with pytest.raises(InvalidInputError, match="Only a protected batch"):
            share(dataclasses.replace(batch, **changes), tmp_path / "output")


def test_share_requires_subject_only_for_releases(batch, release, tmp_path):
    for releases, subject in ((batch, "ada"), (release, None)):
        with pytest.raises(InvalidInputError, match="subject"):
            share(releases, tmp_path / "output", subject=subject)


def test_matchable_batch_identifies_every_subject(fingerprint, tmp_path):
    receipt = share(
        protect_batch({"ada": [fingerprint] * 2, "bob": [fingerprint]}, matchable=True), tmp_path / "output"
    )
    assert len(receipt.file_names) == 3
    assert [(account.release_count, account.is_identified) for account in receipt.accounts] == [(2, True), (1, True)]


@pytest.mark.parametrize("fingerprints", [{}, {"ada": []}, {"ada": "thumb.png"}])
def test_protect_batch_rejects_missing_images(fingerprints):
    with pytest.raises(InvalidInputError, match="empty"):
        protect_batch(fingerprints)


def test_protect_batch_names_invalid_file(tmp_path):
    Image.new("L", (64, 64)).save(tmp_path / "blank.png")
    with pytest.raises(InvalidInputError, match=r"blank\.png: The image is blank"):
        protect_batch({"ada": [tmp_path / "blank.png"]})


def test_find_subject_images_groups_by_subdirectory_or_number(tmp_path):
    names = (
        "ada/left/1.png",
        "ada/right/1.TIF",
        "ada/._1.png",
        ".trash/1.png",
        "7_1.tif",
        "7_2.tif",
        "a.txt",
        "../b/1.png",
    )
    for name in names:
        (path := tmp_path / "input" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "input/bob").symlink_to(tmp_path / "b")
    paths_by_subject = find_subject_images(tmp_path / "input")
    assert {subject: len(paths) for subject, paths in paths_by_subject.items()} == {"7": 2, "ada": 2, "bob": 1}


def test_find_subject_images_rejects_unknown_subject(tmp_path):
    (tmp_path / "thumb_1.png").touch()
    with pytest.raises(InvalidInputError, match=r"subject of .*thumb_1\.png is unknown"):
        find_subject_images(tmp_path)
