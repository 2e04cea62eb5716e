import json
import shutil

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, invoke_fvedge, run_fvedge
from PIL import Image, PngImagePlugin

from fvedge.runtime.errors import InvalidInputError
from fvedge.simulator import Finger, Fingerprint, Sensor

SHARE_ARGUMENTS = ("share", "ada-thumb.png", "--to", "output", "--subject", "ada")

# The published JSON names, as of commit fb9814c.
SHARE_KEYS = ["files", "epsilon", "true_epsilon", "redrawn", "identifying", "guarantee"]
AUDIT_KEYS = ["anonymous", "refused", "results"]
AUDIT_RESULT_KEYS = [
    "method",
    "epsilon",
    "minutiae_kept",
    "psnr",
    "ssim",
    "releases",
    "matched",
    "picked_out",
    "chance_allows",
]
AUDIT_METHODS = {"unprotected", "LAP", "KLAP", "RKLAP", "dp-rklap", "redrawn", "batch"}
AUDIT_SCENARIOS = ["another capture", "the same capture"]
AUDIT_ATTACKS = ["NBIS", "NBIS after cleaning", "ridge correlation", "orientation field", "traits"]


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FVEDGE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Author", "ada-thumb")
    Image.fromarray(Fingerprint(1).capture(0)).save(tmp_path / "ada-thumb.png", pnginfo=metadata)


@pytest.fixture(scope="module")
def audit_output(tmp_path_factory):
    """The completed `fvedge audit --json` process and its HTML report, for a dataset with one corrupt file."""
    for module_name in ("nbis", "skimage", "matplotlib"):
        pytest.importorskip(module_name)
    directory = tmp_path_factory.mktemp("audit")
    dataset_directory = directory / "dataset"
    dataset_directory.mkdir()
    for finger, capture in np.ndindex(2, 2):
        Image.fromarray(Fingerprint(finger).capture(capture)).save(dataset_directory / f"private{finger}_{capture}.tif")
    (dataset_directory / "private1_9.tif").write_text("corrupt")
    process = run_fvedge("audit", "dataset", "--sample", 1, "--epsilon", 1, "--json", cwd=directory)
    assert process.returncode == 0, process.stderr
    return process, (directory / "audit.html").read_text()


def test_share_delivers_and_records_synthesized_image(tmp_path):
    result = invoke_fvedge(*SHARE_ARGUMENTS)
    [delivered_path] = tmp_path.glob("output/*.png")
    assert result.exit_code == 0
    assert delivered_path.name in result.stdout and "Redrawn" in result.stdout
    assert invoke_fvedge("ledger", "list").stdout == "ada: 1 shared, epsilon 1, limit 10\n"


def test_share_omits_file_name_and_metadata(tmp_path):
    result = invoke_fvedge(*SHARE_ARGUMENTS)
    [delivered_path] = tmp_path.glob("output/*.png")
    assert "ada-thumb" not in result.stdout and b"ada-thumb" not in delivered_path.read_bytes()


def test_share_json_keys():
    assert list(json.loads(invoke_fvedge(*SHARE_ARGUMENTS, "--json").stdout)) == [*SHARE_KEYS, "manifest"]


def test_matchable_share_is_reported_as_identifying():
    report = json.loads(invoke_fvedge(*SHARE_ARGUMENTS, "--matchable", "--json").stdout)
    assert (report["epsilon"], report["true_epsilon"], report["identifying"]) == (1, None, True)
    assert json.loads(invoke_fvedge("ledger", "list", "--json").stdout)[0]["identified"]


def test_matchable_share_blocks_subject_until_limit_is_removed():
    invoke_fvedge(*SHARE_ARGUMENTS, "--matchable")
    assert run_fvedge(*SHARE_ARGUMENTS).returncode == 2
    invoke_fvedge("ledger", "limit", "ada", "inf")
    assert run_fvedge(*SHARE_ARGUMENTS).returncode == 0


def test_share_aborts_batch_on_invalid_image(tmp_path):
    Image.fromarray(Sensor().capture(Finger(1), 1)).save(tmp_path / "vein.png")
    process = run_fvedge(*SHARE_ARGUMENTS, "vein.png")
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith("vein.png: ") and "finger-vein" in process.stderr
    assert not (tmp_path / "output").exists() and not (tmp_path / "home").exists()


@pytest.fixture
def subjects_directory(tmp_path):
    for name in ("ada/1.png", "ada/2.png", "bob/1.png"):
        (tmp_path / "subjects" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(tmp_path / "ada-thumb.png", tmp_path / "subjects" / name)
    return tmp_path / "subjects"


def test_share_directory_spends_epsilon_once_per_subject(subjects_directory):
    assert "Batch" in invoke_fvedge("share", subjects_directory, "--to", "output").stdout
    assert invoke_fvedge("ledger", "list").stdout.count(": 1 shared, epsilon 1,") == 2


def test_share_directory_with_subject_protects_each_image(subjects_directory):
    invoke_fvedge("share", subjects_directory / "ada", "--to", "output", "--subject", "ada")
    assert invoke_fvedge("ledger", "list").stdout == "ada: 2 shared, epsilon 2, limit 10\n"


def test_share_file_requires_subject():
    with pytest.raises(InvalidInputError, match="--subject is required"):
        invoke_fvedge(*SHARE_ARGUMENTS[:-2])


def test_estimate_prints_intervals(subjects_directory):
    invoke_fvedge("share", subjects_directory, "--to", "output")
    assert "0.0 to 255.0" in invoke_fvedge("estimate", "output").stdout
    result = json.loads(invoke_fvedge("estimate", "output", "--json").stdout)
    assert result["sample_count"] == 2
    assert result["attributes"]["brightness"]["standard_error"] == pytest.approx(477, abs=1)


def test_ledger_json_matches_format_1_output(tmp_path):
    shutil.copyfile(REPOSITORY_ROOT / "tests/privacy/fixtures/ledger.sqlite", tmp_path / "ledger.sqlite")
    assert json.loads(invoke_fvedge("ledger", "list", "--home", tmp_path, "--json").stdout) == [
        {"subject": "ada", "releases": 2, "spent": 2.5, "limit": 3.0, "identified": False},
        {"subject": "bob", "releases": 1, "spent": None, "limit": 10.0, "identified": True},
        {"subject": "cy", "releases": 0, "spent": 0.0, "limit": None, "identified": False},
    ]


def test_ledger_releases_lists_time_and_recipient(tmp_path):
    shutil.copyfile(REPOSITORY_ROOT / "tests/privacy/fixtures/ledger.sqlite", tmp_path / "ledger.sqlite")
    assert invoke_fvedge("ledger", "releases", "Bob", "--home", tmp_path).stdout == (
        "2027-01-07T00:48:25+00:00  bob: identifying, to file:///outbox\n"
    )
    entries = json.loads(invoke_fvedge("ledger", "releases", "--home", tmp_path, "--json").stdout)
    assert [entry["true_epsilon"] for entry in entries] == [1, 1.5, None]


def test_audit_json_keys(audit_output):
    process, _ = audit_output
    audit = json.loads(process.stdout)
    assert list(audit) == AUDIT_KEYS
    assert {result["method"] for result in audit["results"]} == AUDIT_METHODS
    for result in audit["results"]:
        assert list(result) == AUDIT_RESULT_KEYS
        assert list(result["matched"]) == list(result["picked_out"]) == AUDIT_SCENARIOS
        assert all(list(counts) == AUDIT_ATTACKS[:2] for counts in result["matched"].values())
        assert all(list(counts) == AUDIT_ATTACKS for counts in result["picked_out"].values())


def test_audit_reports_rejected_file(audit_output):
    process, _ = audit_output
    assert json.loads(process.stdout)["refused"] == 1 and "private1_9.tif" in process.stderr


def test_audit_report_contains_steps_and_charts(audit_output):
    _, html = audit_output
    assert html.count("data:image/png") == 8 and html.count("<svg") >= 8


def test_audit_output_omits_file_names(audit_output):
    process, html = audit_output
    assert "private1" not in html + process.stdout


@pytest.mark.parametrize("module_name", ["nbis", "skimage", "matplotlib"])
def test_audit_checks_dependencies_first(tmp_path, module_name):
    process = run_fvedge("audit", tmp_path, blocked_modules=(module_name,))
    assert process.returncode == 2
    assert "fvedge[audit]" in process.stderr
