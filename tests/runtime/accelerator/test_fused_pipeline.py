"""The fused graph and its host code. Cases without the `gpu` marker use ONNX Runtime's CPU provider."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from fake_tensorrt import FAKE_TENSORRT, HostMemory
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import Reason, Recognizer
from fvedge.runtime.accelerator import create_extractor, create_matcher, fused_backend, layout
from fvedge.runtime.enrollment import MAX_CAPTURES
from fvedge.runtime.errors import BackendError
from fvedge.runtime.extraction import Extractor, Outline, Template
from fvedge.runtime.inference import CPU_PROVIDER, registry, tensorrt_backend
from fvedge.runtime.inference.onnxruntime_gpu_backend import BoundSession
from fvedge.runtime.matching import Matcher, matcher

SCORE_TOLERANCE = 0.3


def mark_gpu_case(backend):
    reason = next(filter(None, map(registry.find_missing_dependency, backend.split(","))), None)
    marks = [pytest.mark.gpu, pytest.mark.skipif(bool(reason), reason=str(reason))]
    return pytest.param((backend, False), marks=marks, id=backend)


def emulate_gpu(patch, backend):
    """Make `backend` the only GPU backend, and run it on the CPU."""
    patch.setattr(
        registry, "find_missing_dependency", lambda name: None if name in (backend, *registry.CPU_NAMES) else "absent"
    )
    patch.setattr(registry, "CUDA_PROVIDER", CPU_PROVIDER)
    patch.setattr(registry, "open_memory", lambda name: HostMemory())
    patch.setattr(tensorrt_backend, "find_module_name", lambda: "tensorrt")
    patch.setattr(tensorrt_backend, "import_tensorrt", lambda: FAKE_TENSORRT)
    patch.setattr(tensorrt_backend, "_get_logger", SimpleNamespace)
    patch.setattr(tensorrt_backend, "build_engine", lambda onnx_model, *_: onnx_model)
    patch.setattr("fvedge.runtime.inference.engine_cache.get_engine_file_name", lambda onnx_model: "test.engine")
    patch.setattr("fvedge.runtime.inference.selector._BENCHMARK_ITERATIONS", 1)


@pytest.fixture(autouse=True)
def _isolate_engine_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "fused engines"))


@pytest.fixture(
    params=[
        pytest.param(("onnxruntime-gpu", True), id="emulated onnxruntime-gpu"),
        pytest.param(("tensorrt", True), id="emulated tensorrt"),
        *map(mark_gpu_case, ["tensorrt,cuda-bindings", "tensorrt,pycuda", "onnxruntime-gpu"]),
    ]
)
def backend(request, monkeypatch):
    name, is_emulated = request.param
    if is_emulated:
        emulate_gpu(monkeypatch, name)
    return name


@pytest.fixture
def emulated_backend(monkeypatch):
    emulate_gpu(monkeypatch, "onnxruntime-gpu")
    return "onnxruntime-gpu"


@pytest.fixture(scope="module")
def cpu_extractor(bundled_model):
    return Extractor(bundled_model, "cpu")


def create_random_templates(rng, count):
    embedding = rng.standard_normal(512) / 512**0.5
    return [Template(embedding.astype(np.float16), rng.integers(-25, 26, (32, 16, 8), np.int8)) for _ in range(count)]


def corrupt_output(patch, output_index, corrupt_values):
    run_graph = BoundSession.__call__

    def run_corrupted_graph(session, *inputs):
        outputs = run_graph(session, *inputs)
        outputs[output_index] = corrupt_values(outputs[output_index])
        return outputs

    patch.setattr(BoundSession, "__call__", run_corrupted_graph)


def test_template_capacity_equals_max_captures():
    assert layout.MAX_TEMPLATES_PER_FINGER == MAX_CAPTURES


def test_cpu_path_does_not_import_onnx():
    program = (
        "import sys, numpy; from fvedge.runtime import Recognizer; "
        "Recognizer(backend='cpu').identify(numpy.zeros((64, 64))); print('onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("request_text", "is_fused"),
    [(None, True), ("tensorrt,pycuda", True), ("cuda", False), ("tensorrt,faiss", False), ("onnxruntime", False)],
)
def test_stage_backend_request_disables_fusion(monkeypatch, request_text, is_fused):
    emulate_gpu(monkeypatch, "tensorrt")
    assert registry.is_fused_request(request_text) == is_fused


def test_decisions_match_cpu_without_running_its_stages(bundled_model, backend, monkeypatch):
    frames = [
        *(render_frame(seed) for seed in (1, 2, 3, None)),
        cv2.resize(render_frame(1), (333, 251)),
        render_frame(2).T,
        render_frame(1) // 16,
    ]
    with (
        Recognizer(model=bundled_model, backend="cpu") as cpu_recognizer,
        Recognizer(model=bundled_model, backend=backend) as recognizer,
    ):
        for name, seed in (("ada", 1), ("bob", 2)):
            cpu_recognizer.enroll(name, render_enrollment_frames(seed))
        recognizer.import_people(cpu_recognizer.gallery)
        expected_decisions = list(map(cpu_recognizer.identify, frames))
        monkeypatch.setattr(Extractor, "_compute_features", None)
        monkeypatch.setattr(Matcher, "_find_candidates", None)
        monkeypatch.setattr(Matcher, "_compare_references", None)
        with ThreadPoolExecutor(1) as pool:
            decisions = list(pool.map(recognizer.identify, frames))
        assert recognizer.backend == backend.split(",")[0]
    assert [decision.person for decision in decisions[:4]] == ["ada", "bob", None, None]
    for decision, expected in zip(decisions, expected_decisions, strict=True):
        assert (decision.reason, decision.person) == (expected.reason, expected.person)
        assert decision.score == pytest.approx(expected.score, abs=SCORE_TOLERANCE)


def test_resident_gallery_synchronizes_after_updates_and_resize(bundled_model, cpu_extractor, backend, monkeypatch):
    rng, frame = np.random.default_rng(0), render_frame(1)
    mated_templates = list(map(cpu_extractor.extract, render_enrollment_frames(1)))
    monkeypatch.setattr(Matcher, "update_calibration", lambda self: None)
    with closing(create_extractor(bundled_model, backend)) as extractor:
        matchers, keys = (create_matcher(extractor), Matcher()), []
        for added_count, removed_count in ((3, 0), (30, 12), (5, 5), (layout.CAPACITY_RANGES["fingers"][0], 1), (4, 9)):
            removed_keys = [keys.pop(index) for index in sorted(rng.permutation(len(keys))[:removed_count])[::-1]]
            added_keys = rng.integers(2**40, 2**50, added_count).tolist()
            added_templates = [
                mated_templates,
                *(create_random_templates(rng, rng.integers(1, 11)) for _ in added_keys),
            ]
            for each_matcher in matchers:
                for key in removed_keys:
                    each_matcher.remove_finger(key)
                for key, templates in zip(added_keys, added_templates, strict=False):
                    each_matcher.add_finger(key, str(key), templates)
            keys += added_keys[1:]
            probe = extractor.extract(frame)
            similarities = extractor.get_similarities(probe)
            assert len(similarities) == min(matcher.CANDIDATE_COUNT, len(keys) + 1)
            assert next(iter(similarities)) == added_keys[0]
            for key, values in similarities.items():
                references = np.array([template.vein_map for template in extractor.gallery.fingers[key]])
                assert values == pytest.approx(matcher.compute_similarities(probe.vein_map, references), abs=2e-3)
            assert [each_matcher.identify(probe).key for each_matcher in matchers] == [added_keys[0]] * 2
            for each_matcher in matchers:
                each_matcher.remove_finger(added_keys[0])
            assert matchers[0].identify(probe) == matchers[1].identify(probe)  # the search predates the removal


def test_removal_erases_device_rows(bundled_model, cpu_extractor, emulated_backend, monkeypatch):
    sessions, open_session = [], registry.BoundSession
    monkeypatch.setattr(registry, "BoundSession", lambda *args: sessions.append(open_session(*args)) or sessions[-1])
    with closing(create_extractor(bundled_model, emulated_backend)) as extractor:
        fused_matcher = create_matcher(extractor)
        fused_matcher.add_finger(1, "ada", [cpu_extractor.extract(render_frame(1))])
        tensors = [sessions[-1]._tensors[tensor.name] for tensor in (layout.EMBEDDINGS, layout.VEIN_MAPS)]
        extractor.extract(render_frame(2))
        assert all(tensor.numpy().any() for tensor in tensors)
        fused_matcher.remove_finger(1)
        extractor.extract(render_frame(2))
        assert not any(tensor.numpy().any() for tensor in tensors)


def test_given_outline_replaces_detection(bundled_model, cpu_extractor, emulated_backend):
    frame = render_frame(1)
    detected = cpu_extractor.locate_finger(frame)
    outline = Outline(detected.vertical, detected.edges * [1, 1, 0, 0] + [0.05, 0, 0, 0], 0.2, 0.9)
    with closing(create_extractor(bundled_model, emulated_backend)) as extractor:
        vein_map, expected = (
            current_extractor.extract(frame, outline).vein_map / 1024
            for current_extractor in (extractor, cpu_extractor)
        )
    assert np.linalg.norm(vein_map - expected) < 0.05


@pytest.mark.parametrize(
    ("output_index", "corrupt_values"),
    [
        (1, lambda vein_map: vein_map[:, ::-1]),
        (2, lambda outline: outline * np.nan),
        (3, lambda rows: rows[::-1]),
        (4, lambda similarities: similarities + 0.03 * (similarities == similarities[2, 0])),
        (5, lambda pad_features: pad_features - [0, 0, 0.1, 0, 0]),
    ],
    ids=["vein map", "outline", "candidate order", "one similarity", "PAD features"],
)
def test_identify_raises_after_backend_validation_failure(
    bundled_model, emulated_backend, monkeypatch, output_index, corrupt_values
):
    corrupt_output(monkeypatch, output_index, corrupt_values)
    with Recognizer(model=bundled_model, backend=emulated_backend, background_build=True) as recognizer:
        recognizer.extractor.pipeline.primary_stage.wait_for_selection()
        with pytest.raises(BackendError, match="cannot run"):
            recognizer.identify(render_frame(1))


def test_automatic_selection_keeps_cpu_if_writes_are_lost(bundled_model, emulated_backend, monkeypatch, caplog):
    monkeypatch.setattr(BoundSession, "write_rows", lambda *_: None)
    with Recognizer(model=bundled_model) as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1))
        assert (recognizer.backend, recognizer.identify(render_frame(1)).person) == ("onnxruntime", "ada")
    assert "onnxruntime-gpu is not used" in caplog.text


def test_restarted_backend_reloads_gallery(bundled_model, emulated_backend):
    with Recognizer(model=bundled_model, backend=emulated_backend) as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1))
        with pytest.MonkeyPatch.context() as patch:
            corrupt_output(patch, 0, lambda _: 1 / 0)
            assert recognizer.identify(render_frame(1)).reason is Reason.FAULT
            recognizer.extractor.pipeline.primary_stage.wait_for_selection()
            assert (recognizer.backend, recognizer.identify(render_frame(1)).person) == ("onnxruntime", "ada")
        recognizer.extractor.pipeline.primary_stage._run_selection(raise_on_failure=True)
        assert (recognizer.backend, recognizer.identify(render_frame(1)).person) == (emulated_backend, "ada")


def test_capacity_overflow_falls_back_to_cpu(bundled_model, emulated_backend, monkeypatch):
    with Recognizer(model=bundled_model, backend=emulated_backend) as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1))
        monkeypatch.setitem(fused_backend.MAX_CAPACITIES, layout.TEMPLATE_AXIS, 2)
        monkeypatch.setattr(BoundSession, "__call__", None)
        assert recognizer.identify(render_frame(1)).person == "ada"
