"""The `enroll`, `identify`, `verify` and `gallery` commands."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version

import cv2
import pytest
from helpers import render_frame, run_fvedge

from fvedge.cli.main import main
from fvedge.runtime.inference import BUNDLED_MODEL


@pytest.fixture(scope="module")
def write_image(tmp_path_factory):
    """Return a function that saves `render_frame` as a PNG, and returns its path."""
    directory = tmp_path_factory.mktemp("images")

    @cache
    def write_image(finger_seed, capture_seed=9):
        path = directory / f"{finger_seed}-{capture_seed}.png"
        cv2.imwrite(str(path), render_frame(finger_seed, capture_seed))
        return path

    return write_image


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, write_image):
    """Return a function that calls `main`, with finger seed 1 enrolled as ada.

    The function returns the exit code and stdout, or stderr if the exit code is 2.
    """
    monkeypatch.setenv("FVEDGE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FVEDGE_PASSPHRASE", "correct horse")

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fvedge", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        captured = capsys.readouterr()
        return raised.value.code, captured.err if raised.value.code == 2 else captured.out

    result = run_command("enroll", "ada", write_image(1, 0), write_image(1, 1), "--finger", "thumb")
    assert result == (0, "Enrolled ada: thumb.\n")
    return run_command


def test_exit_code_reflects_decision(run_command, write_image):
    exit_code, output = run_command("identify", write_image(1), write_image(2), write_image(None), "--json")
    decisions = [(row["accepted"], row["person"], row["reason"]) for row in map(json.loads, output.splitlines())]
    assert exit_code == 1
    assert decisions == [(True, "ada", "match"), (False, None, "unknown"), (False, None, "no_finger")]
    assert [run_command("verify", "ada", write_image(seed))[0] for seed in (1, 2)] == [0, 1]
    assert run_command("identify", write_image(1))[0] == 0


@pytest.mark.parametrize("closed_streams", [["stdout"], ["stdout", "stderr"]])
def test_closed_pipe_exits_2(run_command, write_image, closed_streams):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        streams = {"capture_output": False, "stderr": subprocess.PIPE} | dict.fromkeys(closed_streams, pipe)
        results = [run_fvedge(*arguments, **streams) for arguments in (["identify", write_image(1)], ["--version"])]
    assert [(result.returncode, result.stderr or "") for result in results] == [(2, "")] * 2


def test_json_output_has_published_keys(run_command, write_image):
    decision_keys = ["image", "accepted", "reason", "person", "finger", "score"]
    assert list(json.loads(run_command("identify", write_image(1), "--json")[1])) == decision_keys
    assert list(json.loads(run_command("verify", "ada", write_image(1), "--json")[1])) == decision_keys
    event = json.loads(run_command("gallery", "log", "--json", "--limit", 1, "--person", "ada")[1])
    assert list(event)[:6] == ["event", "person", "finger", "reason", "detail", "time"]
    run_command("gallery", "set", "ada", "--card", 7, "--from", "2025-01-02")
    assert run_command("gallery", "list", "--json")[1].startswith(
        '[{"name": "ada", "fingers": ["thumb"], "card": 7, "valid_from": "2025-01-02", "valid_until": null, '
        '"suspended": false, "id": '
    )


def test_version_option_prints_version(run_command):
    assert run_command("--version") == (0, f"fvedge {version('fvedge')}\n")


def test_invalid_input_prints_one_line_and_exits_2(run_command, write_image, tmp_path):
    for arguments, expected_message in [
        (["identify", __file__], __file__),
        (["verify", "eve", write_image(1)], "No person named eve"),
        (["enroll", "eve"], "Expected exactly one input"),
        (["enroll", "eve", write_image(None)], "No finger"),
        (["enroll", "eve", write_image(2), tmp_path / "missing.png"], "Cannot read"),
        (["gallery", "remove", "eve"], "No person named eve"),
        (["gallery", "set", "ada", "--until", "01/02/2030"], "YYYY-MM-DD"),
        (["gallery", "use-model", write_image(1)], "fvedge model"),
        (["gallery", "restore", write_image(1)], "not an fvedge backup"),
        (["gallery", "list", "--home", write_image(1)], "Cannot access"),
    ]:
        exit_code, message = run_command(*arguments)
        assert (exit_code, len(message.splitlines())) == (2, 1)
        assert expected_message in message
    assert run_command("gallery", "list") == (0, "ada: thumb\n")


def test_gallery_changes_appear_in_list_and_log(run_command, write_image):
    run_command("gallery", "set", "ada", "--card", "0042", "--until", "2999-12-31")
    run_command("gallery", "suspend", "ada")
    assert run_command("gallery", "list") == (0, "ada: thumb (card 42, until 2999-12-31, suspended)\n")
    assert run_command("identify", write_image(1))[0] == 1
    run_command("gallery", "remove", "ada")
    assert run_command("gallery", "list", "--json") == (0, "[]\n")
    event_types = [row["event"] for row in csv.DictReader(io.StringIO(run_command("gallery", "log")[1]))]
    assert event_types == ["removed", "denied", "suspended", "updated", "updated", "enrolled"]


def test_backup_restores_and_imports_into_new_home(run_command, write_image, tmp_path):
    assert run_command("gallery", "backup", tmp_path / "backup")[0] == 0
    for command in ("restore", "import"):
        assert run_command("gallery", command, tmp_path / "backup", "--home", tmp_path / command)[0] == 0
        assert run_command("verify", "ada", write_image(1), "--home", tmp_path / command)[0] == 0


def test_use_model_stores_copy_of_model(run_command, write_image, tmp_path):
    model_data = BUNDLED_MODEL.read_bytes() + b"\x32\x03new"
    (tmp_path / "new.onnx").write_bytes(model_data)
    assert run_command("gallery", "use-model", tmp_path / "new.onnx")[0] == 0
    (tmp_path / "new.onnx").unlink()
    assert run_command("identify", write_image(1))[0] == 0
    assert run_command("gallery", "save-model", tmp_path / "copy.onnx")[0] == 0
    assert (tmp_path / "copy.onnx").read_bytes() == model_data


def test_enroll_dataset_reports_skipped_items(run_command, write_image, tmp_path):
    for name, finger_seed in {"bob": 2, "cy": 3, "duplicate": 1, "empty": None}.items():
        directory = tmp_path / "dataset" / name / "index"
        directory.mkdir(parents=True)
        for capture_seed in range(2):
            (directory / f"{capture_seed}.png").write_bytes(write_image(finger_seed, capture_seed).read_bytes())
    (tmp_path / "dataset/cy/index/2.png").write_text("not an image")
    exit_code, output = run_command("enroll", "--from", tmp_path / "dataset", "--captures", 3)
    assert exit_code == 0
    for message in ("2.png", "empty, index: No finger", "duplicate, index: This finger is already", "Enrolled 2 of 4"):
        assert message in output
    assert run_command("verify", "cy", write_image(3))[0] == 0


@pytest.fixture
def write_dataset(tmp_path, write_image):
    """Return a function that saves two captures of each finger seed in its directory, and returns the root."""

    def write_dataset(name, finger_seeds):
        for directory, finger_seed in finger_seeds.items():
            (tmp_path / name / directory).mkdir(parents=True)
            for capture_seed in range(2):
                shutil.copy(write_image(finger_seed, capture_seed), tmp_path / name / directory)
        return tmp_path / name

    return write_dataset


def test_enroll_lists_discarded_image(run_command, write_image):
    output = run_command("enroll", "bob", write_image(2, 0), write_image(None), write_image(2, 1))[1]
    assert output.startswith(f"Skipped {write_image(None)}: No finger")


def test_enroll_flags_override_checks(run_command, write_image):
    for arguments, flag in [
        (["ada", write_image(2), "--finger", "thumb"], "--replace"),
        (["ADA", write_image(3)], "--allow-similar-name"),
    ]:
        exit_code, message = run_command("enroll", *arguments)
        assert exit_code == 2
        assert flag in message
        assert run_command("enroll", *arguments, flag)[0] == 0


def test_repeated_enroll_dataset_changes_nothing(run_command, write_dataset):
    directory = write_dataset("staff", {"bob/left": 2, "bob/right": 3, "cy/left": 4})
    assert "Enrolled 3 of 3" in run_command("enroll", "--from", directory)[1]
    run_command("gallery", "remove", "cy")
    run_command("gallery", "remove", "bob", "--finger", "left")
    log = run_command("gallery", "log")
    exit_code, output = run_command("enroll", "--from", directory)
    assert (exit_code, run_command("gallery", "log")) == (0, log)
    for message in ("Skipped bob, left", "Unchanged bob, right", "Skipped cy, left: A person named cy was removed"):
        assert message in output
    assert "Enrolled 2 of 3" in run_command("enroll", "--from", directory, "--add-fingers", "--allow-removed")[1]


@pytest.mark.parametrize("finger_directory", ["ada/thumb", "ada/index", "Ada/thumb"])
def test_enroll_dataset_does_not_attach_to_namesake(run_command, write_dataset, finger_directory):
    assert run_command("enroll", "--from", write_dataset("staff", {finger_directory: 2}))[0] == 2
    assert run_command("gallery", "list") == (0, "ada: thumb\n")
    assert "removed" not in run_command("gallery", "log")[1]


def test_enroll_dataset_lists_every_unused_file(run_command, write_dataset, write_image):
    directory = write_dataset("staff", {"bob": 2})
    (directory / "bob/1.png").symlink_to(directory / "missing.png")
    for file_name in ("8.png", "right_1.png", "right_2.png", "scan.gif"):
        shutil.copy(write_image(3), directory / "bob" / file_name)
    output = run_command("enroll", "--from", directory)[1]
    for message in ("1.png: Cannot read", "8.png: It does not match", "right_1.png, right_2.png: The limit is 3"):
        assert message in output
    assert "scan.gif: The file type is not supported" in output
    assert "Skipped files: 5." in output


def test_mistyped_home_is_not_created(run_command, write_image, tmp_path):
    for arguments, expected_exit_code in [
        (["gallery", "backup", tmp_path / "backup"], 2),
        (["gallery", "check"], 2),
        (["gallery", "list"], 0),
        (["identify", write_image(1)], 1),
        (["gallery", "use-model", tmp_path / "missing.onnx"], 2),
        (["gallery", "restore", tmp_path / "missing.backup"], 2),
        (["ledger", "list"], 0),
    ]:
        assert run_command(*arguments, "--home", tmp_path / "typo")[0] == expected_exit_code
    assert not (tmp_path / "typo").exists()


def test_identify_uses_configured_fpir(run_command, write_image, tmp_path):
    assert run_command("identify", write_image(1))[0] == 0
    (tmp_path / "home/fvedge.toml").write_text("[door]\nfpir = 1e-30\n")
    assert run_command("identify", write_image(1))[0] == 1
