import pytest

from fvedge.runtime.errors import BackendError, ConfigurationError
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import find_gpu, registry, tensorrt_backend
from fvedge.runtime.inference.gpu import Gpu


def test_registry_keeps_published_names_and_preference_order():
    assert registry.CPU_NAMES == ("opencv", "onnxruntime", "faiss")
    assert registry.GPU_NAMES == ("opencv-cuda", "tensorrt", "onnxruntime-gpu", "cuda-bindings", "pycuda", "faiss-gpu")


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        (None, {}),
        ("auto", {}),
        ("cuda", {"sobel": "opencv-cuda", "encoder": "tensorrt", "shortlist": "faiss-gpu"}),
        ("PyCUDA, faiss", {"memory": "pycuda", "encoder": "tensorrt", "shortlist": "faiss"}),
    ],
)
def test_parse_request_assigns_stages(backend, expected):
    assert registry.parse_request(backend) == expected


@pytest.mark.parametrize(
    ("backend", "message"), [("tensorflow", "got 'tensorflow'"), ("cpu,tensorrt", "both run the encoder")]
)
def test_extractor_rejects_invalid_backend(bundled_model, backend, message):
    with pytest.raises(ConfigurationError, match=message):
        Extractor(bundled_model, backend)


@pytest.mark.skipif(bool(find_gpu()), reason="a GPU is present")
@pytest.mark.parametrize("background_build", [False, True])
@pytest.mark.parametrize("backend", ["cuda", *registry.GPU_NAMES])
def test_extractor_rejects_gpu_backend_without_gpu(bundled_model, backend, background_build):
    with pytest.raises(BackendError, match="cannot run, because there is no NVIDIA GPU"):
        Extractor(bundled_model, backend, background_build=background_build)


def test_tensorrt_rtx_on_turing_names_alternative(bundled_model, monkeypatch):
    monkeypatch.setattr(registry, "find_gpu", lambda: Gpu("RTX 2060", "7.5", 13))
    monkeypatch.setattr(tensorrt_backend, "find_module_name", lambda: "tensorrt_rtx")
    with pytest.raises(BackendError, match="Turing GPUs, which need `fvedge setup-gpu`"):
        Extractor(bundled_model, "tensorrt")
