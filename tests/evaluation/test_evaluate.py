import csv
import json
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from helpers import invoke_fvedge, run_fvedge
from sklearn.metrics import det_curve

from fvedge.evaluation.acquisition import scale_contrast
from fvedge.runtime import FvedgeError, Recognizer, read_image
from fvedge.runtime.errors import InvalidInputError
from fvedge.simulator import Finger, PrintAttack, Sensor

FRAME_SHAPE = (240, 320)
BLACK_FRAME = np.zeros(FRAME_SHAPE, np.uint8)

# The keys that version 0.1.0 prints, by the path of a representative object.
PUBLISHED_JSON_KEYS = {
    (): "dataset layout model backend contrast notes failures_to_acquire refusals pairs door",
    ("failures_to_acquire",): "rate count total low high",
    ("pairs",): "side people people_trained_on fingers images eer embedding_eer tar_at_far_1_percent at_fmr",
    ("pairs", "eer"): "rate low high at",
    ("pairs", "eer", "at"): "threshold false_accepts false_rejects",
    ("pairs", "at_fmr"): "0.01 0.001 0.0001 1e-05",
    ("door",): "side people people_trained_on fpir failures_to_enrol whole small untrained at_fpir spoofs_admitted",
    ("door", "whole"): "fingers refused misidentified strangers_admitted",
    ("door", "at_fpir"): "0.01 0.001",
}


def run_evaluate(*arguments):
    return json.loads(invoke_fvedge("evaluate", *arguments, "--json").stdout)


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    """A synthetic dataset: 10 subjects, 2 fingers each, 4 captures per finger. One label contains HTML markup."""
    root, sensor = tmp_path_factory.mktemp("datasets") / "synthetic", Sensor(size=FRAME_SHAPE)
    for finger_seed in range(20):
        directory = root / str(finger_seed // 2 + 1) / ("index", "<b>ring")[finger_seed % 2]
        directory.mkdir(parents=True)
        finger = Finger(finger_seed)
        for capture in range(1, 5):
            cv2.imwrite(str(directory / f"{capture}.png"), sensor.capture(finger, 4 * finger_seed + capture))
    return root


@pytest.fixture
def dataset_copy(dataset_path, tmp_path):
    return shutil.copytree(dataset_path, tmp_path / "copy")


@pytest.fixture(scope="module")
def default_summary(dataset_path):
    return run_evaluate(dataset_path)


@pytest.fixture(scope="module")
def full_output(dataset_path, tmp_path_factory):
    """The summary, scores file and report of one evaluation of all subjects."""
    directory = tmp_path_factory.mktemp("output")
    scores_path, report_path = directory / "scores.csv", directory / "report.html"
    options = ("--people", "all", "--contrast", 0.6, "--scores", scores_path, "--report", report_path)
    return run_evaluate(dataset_path, *options), scores_path, report_path


@pytest.mark.parametrize(("key_path", "expected_keys"), PUBLISHED_JSON_KEYS.items(), ids=str)
def test_json_keys_are_stable(default_summary, key_path, expected_keys):
    value = default_summary
    for key in key_path:
        value = value[key]
    assert set(value) >= set(expected_keys.split())


def test_verification_uses_test_subjects(default_summary):
    verification = default_summary["pairs"]
    assert (verification["side"], verification["people"], verification["images"]) == ("test", 2, 16)
    assert [verification["eer"]["at"][key]["total"] for key in ("false_rejects", "false_accepts")] == [24, 96]
    assert verification["at_fmr"]["0.001"] is None
    assert default_summary["notes"] == []


def test_identification_uses_all_subjects(default_summary):
    full_gallery, small_galleries = default_summary["door"]["whole"], default_summary["door"]["small"]
    assert (full_gallery["refused"]["total"], full_gallery["strangers_admitted"]["total"]) == (20, 80)
    assert [(gallery["fingers"], gallery["refused"]["total"]) for gallery in small_galleries] == [(1, 20), (10, 20)]
    assert small_galleries[0]["strangers_admitted"]["total"] == 20 * 72


def test_train_split_reads_no_test_images(dataset_copy):
    for path in [*dataset_copy.glob("5/*/*"), *dataset_copy.glob("10/*/*")]:
        path.write_bytes(b"invalid image")
    summary = run_evaluate(dataset_copy, "--people", "train")
    assert (summary["refusals"], summary["pairs"]["people"], summary["door"]["people"]) == ({}, 8, 8)


def test_failures_to_acquire_count_as_false_rejects(dataset_copy):
    for capture in (1, 2, 3):
        cv2.imwrite(str(dataset_copy / f"5/index/{capture}.png"), BLACK_FRAME)
    (dataset_copy / "10/index/4.png").write_bytes(b"invalid image")
    summary = run_evaluate(dataset_copy)
    assert (summary["failures_to_acquire"]["count"], summary["refusals"]) == (4, {"too_dark": 3, "unreadable": 1})
    false_rejects = summary["pairs"]["eer"]["at"]["false_rejects"]
    assert false_rejects["total"] == 24
    assert false_rejects["count"] >= 6 + 3
    identification = summary["door"]
    assert identification["failures_to_enrol"]["count"] == 1
    assert all(gallery["refused"]["total"] == 20 for gallery in (identification["whole"], *identification["small"]))
    assert identification["whole"]["refused"]["count"] >= 2


def test_fnir_matches_recognizer(dataset_path, default_summary):
    with Recognizer() as recognizer:
        for directory in dataset_path.glob("*/*"):
            frames = [read_image(directory / f"{capture}.png") for capture in (1, 2, 3)]
            recognizer.enroll(directory.parent.name, frames)
        probe_paths = dataset_path.glob("*/*/4.png")
        expected_count = sum(recognizer.identify(read_image(path)).person != path.parts[-3] for path in probe_paths)
    assert default_summary["door"]["whole"]["refused"]["count"] == expected_count < 5


def test_duplicate_finger_fails_to_enroll_and_is_listed(dataset_copy):
    (dataset_copy / "11/index").mkdir(parents=True)
    for capture in range(1, 5):
        frame = Sensor(size=FRAME_SHAPE).capture(Finger(0), 900 + capture)
        cv2.imwrite(str(dataset_copy / f"11/index/{capture}.png"), frame)
    identification = run_evaluate(dataset_copy)["door"]
    (duplicate,) = identification["suspected_duplicates"]
    assert duplicate["enrolled"] == str(dataset_copy / "1/index/1.png")
    assert duplicate["rejected"] == str(dataset_copy / "11/index/1.png")
    assert (identification["failures_to_enrol"]["count"], identification["whole"]["fingers"]) == (1, 20)
    assert identification["whole"]["strangers_admitted"]["count"] >= 3


def test_sessions_are_reported_separately(dataset_path, tmp_path):
    for subject in (1, 2):
        directories = [tmp_path / f"{session}_session/raw_data/00{subject}_1" for session in ("1st", "2nd")]
        shutil.copytree(dataset_path / f"{subject}/index", directories[0])
        directories[1].mkdir(parents=True)
        cv2.imwrite(str(directories[1] / "1.png"), Sensor(size=FRAME_SHAPE).capture(Finger(2 * subject - 2), 99))
        cv2.imwrite(str(directories[1] / "2.png"), BLACK_FRAME)
    summary = run_evaluate(tmp_path)
    fnirs, eers = summary["door"]["whole"]["fnir_by_session"], summary["pairs"]["eer_by_session"]
    assert [(rate["count"], rate["total"]) for rate in fnirs.values()] == [(0, 2), (2, 4)]
    assert {name: eer["at"]["false_rejects"]["total"] for name, eer in eers.items()} == {
        "same_session": 2 * (6 + 1),
        "cross_session": 2 * 8,
    }
    assert "cross-session" in invoke_fvedge("evaluate", tmp_path).stdout


def test_attacks_give_apcer_and_bpcer(dataset_path, tmp_path):
    for subject in (1, 2):
        first, second, third = (read_image(dataset_path / f"{subject}/index/{capture}.png") for capture in (1, 2, 3))
        printed = PrintAttack("clahe").capture(first, seed=0)
        # A replayed bona fide frame passes PAD, and a black one never reaches it.
        for kind, frames in (("bf", [first, second]), ("pa", [printed, third, BLACK_FRAME])):
            (tmp_path / kind).mkdir(exist_ok=True)
            for capture, frame in enumerate(frames, 1):
                cv2.imwrite(str(tmp_path / kind / f"00{subject}_L_{capture}.png"), frame)
    identification = run_evaluate(tmp_path)["door"]
    rates = [identification[key] for key in ("apcer", "spoofs_admitted", "bpcer")]
    assert [(rate["count"], rate["total"]) for rate in rates] == [(2, 4), (2, 6), (0, 2)]


def test_single_subject_dataset_treats_fingers_as_subjects(dataset_path, tmp_path):
    shutil.copytree(dataset_path / "1", tmp_path / "ada")
    summary = run_evaluate(tmp_path)
    assert (summary["pairs"]["side"], summary["door"]["whole"]["strangers_admitted"]["total"]) == ("all", 8)
    assert "not split" in summary["notes"][0]


def test_scores_file_format_is_stable(full_output):
    _, scores_path, _ = full_output
    rows = read_csv_rows(scores_path)
    assert list(rows[0]) == ["kind", "probe", "reference", "score"]
    assert Counter(row["kind"] for row in rows) == {"genuine": 120, "impostor": 3040, "enrolled": 20, "stranger": 80}


def test_scores_file_eer_matches_sklearn(full_output):
    summary, scores_path, _ = full_output
    rows = [row for row in read_csv_rows(scores_path) if row["kind"] in ("genuine", "impostor")]
    assert len(rows) == 80 * 79 // 2
    fpr, fnr, _ = det_curve([row["kind"] == "genuine" for row in rows], [max(float(row["score"]), -99) for row in rows])
    assert summary["pairs"]["eer"]["rate"] == pytest.approx((fpr + fnr)[np.argmin(abs(fpr - fnr))] / 2)


def test_report_is_self_contained_and_escaped(full_output):
    _, _, report_path = full_output
    html = report_path.read_text()
    assert html.count("<svg") == 4
    assert html.count("data:image/png") >= 48
    assert "<b>ring" not in html


def test_report_is_readable_by_owner_only(full_output):
    _, _, report_path = full_output
    assert report_path.stat().st_mode & 0o077 == 0


def test_report_without_matplotlib_fails_before_evaluation(dataset_path, tmp_path):
    process = run_fvedge("evaluate", dataset_path, "--report", tmp_path / "a.html", blocked_modules=("matplotlib",))
    assert (process.returncode, process.stdout) == (2, "")
    assert "fvedge[report]" in process.stderr


def test_text_summary_works_in_base_install(dataset_path):
    process = run_fvedge("evaluate", dataset_path, blocked_modules=("torch", "matplotlib"), check=True)
    assert "of 24 genuine" in process.stdout
    assert "insufficient trials" in process.stdout


@pytest.mark.parametrize("option", [("--contrast", "0"), ("--fpir", "nan"), ("--report", "missing/report.html")])
def test_evaluate_rejects_invalid_option(dataset_path, option):
    with pytest.raises(FvedgeError):
        invoke_fvedge("evaluate", dataset_path, *option)


def test_scale_contrast_preserves_mean():
    assert scale_contrast(np.uint8([[50, 150]]), 0.6).tolist() == [[70, 130]]


def test_inspect_renders_all_stages_of_usable_frame(dataset_path, tmp_path):
    output_path = tmp_path / "stages.png"
    assert invoke_fvedge("inspect", dataset_path / "1/index/1.png", "--out", output_path).exit_code == 0
    assert cv2.imread(str(output_path))[-200:].std() > 1


def test_inspect_follow_processes_every_frame(dataset_path, tmp_path):
    result = invoke_fvedge("inspect", "--camera", dataset_path / "1/index", "--follow", "--out", tmp_path / "a.png")
    assert result.stdout.count("usable") == 4


def test_inspect_reports_unusable_frame(tmp_path):
    image_path, output_path = tmp_path / "black.png", tmp_path / "stages.png"
    cv2.imwrite(str(image_path), BLACK_FRAME)
    result = invoke_fvedge("inspect", image_path, "--out", output_path)
    assert result.exit_code == 1
    assert "too dark" in result.stdout
    assert cv2.imread(str(output_path))[-200:].std() < 1  # the last stages are blank


def test_inspect_does_not_overwrite_input(dataset_path):
    image_path = dataset_path / "1/index/1.png"
    with pytest.raises(InvalidInputError, match="differ from IMAGE"):
        invoke_fvedge("inspect", image_path, "--out", image_path)
