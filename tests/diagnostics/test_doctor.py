import json

import pytest
from helpers import run_fvedge

from fvedge.diagnostics.doctor import Status, run_checks
from fvedge.diagnostics.packages import CONFLICTING_PACKAGES
from fvedge.runtime.inference import onnx_protobuf
from fvedge.runtime.utils import board


@pytest.fixture(scope="module")
def json_results():
    process = run_fvedge("doctor", "--json", "--backend", "cpu")
    assert process.returncode == 0, process.stdout
    return json.loads(process.stdout)


def test_doctor_json_keeps_published_keys(json_results):
    assert {tuple(result) for result in json_results} == {("topic", "state", "text", "fix")}
    assert {"machine", "cv2", "onnxruntime", "faiss", "camera", "GPU", "model"} < {row["topic"] for row in json_results}
    assert [status.value for status in Status] == ["ok", "absent", "fault"]


def test_doctor_reports_backend_of_each_stage(json_results):
    messages = {result["topic"]: result["text"] for result in json_results}
    for stage, backend in {"sobel": "opencv", "encoder": "onnxruntime", "shortlist": "faiss"}.items():
        assert messages[stage].startswith(backend)


@pytest.mark.parametrize("module", CONFLICTING_PACKAGES)
def test_doctor_reports_failed_import(module):
    process = run_fvedge("doctor", blocked_modules=(module,))
    assert (process.returncode, process.stderr) == (2, "")
    assert f"pip install {CONFLICTING_PACKAGES[module][0]}" in process.stdout


def test_doctor_reports_conflicting_packages(tmp_path):
    (tmp_path / "opencv_python-4.10.0.dist-info").mkdir()
    (tmp_path / "opencv_python-4.10.0.dist-info" / "METADATA").write_text("Name: opencv-python\nVersion: 4.10.0\n")
    process = run_fvedge("doctor", cwd=tmp_path, blocked_modules=("torch",))
    assert process.returncode == 2
    assert "pip uninstall -y opencv-python-headless opencv-python && pip install opencv-python\n" in process.stdout


def get_results(component):
    return [result for result in run_checks(backend="cpu") if result.component == component]


def test_doctor_reports_optimized_cpu_graph(json_results):
    assert [result["state"] for result in json_results if result["topic"] == "CPU graph"] == ["ok"]


def test_doctor_reports_invalid_cpu_graph(monkeypatch):
    monkeypatch.setattr(onnx_protobuf, "merge_weights", lambda *_: b"invalid graph")
    [result] = get_results("CPU graph")
    assert result.status is Status.ABSENT
    assert "failed validation" in result.message


def test_doctor_names_board_and_missing_camera_program(monkeypatch, tmp_path):
    (tmp_path / "model").write_text("Raspberry Pi 5 Model B Rev 1.0\0")
    monkeypatch.setattr(board, "MODEL_PATH", tmp_path / "model")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert next(run_checks()).message.startswith("Raspberry Pi 5 Model B Rev 1.0, ")
    assert get_results("camera")[-1].fix == "sudo apt install rpicam-apps"
