"""The export bundle, against the OpenCV path. These tests also run in the base install."""

import hashlib
import json
import math
import os
import subprocess
import sys
from contextlib import closing
from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from helpers import REPOSITORY_ROOT, invoke_fvedge, render_frame, run_fvedge

from fvedge.export import bundle, export_model
from fvedge.export.bundle import MAX_SCORE_ERROR, BundleSessions
from fvedge.export.bundle_graphs import GATES, create_comparator_graph
from fvedge.runtime.errors import ConflictError, InvalidInputError, ModelError, UnusableFrameError
from fvedge.runtime.extraction import MAP_SCALE, Extractor, Stage, Template, estimate_pose, trace_stages
from fvedge.runtime.extraction.pad import MAX_PRINT_SCORE, PRINT_WEIGHTS
from fvedge.runtime.inference import BUNDLED_MODEL, MAP_SHAPE, NOT_DEPLOYABLE_KEY, Model, Session, tensorrt_backend
from fvedge.runtime.matching import compare_templates
from fvedge.runtime.video import is_image_file, read_image
from fvedge.simulator import Finger, Sensor

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "bundle"
GRAPH_NAMES = ("extractor.onnx", "comparator.onnx", "verifier.onnx")
OPTIONAL_MODULES = ("torch", "timm", "onnxscript", "safetensors", "tensorrt", "tensorrt_rtx")
REAL_DATASETS = (
    *("bright-field", "mmcbnu", "poses", "sdumla", "two-sensors", "usm-raw"),
    *("usm-roi", "usm-sessions", "usm2-finger", "usm2-raw", "vera-bf"),
)


@pytest.fixture(scope="module")
def model():
    return Model.load()


@pytest.fixture(scope="module")
def bundle_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    process = run_fvedge("export", blocked_modules=OPTIONAL_MODULES, cwd=directory)
    assert process.returncode == 0, process.stderr
    assert "No engine was built, because TensorRT is not installed" in process.stdout
    return directory / "exported"


@pytest.fixture(scope="module")
def sessions(model):
    return BundleSessions(model, (480, 640))


@pytest.fixture(scope="module")
def accepted_pair(sessions):
    """A probe template and a reference template that the verifier accepts."""
    templates = [sessions.extract_features(render_frame(1, seed))["template"] for seed in range(3)]
    return next(pair for pair in permutations(templates, 2) if sessions.verify_probe(pair[0], pair[1:])[0] == 1)


@pytest.fixture(scope="module", params=["python", "c++"])
def run_example(request, bundle_directory, tmp_path_factory):
    if request.param == "python":
        code = "import runpy, sys; sys.modules.update(fvedge=None, cv2=None, onnx=None); del sys.argv[0]; "
        command = [sys.executable, "-c", code + "runpy.run_path(sys.argv[0], run_name='__main__')"]
        command.append(EXAMPLE_DIRECTORY / "verify.py")
    else:
        if not (prefix := os.environ.get("ONNXRUNTIME_PREFIX")):
            pytest.skip("ONNXRUNTIME_PREFIX does not name an installation of ONNX Runtime's C++ library")
        command = [tmp_path_factory.mktemp("build") / "verify"]
        include_directory = next(Path(prefix, "include").rglob("onnxruntime_cxx_api.h")).parent
        options = ["-std=c++17", "-Wall", "-Werror", "-isystem", include_directory, f"-Wl,-rpath,{prefix}/lib"]
        sources = [EXAMPLE_DIRECTORY / "verify.cpp", f"-L{prefix}/lib", "-lonnxruntime"]
        subprocess.run(["g++", *options, *sources, "-o", command[0]], check=True)

    def run_program(*frame_names):
        paths = [bundle_directory / "test_vectors" / f"{name}.pgm" for name in frame_names]
        return subprocess.run([*command, bundle_directory, *paths], capture_output=True, text=True)

    return run_program


def read_expected_results(bundle_directory):
    return json.loads((bundle_directory / "test_vectors" / "expected.json").read_text())


def test_default_export_copies_bundled_model(bundle_directory):
    assert (bundle_directory / "model.onnx").read_bytes() == BUNDLED_MODEL.read_bytes()


def test_manifest_has_digest_of_every_file(bundle_directory):
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    paths = [path for path in bundle_directory.rglob("*.*") if path.name != "manifest.json"]
    digests = {str(path.relative_to(bundle_directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    assert manifest["sha256"] == digests
    assert manifest["graphs"]["extractor.onnx"]["inputs"]["frame"]["shape"] == [1, 1, 480, 640]


@pytest.mark.parametrize("name", GRAPH_NAMES)
def test_graph_has_only_standard_operators(bundle_directory, name):
    graph_model = onnx.load(bundle_directory / name)
    onnx.checker.check_model(graph_model, full_check=True)
    assert [(entry.domain, entry.version) for entry in graph_model.opset_import] == [("", 18)]


@pytest.mark.skipif(not tensorrt_backend.is_rtx(), reason="only TensorRT for RTX builds an engine without a GPU")
@pytest.mark.parametrize("name", GRAPH_NAMES)
def test_tensorrt_builds_graph(bundle_directory, name):
    assert tensorrt_backend.build_engine((bundle_directory / name).read_bytes(), dimension_ranges={"N": (1, 3, 10)})


def test_test_vectors_match_extractor(bundle_directory, sessions):
    for entry in read_expected_results(bundle_directory)["frames"]:
        stem = bundle_directory / "test_vectors" / entry["name"]
        outputs = sessions.extract_features(read_image(f"{stem}.pgm"))
        assert outputs["status"].item() == entry["status"] == (entry["name"] == "empty")
        for name in ("embedding", "template"):
            assert np.array_equal(np.fromfile(f"{stem}.{name}.bin", "<f4"), outputs[name].ravel())


def test_comparator_matches_compare_templates():
    maps = np.random.default_rng(0).integers(-40, 40, (3, *MAP_SHAPE), np.int8)
    maps = np.array([*maps, np.roll(maps[0], (8, -7), (0, 1)), np.roll(maps[0], (-3, 2), (0, 1)), 0 * maps[0]])
    templates, float_maps = [Template(np.zeros(1), vein_map) for vein_map in maps], maps / np.float32(MAP_SCALE)
    (scores,) = Session(create_comparator_graph())(float_maps[:1], float_maps)
    assert scores == pytest.approx(compare_templates(templates[0], templates), abs=1e-3)


@pytest.mark.parametrize(
    "sensor",
    [
        Sensor(size=(961, 1283), pose_variation=1),
        Sensor(size=(100, 300), height=0.9, vertical=True),
        Sensor(size=(250, 665), length=4.5, height=1.7, start=-0.8, occlusion=0.1),
    ],
    ids=["odd size, halved twice", "vertical crop", "masked margins"],
)
def test_bundle_scores_match_opencv_path(model, sensor):
    frames = [sensor.capture(Finger(1 + seed // 2), seed) for seed in range(4)]
    deviation = BundleSessions(model, frames[0].shape).measure_deviation(frames)
    assert (deviation.acquired_count, deviation.disputed_count) == (4, 0)
    assert deviation.is_within_tolerance()


@pytest.mark.parametrize(
    "create_frame",
    [
        lambda: render_frame(None),
        lambda: np.zeros((480, 640), np.uint8),
        lambda: np.full((480, 640), 255, np.uint8),
        lambda: np.random.default_rng(0).integers(0, 256, (480, 640), np.uint8),
        lambda: Sensor(vein_contrast=0, skin_contrast=0).capture(Finger(1), 0),
    ],
    ids=["empty", "black", "white", "noise", "no veins"],
)
def test_rejected_frame_has_status_and_matches_nothing(model, sessions, accepted_pair, create_frame):
    frame = create_frame()
    with closing(Extractor(model, "cpu")) as extractor, pytest.raises(UnusableFrameError) as error:
        extractor.extract(frame)
    outputs = sessions.extract_features(frame)
    assert outputs["status"].item() > 0
    assert error.value.reason.value in (GATES[outputs["status"].item() - 1].reason.value, "too_dark", "too_bright")
    assert not outputs["embedding"].any()
    assert sessions.compare_pairs([outputs])[0].item() < 0
    probe, reference = accepted_pair
    assert sessions.verify_probe(probe, [reference, outputs["template"]])[0] == 0
    assert sessions.verify_probe(outputs["template"], [reference])[0] == 0


@pytest.mark.parametrize("seed", range(3))
def test_measurements_match_opencv_path(model, sessions, seed):
    frame = Sensor(pose_variation=1.5).capture(Finger(1), seed)
    with closing(Extractor(model, "cpu")) as extractor, trace_stages() as trace:
        probe = extractor.create_probe(frame)
    length, width, tilt = estimate_pose(probe.outline, probe.frame.shape)
    feature_energy = np.square(trace.results[Stage.ENCODING][1]).sum()
    measurements = dict(
        zip((gate.name for gate in GATES), sessions.extract_features(frame)["measurements"][0], strict=True)
    )
    assert measurements["finger_width"] == pytest.approx(width, rel=1e-3)
    assert measurements["finger_length"] == pytest.approx(length / width, rel=1e-3)
    assert math.acos(measurements["tilt_cosine"]) == pytest.approx(abs(tilt), abs=2e-3)
    assert measurements["feature_energy"] == pytest.approx(feature_energy, abs=0.01)


def test_verifier_discounts_sensor_pattern(model, sessions):
    pattern = cv2.resize(np.random.default_rng(0).uniform(0.85, 1, (80, 107)), (640, 480))
    frames = [(render_frame(1, seed) * pattern).astype(np.uint8) for seed in (0, 1)]
    scores, verifier_outputs = sessions.compare_pairs(list(map(sessions.extract_features, frames)))
    assert verifier_outputs[0, 1, 1] < scores[0, 1] - 2 * MAX_SCORE_ERROR
    assert sessions.measure_deviation(frames).is_within_tolerance()


def test_verifier_rejects_print_features(sessions, accepted_pair):
    probe, reference = accepted_pair[0].copy(), accepted_pair[1]
    probe[0, math.prod(MAP_SHAPE) :][: len(PRINT_WEIGHTS)] += 0.5 * PRINT_WEIGHTS
    accepted, score, print_score = sessions.verify_probe(probe, [reference])
    assert (accepted, score > 3, print_score > MAX_PRINT_SCORE) == (0, True, True)


@pytest.mark.real
@pytest.mark.parametrize("dataset", REAL_DATASETS)
def test_bundle_scores_match_opencv_path_on_real_frames(model, real_data, dataset):
    frames = [read_image(path) for path in sorted(filter(is_image_file, (real_data / dataset).rglob("*")))[:60]]
    frames = [cv2.resize(frame, frames[0].shape[::-1]) for frame in frames]  # some crops differ in size
    deviation = BundleSessions(model, frames[0].shape).measure_deviation(frames)
    print(dataset, deviation)
    assert deviation.acquired_count > 0
    assert deviation.is_within_tolerance()


@pytest.mark.parametrize(("probe_index", "reference_indices", "exit_code"), [(2, [1], 0), (3, [1, 2, 1, 2, 1, 2], 1)])
def test_example_reproduces_test_vectors(bundle_directory, run_example, probe_index, reference_indices, exit_code):
    expected = read_expected_results(bundle_directory)
    process = run_example(*(expected["frames"][index]["name"] for index in (probe_index, *reference_indices)))
    assert process.returncode == exit_code, process.stderr
    best_score = max(expected["verifier_scores"][probe_index][index] for index in reference_indices)
    expected_score = best_score - math.log10(max(len(reference_indices) / 3, 1))
    assert float(process.stdout.split(" score=")[1]) == pytest.approx(expected_score, abs=0.1)


def test_example_rejects_empty_sensor(run_example):
    process = run_example("empty", "empty")
    assert process.returncode == 1
    assert process.stdout.startswith("reject status=1")


def test_example_reports_missing_frame(run_example):
    process = run_example("missing", "empty")
    assert (process.returncode, process.stdout) == (2, "")
    assert "missing.pgm" in process.stderr


def test_export_writes_nothing_if_bundle_deviates(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "compare_templates", lambda *arguments: compare_templates(*arguments) + 1)
    with pytest.raises(ModelError, match="bundle's scores differ"):
        export_model(None, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_non_deployable_model_gets_no_bundle(tmp_path, monkeypatch, model):
    monkeypatch.setattr(tensorrt_backend, "find_module_name", lambda: None)
    source = onnx.load_from_string(model.data)
    onnx.helper.set_model_props(source, model.metadata | {NOT_DEPLOYABLE_KEY: "1"})
    onnx.save(source, tmp_path / "source.onnx")
    (tmp_path / "manifest.json").write_text('{"fvedge_bundle_format": 1}')
    assert export_model(tmp_path / "source.onnx", tmp_path).bundle == []
    assert not (tmp_path / "manifest.json").exists()


def test_export_keeps_unrelated_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ConflictError, match="not part of a bundle"):
        export_model(None, tmp_path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("frame_size", "expected_message"), [("640", "WIDTHxHEIGHT"), ("0x480", "0x480"), ("99999x99999", "99999x99999")]
)
def test_export_rejects_invalid_frame_size(tmp_path, frame_size, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        invoke_fvedge("export", "--frame-size", frame_size, "--out", tmp_path)
