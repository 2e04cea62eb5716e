"""`fvedge train`, end to end on synthetic datasets."""

import json
import shutil

import pytest
import torch
from helpers import invoke_fvedge, run_fvedge

from fvedge.runtime import FvedgeError, Recognizer, read_image
from fvedge.runtime.errors import ConfigurationError, ConflictError, ModelError
from fvedge.training.checkpoint import (
    BUNDLED_CHECKPOINT,
    CHECKPOINT_FILE_NAME,
    Networks,
    load_checkpoint,
    save_checkpoint,
)
from fvedge.training.fedpsfv import (
    GalleryCredentials,
    ModelComparison,
    ModelSelection,
    Settings,
    client,
    create_initial_networks,
    create_settings,
    load_simulation_datasets,
    networks,
    run,
    run_simulation,
)
from fvedge.training.fedpsfv.dataset import select_validation_subjects
from fvedge.training.fedpsfv.messages import copy_weights

OUTPUT_FILE_NAMES = ["candidate", CHECKPOINT_FILE_NAME, "report.html", "run.json"]


def invoke_train(sources, output_directory, *options, round_count=1):
    return invoke_fvedge("train", *sources, "--out", output_directory, "--rounds", round_count, *options)


def has_equal_weights(first_directory, second_directory):
    first, second = (copy_weights(load_checkpoint(directory)) for directory in (first_directory, second_directory))
    return all(torch.equal(first[name], second[name]) for name in first)


def read_first_round_loss(output_directory):
    return json.loads((output_directory / "run.json").read_text())["run"]["rounds"][1]["north"]["loss"]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module")
def finished_run(client_directories, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    return output_directory, invoke_train(client_directories, output_directory, round_count=2)


@pytest.fixture(scope="module")
def run_directory(finished_run):
    return finished_run[0]


@pytest.fixture(scope="module")
def exported_model(run_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("exported")
    invoke_fvedge("export", run_directory / "candidate", "--out", output_directory)
    return output_directory / "model.onnx"


@pytest.fixture
def recognizer(client_directories, tmp_path):
    """A recognizer with captures 1 and 2 of each of north's fingers enrolled."""
    with Recognizer(tmp_path / "gallery") as recognizer:
        for directory in client_directories[0].glob("*/*"):
            frames = [read_image(directory / f"{capture}.png") for capture in (1, 2)]
            recognizer.enroll(f"person {directory.parent.name}", frames)
        yield recognizer


def test_train_option_sets_only_its_setting(parse_settings, settings_case, tmp_path):
    options, fields = settings_case
    settings, _ = parse_settings("train", tmp_path, "--out", tmp_path, *options)
    assert settings == Settings(**fields)


def test_train_passes_initial_checkpoint_and_its_backbone(parse_settings, tmp_path):
    save_checkpoint(Networks(kind="mobilenetv3"), tmp_path)
    arguments = parse_settings("train", tmp_path, "--out", tmp_path, "--from", tmp_path)
    assert arguments == (Settings(backbone="mobilenetv3"), tmp_path)


@pytest.mark.parametrize("value", [3, None])
def test_create_settings_rejects_unknown_name(value):
    with pytest.raises(ConfigurationError, match="Unknown setting 'epochs'"):
        create_settings(epochs=value)


@pytest.mark.parametrize(
    ("option", "error_type", "message"),
    [("--rounds=0", ConfigurationError, "--rounds"), ("--encoder=convnext-tiny", ModelError, "--from imagenet")],
)
def test_train_rejects_invalid_option_before_writing(client_directories, tmp_path, option, error_type, message):
    with pytest.raises(error_type, match=message):
        invoke_fvedge("train", *client_directories, "--out", tmp_path / "output", option)
    assert not (tmp_path / "output").exists()


def test_federation_without_flower_names_extra(tmp_path):
    arguments = "federation", "serve", tmp_path, "--out", tmp_path, "--host", "127.0.0.1"
    result = run_fvedge(*arguments, blocked_modules=("flwr",))
    assert result.returncode == 2
    assert "separate environment" in result.stderr
    assert "fvedge[federation]" in result.stderr


def test_train_prints_split_progress_and_selection(finished_run):
    _, result = finished_run
    assert "north: training set of 6 subjects, 6 fingers, 18 images; validation set of 2 subjects" in result.stderr
    assert "Round 2 of 2: north loss " in result.stderr
    assert "north: selected the initial model: the trained model's validation FNMR is not" in result.stdout


def test_train_keeps_initial_model_without_significant_improvement(run_directory):
    assert has_equal_weights(run_directory, BUNDLED_CHECKPOINT.parent)
    assert load_checkpoint(run_directory).get_metadata() == load_checkpoint().get_metadata()


@pytest.mark.parametrize("south_p_value", [0.01, 0.5])
def test_train_outputs_trained_model_only_if_all_select_it(client_directories, tmp_path, monkeypatch, south_p_value):
    def select_with_next_p_value(_initial, trained, _dataset):
        comparison = ModelComparison(baseline_fnmr=0.2, candidate_fnmr=0.1, subject_count=9, p_value=next(p_values))
        return ModelSelection(trained=comparison), trained

    p_values = iter([0.01, south_p_value])
    monkeypatch.setattr(networks, "calibrate_output_gain", lambda _: None)
    monkeypatch.setattr(client, "select_model", select_with_next_p_value)
    output = invoke_train(client_directories, tmp_path).stdout
    assert "north: selected the trained model" in output
    assert has_equal_weights(tmp_path, tmp_path / "candidate") == (south_p_value < 0.05)
    assert (f"For north, export its selected model with: fvedge export {tmp_path}/candidate" in output) == (
        south_p_value > 0.05
    )


def test_train_keeps_initial_model_if_trained_is_not_deployable(client_directories, tmp_path, monkeypatch):
    def fail_unless_bundled(encoder):
        return None if next(encoder.parameters()).equal(next(load_checkpoint().encoder.parameters())) else "check 1"

    monkeypatch.setattr(networks, "calibrate_output_gain", fail_unless_bundled)
    output = invoke_train(client_directories[:1], tmp_path).stdout
    assert "selected the initial model: the trained model is not deployable" in output
    assert "candidate: The model is not deployable: check 1." in output
    assert has_equal_weights(tmp_path, BUNDLED_CHECKPOINT.parent)


def test_train_accepts_run_that_validated_on_test_subjects(client_directories, tmp_path):
    (dataset,) = load_simulation_datasets(client_directories[:1], GalleryCredentials())
    assert {finger.subject for finger in dataset.legacy_split.validation_fingers} == {"5", "10"}
    settings = Settings(round_count=1)
    run_simulation([dataset.legacy_split], settings, create_initial_networks(settings), tmp_path)
    assert "is finished" in invoke_train(client_directories[:1], tmp_path).stderr


def test_train_deletes_progress_file(run_directory):
    assert list_file_names(run_directory) == OUTPUT_FILE_NAMES


@pytest.mark.parametrize("text", ["Loss", "south, after", "bytes from client"])
def test_train_writes_report(run_directory, text):
    assert text in (run_directory / "report.html").read_text()


def test_train_updates_encoder(run_directory):
    before, after = load_checkpoint().encoder, load_checkpoint(run_directory / "candidate").encoder
    assert not torch.equal(next(before.parameters()), next(after.parameters()))


@pytest.mark.parametrize("failing_write", [3, 5], ids=["saving round 2", "saving results"])
def test_train_resumes_to_same_weights(client_directories, run_directory, tmp_path, monkeypatch, failing_write):
    write_atomically, written_paths = run.write_atomically, []

    def write_or_exit(path, *arguments):
        written_paths.append(path)
        if len(written_paths) == failing_write:
            (path.parent / f".{run.PROGRESS_FILE_NAME}.tmp").write_bytes(b"truncated")
            raise SystemExit(137)
        write_atomically(path, *arguments)

    monkeypatch.setattr(run, "write_atomically", write_or_exit)
    assert invoke_train(client_directories, tmp_path, round_count=2).exit_code == 137
    assert "Round 1 of 2" not in invoke_train(client_directories[::-1], tmp_path, round_count=2).stderr
    assert has_equal_weights(tmp_path / "candidate", run_directory / "candidate")
    assert list_file_names(tmp_path) == OUTPUT_FILE_NAMES


def test_train_does_not_overwrite_finished_run(client_directories, run_directory, tmp_path):
    output_directory = shutil.copytree(run_directory, tmp_path / "output")
    assert "is finished" in invoke_train(client_directories, output_directory, round_count=2).stderr
    with pytest.raises(ConflictError, match="different settings"):
        invoke_train(client_directories, output_directory, "--seed", 1, round_count=2)
    (output_directory / "run.json").unlink()
    with pytest.raises(ConflictError, match="would be overwritten"):
        invoke_train(client_directories, output_directory, round_count=2)
    assert has_equal_weights(output_directory, run_directory)


def test_recognizer_switches_to_trained_model_without_reenrollment(recognizer, client_directories, exported_model):
    previous_digest = recognizer.gallery.model_digest
    invoke_fvedge("gallery", "use-model", exported_model, "--home", recognizer.gallery.home)
    correct_count = sum(
        recognizer.identify(read_image(path)).person == f"person {path.parts[-3]}"
        for path in client_directories[0].glob("*/*/3.png")
    )
    assert recognizer.gallery.model_digest != previous_digest
    assert correct_count >= 9


def test_export_without_checkpoint_does_not_replace_trained_model(exported_model):
    with pytest.raises(FvedgeError, match="would replace a different model"):
        invoke_fvedge("export", "--out", exported_model.parent)


def test_evaluate_reports_subjects_seen_in_training(client_directories, exported_model, tmp_path):
    dataset_directory = shutil.copytree(client_directories[0], tmp_path / "renamed")
    (dataset_directory / min(set("12346789") - select_validation_subjects(list("12346789")))).rename(
        dataset_directory / "15"
    )
    result = json.loads(invoke_fvedge("evaluate", dataset_directory, "--model", exported_model, "--json").stdout)
    assert (result["pairs"]["people_trained_on"], result["door"]["people_trained_on"]) == (1, 6)
    assert "trained on 1 of the 3 subjects" in result["notes"][0]


def test_train_reads_gallery_and_backup(recognizer, tmp_path, monkeypatch):
    monkeypatch.setenv("FVEDGE_PASSPHRASE", "correct horse")
    recognizer.gallery.backup(tmp_path / "backup", "correct horse")
    result = invoke_train([recognizer.gallery.home, tmp_path / "backup"], tmp_path / "output")
    assert result.stderr.count("training set of 8 subjects, 8 fingers, 16 images") == 2


@pytest.mark.parametrize("option", ["--no-share-prototypes", "--no-edge-margin", "--no-vein-map", "--blend=4"])
def test_train_ablation_changes_loss(client_directories, run_directory, tmp_path, option):
    invoke_train(client_directories, tmp_path, option)
    assert read_first_round_loss(tmp_path) != read_first_round_loss(run_directory)


def test_train_local_writes_one_model_per_client(client_directories, tmp_path):
    invoke_train(client_directories, tmp_path, "--method", "local")
    assert [len(load_checkpoint(tmp_path / name / "candidate").trained_on) for name in ("north", "south")] == [18, 18]


def test_train_centralized_pools_images_and_validates_each_client(client_directories, tmp_path):
    result = invoke_train(client_directories, tmp_path, "--method", "centralised")
    assert len(load_checkpoint(tmp_path / "candidate").trained_on) == 36
    assert [line.split(":")[0] for line in result.stdout.splitlines()[:2]] == ["north", "south"]


def test_train_shared_fingers_are_not_negatives_of_themselves(client_directories, tmp_path):
    sources = client_directories[0], shutil.copytree(client_directories[0], tmp_path / "copy")
    rows = [f"{name},{subject},index,{subject}" for name in ("north", "copy") for subject in (1, 2, 3, 4, 6, 7, 8, 9)]
    (tmp_path / "shared.csv").write_text("\n".join(["site,person,finger,name", *rows]))
    invoke_train(sources, tmp_path / "undeclared", "--no-vein-map")
    invoke_train(sources, tmp_path / "declared", "--no-vein-map", "--shared", tmp_path / "shared.csv")
    assert read_first_round_loss(tmp_path / "declared") < read_first_round_loss(tmp_path / "undeclared") / 2


def test_embedding_only_model_is_evaluable_but_not_deployable(client_directories, recognizer, tmp_path):
    source, model_directory = client_directories[0], tmp_path / "exported"
    failure = "not deployable: it has no vein map"
    output = invoke_train([source], tmp_path / "trained", "--no-vein-map").stdout
    assert failure in output
    assert "fvedge export" not in output
    assert failure in invoke_fvedge("export", tmp_path / "trained" / "candidate", "--out", model_directory).stdout
    assert json.loads(invoke_fvedge("evaluate", source, "--model", model_directory, "--json").stdout)["pairs"]["eer"]
    with pytest.raises(ModelError, match=failure):
        recognizer.gallery.use_model(model_directory)
    with pytest.raises(ModelError, match=failure):
        Recognizer(model=model_directory)
