import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from helpers import render_enrollment_frames, render_frame, run_fvedge

from fvedge.evaluation.benchmark import BASELINE_INPUT_SHAPE, create_baseline_network, run_benchmark
from fvedge.evaluation.benchmark.baselines import create_baseline_onnx_model
from fvedge.evaluation.benchmark.presentation import measure_presentations
from fvedge.evaluation.benchmark.timing import LatencyPercentiles
from fvedge.runtime import Recognizer
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.inference import Session

# The published names of `fvedge bench --json`, as of version 0.1.0.
ROW_NAMES = ["fvedge", "our model, stock stack", "stock stack", "the paper's way"]
STAGE_NAMES = ["find", "crop", "sobel", "encoder", "shortlist", "decide"]
REPORT_KEYS = [
    "machine",
    "model",
    "backends",
    "fingers",
    "tries",
    "probes",
    "accepted",
    "rows",
    "core_share",
    "start_seconds",
    "peak_megabytes",
]


@pytest.fixture(scope="module")
def report():
    return run_benchmark(finger_count=50, attempt_count=4, backend="cpu")


def test_benchmark_measures_every_case(report):
    assert [result.name for result in report.results] == ROW_NAMES
    assert 0 < report.accepted_count <= report.probe_count / 2
    assert "synthetic 640x480 frames against 50 fingers" in str(report)


def test_benchmark_json_keeps_published_keys(report):
    document = report.to_json()
    fvedge_row, baseline_row, *_ = document["rows"]
    assert list(document) == [*REPORT_KEYS, "watch"]
    assert 0 < document["watch"]["p50_ms"] <= document["watch"]["p99_ms"]
    assert document["backends"] == {"sobel": "opencv", "encoder": "onnxruntime", "shortlist": "faiss"}
    assert list(fvedge_row) == ["name", "runs_on", "whole", "stages"]
    assert list(fvedge_row["whole"]) == ["p50_ms", "p99_ms"]
    assert list(fvedge_row["stages"]) == STAGE_NAMES
    assert list(baseline_row["stages"]) == STAGE_NAMES[1:]


def test_bench_command_needs_no_pytorch_or_user_gallery(tmp_path, monkeypatch):
    monkeypatch.setenv("FVEDGE_HOME", str(tmp_path))
    arguments = ["bench", "--fingers", 8, "--tries", 2, "--backend", "cpu", "--json"]
    process = run_fvedge(*arguments, blocked_modules=("torch",), check=True)
    assert [row["name"] for row in json.loads(process.stdout)["rows"]] == ROW_NAMES[:3]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("durations_s", "expected"),
    [([0.001, 0.005, 0.002, 0.006], "mated 1.000 ms, non-mated 5.000 ms."), ([0.001], "mated 1.000 ms.")],
)
def test_report_separates_mated_and_non_mated_latency(report, durations_s, expected):
    results = [replace(report.results[0], durations_s=durations_s)]
    assert f"fvedge p50 by probe: {expected}" in str(replace(report, results=results))


def write_dataset(directory, finger_count):
    for seed in range(finger_count):
        (directory / str(seed)).mkdir(parents=True)
        for index in range(2):
            frame = cv2.resize(render_frame(seed, index), (320, 240), interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(directory / str(seed) / f"{index}.png"), frame)


def test_bench_command_uses_dataset_frames(tmp_path):
    write_dataset(tmp_path / "captures", finger_count=24)
    arguments = ["bench", "--fingers", 8, "--tries", 2, "--backend", "cpu", "--frames", tmp_path / "captures"]
    process = run_fvedge(*arguments, blocked_modules=("torch",), check=True)
    assert "320x240 frames from dataset captures" in process.stdout
    assert "through watch" in process.stdout


def test_benchmark_rejects_dataset_with_too_few_fingers(tmp_path):
    write_dataset(tmp_path, finger_count=2)
    with pytest.raises(InvalidInputError, match="requires 16"):
        run_benchmark(8, 2, backend="cpu", frames_directory=tmp_path)


@pytest.mark.parametrize(("finger_seed", "expected"), [(1, "granted"), (2, "denied")])
def test_repeated_presentations_avoid_lockout_and_replay_detection(tmp_path, finger_seed, expected):
    with Recognizer(tmp_path, backend="cpu") as recognizer:
        recognizer.enroll("person 0", render_enrollment_frames(1))
        measure_presentations(recognizer, [render_frame(finger_seed)], presentation_count=7)
        events = list(recognizer.gallery.log.events(8))
    assert [event.event for event in events] == [expected] * 8
    assert len({event.reason for event in events}) == 1


def test_onnx_baseline_has_pytorch_kernel_shapes():
    initializers = onnx.load_from_string(create_baseline_onnx_model()).graph.initializer
    onnx_shapes = [tuple(tensor.dims) for tensor in initializers if len(tensor.dims) > 1]
    pytorch_shapes = [tuple(weights.shape) for weights in create_baseline_network().parameters() if weights.ndim > 1]
    assert sorted(onnx_shapes) == sorted(pytorch_shapes)


def test_onnx_baseline_output_has_normal_magnitude():
    (embedding,) = Session(create_baseline_onnx_model())(np.full((1, 1, *BASELINE_INPUT_SHAPE), 128, np.float32))
    assert 1e-3 < abs(embedding).mean() < 1e3


def test_latency_percentiles_use_nearest_rank():
    latency = LatencyPercentiles.from_samples([duration_ms / 1000 for duration_ms in range(200, 0, -1)])
    assert (latency.p50_ms, latency.p99_ms) == pytest.approx((100, 198))
