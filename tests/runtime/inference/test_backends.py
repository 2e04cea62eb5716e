"""The contract of every backend. GPU cases are skipped, with the missing dependency as the reason."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import pytest
from helpers import render_frame

from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import Session, compute_relative_errors, engine_cache, find_gpu, registry
from fvedge.runtime.inference.gpu import Buffer
from fvedge.runtime.matching import Matcher, compare_templates
from fvedge.runtime.matching.candidate_index import CandidateIndex
from fvedge.runtime.sobel import enhance


def mark_gpu_case(backend, required_names=None):
    required_names = required_names or registry.parse_request(backend).values()
    reason = next(filter(None, map(registry.find_missing_dependency, required_names)), None)
    return pytest.param(backend, marks=[pytest.mark.gpu, pytest.mark.skipif(bool(reason), reason=str(reason))])


GPU_ENCODERS = list(map(mark_gpu_case, ["tensorrt,cuda-bindings", "tensorrt,pycuda", "onnxruntime-gpu"]))
MEMORY_LIBRARIES = [mark_gpu_case(name, [name]) for name in registry.MEMORY_LIBRARIES]
SEARCH_BACKENDS = ["faiss", mark_gpu_case("faiss-gpu")]


@pytest.fixture(scope="module")
def get_extractor(bundled_model):
    """A function that returns one shared extractor for each backend option."""
    with ExitStack() as resources:
        yield cache(lambda backend: resources.enter_context(closing(Extractor(bundled_model, backend))))


@pytest.mark.parametrize("backend", ["opencv", mark_gpu_case("opencv-cuda")])
def test_sobel_is_bit_exact(get_extractor, backend):
    sobel = get_extractor(backend).pipeline.sobel
    assert sobel.name == backend
    for level_count in (30, 256):
        roi = np.random.default_rng(level_count).integers(0, level_count, (64, 128), np.uint8)
        assert np.array_equal(sobel(roi), enhance(roi))


@pytest.mark.parametrize("backend", ["onnxruntime", *GPU_ENCODERS])
def test_encoder_matches_standard_graph_across_calls(bundled_model, get_extractor, backend):
    encoder, standard_graph = get_extractor(backend).pipeline.encoder, Session(bundled_model.data)
    assert encoder.name == backend.split(",")[0]
    inputs = [np.roll(bundled_model.test_vector.input_tensor, 9 * index, axis=3) for index in range(4)]
    outputs = [encoder(input_tensor) for input_tensor in inputs]  # a reused output buffer would be overwritten here
    for input_tensor, output in zip(inputs, outputs, strict=True):
        assert (compute_relative_errors(output, standard_graph(input_tensor)) <= bundled_model.tolerance).all()


@pytest.mark.parametrize("backend", ["cpu", *GPU_ENCODERS, mark_gpu_case("faiss-gpu"), mark_gpu_case("cuda")])
def test_backend_reproduces_cpu_scores(get_extractor, backend):
    cpu_extractor, extractor = get_extractor("cpu"), get_extractor(backend)
    matcher = Matcher(extractor.get_search_backend())
    references = [cpu_extractor.extract(render_frame(seed, 0)) for seed in range(6)]
    for key, reference in enumerate(references):
        matcher.add_finger(key, str(key), [reference])
    for key in range(len(references)):
        frame = render_frame(key, 1)
        probe = extractor.extract(frame)
        expected_scores = compare_templates(cpu_extractor.extract(frame), references)
        assert matcher.identify(probe).key == key
        assert compare_templates(probe, references) == pytest.approx(expected_scores, abs=0.1)


@pytest.mark.parametrize("backend", ["onnxruntime", *GPU_ENCODERS])
def test_encoder_runs_on_another_thread(bundled_model, get_extractor, backend):
    encoder, input_tensor = get_extractor(backend).pipeline.encoder, bundled_model.test_vector.input_tensor
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(encoder, input_tensor).result()
    assert max(compute_relative_errors(outputs, encoder(input_tensor))) < 1e-3


@pytest.mark.parametrize("backend", GPU_ENCODERS)
def test_extractor_works_during_background_build(bundled_model, backend):
    with closing(Extractor(bundled_model, backend, background_build=True)) as extractor:
        cpu_template = extractor.extract(render_frame(0, 0))
        extractor.pipeline.encoder.wait_for_selection()
        gpu_template = extractor.extract(render_frame(0, 0))
        assert extractor.backend == backend.split(",")[0]
    expected_score = compare_templates(cpu_template, [cpu_template])
    assert compare_templates(gpu_template, [cpu_template]) == pytest.approx(expected_score, abs=0.1)


@pytest.mark.parametrize("backend", GPU_ENCODERS)
def test_encoder_coexists_with_pytorch(bundled_model, get_extractor, backend):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA support")
    ones = torch.ones(100, device="cuda")
    assert (bundled_model.compute_errors(get_extractor(backend).pipeline.encoder) <= bundled_model.tolerance).all()
    assert (ones + ones).sum().item() == 200


@pytest.mark.parametrize("backend", [mark_gpu_case("tensorrt")])
def test_engine_cache_rebuilds_only_corrupt_engine(bundled_model, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = engine_cache.save_engine(bundled_model.data, b"corrupt" * 100, tmp_path)
    Extractor(bundled_model, backend, tmp_path).close()
    rebuilt = path.stat()
    assert rebuilt.st_size > 1e5
    with closing(Extractor(bundled_model, backend, tmp_path)) as extractor:
        assert extractor.backend == "tensorrt"
    assert path.stat().st_mtime_ns == rebuilt.st_mtime_ns


@pytest.mark.parametrize("name", MEMORY_LIBRARIES)
def test_captured_graph_copies_new_input(name):
    with closing(registry.open_memory(name)) as memory, memory.activate_context():
        source = memory.allocate_buffer((2, 64))
        target = Buffer(memory.allocate_buffer((2, 64)).host_array, source.device_address)

        def enqueue_round_trip():
            memory.copy_to_device(source)
            memory.copy_to_host(target)

        launch_graph = memory.capture_graph(enqueue_round_trip)
        for value in (1.5, -3):
            source.host_array[...] = value
            launch_graph()
            memory.synchronize_stream()
            assert (target.host_array == value).all()


@pytest.mark.parametrize("name", MEMORY_LIBRARIES)
def test_device_memory_restores_application_context(name):
    pycuda = pytest.importorskip("pycuda.driver")

    def get_current_context():
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    assert find_gpu()
    pycuda.init()
    application_context = pycuda.Device(0).make_context()  # equivalent to importing pycuda.autoinit
    try:
        expected_context = get_current_context()
        with closing(registry.open_memory(name)) as memory, memory.activate_context():
            memory.allocate_buffer((4,))
            assert get_current_context() != expected_context
        assert get_current_context() == expected_context
    finally:
        application_context.pop()
        application_context.detach()


@pytest.mark.parametrize("backend", SEARCH_BACKENDS)
def test_candidate_index_tracks_random_updates(get_extractor, backend):
    rng, index, embeddings = np.random.default_rng(0), CandidateIndex(get_extractor(backend).get_search_backend()), {}
    assert index.find_nearest_keys(np.ones(512), 8) == []
    for key in rng.integers(2**40, 2**40 + 60, 600).tolist():
        if key in embeddings:
            index.remove_embedding(key)
            del embeddings[key]
        else:
            embeddings[key] = rng.standard_normal(512) / 512**0.5
            index.add_embedding(key, embeddings[key])
        if embeddings and rng.random() < 0.1:
            expected_key = int(rng.choice(list(embeddings)))
            keys = index.find_nearest_keys(embeddings[expected_key], 100)
            assert keys[0] == expected_key
            assert sorted(keys) == sorted(embeddings)


@pytest.mark.parametrize("backend", SEARCH_BACKENDS)
def test_candidate_index_matches_float_ranking(get_extractor, backend):
    embeddings = np.random.default_rng(0).standard_normal((3000, 512)) / 512**0.5
    index = CandidateIndex(get_extractor(backend).get_search_backend())
    for key, embedding in enumerate(embeddings):
        index.add_embedding(key, embedding)
    for probe in embeddings[::100]:
        cosines = embeddings @ probe
        assert cosines[index.find_nearest_keys(probe, 8)] == pytest.approx(np.sort(cosines)[:-9:-1], abs=0.005)
