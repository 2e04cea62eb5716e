"""What an integrator would otherwise deploy: an OpenCV resize, Sobel, a network, and a flat FAISS search."""

import importlib.util
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fvedge.evaluation.benchmark.timing import Contender, Stopwatch
from fvedge.runtime.extraction import ROI_SHAPE
from fvedge.runtime.inference import (
    EMBEDDING_SIZE,
    InferencePipeline,
    Model,
    create_flat_index,
    onnx_protobuf,
    onnxruntime_backend,
    registry,
    tensorrt_backend,
)
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array

STOCK_SHAPE = (224, 224)
STOCK_GRAPH = Path(__file__).parent / "assets" / "mobilenet_v3_large.graph"  # benchmarks/stock_graph.py writes it
WEIGHT_SHAPES_KEY = "weight_shapes"

Encoder = Callable[[Array], list[Array]]


def stock_network() -> Any:
    """MobileNetV3-Large in PyTorch, from one grey plane to the embedding. Its weights do not change its speed."""
    import timm

    return timm.create_model("mobilenetv3_large_100", in_chans=1, num_classes=EMBEDDING_SIZE).eval()


def stock_onnx() -> bytes:
    """The same network in ONNX, with random weights, made without PyTorch."""
    graph, random = STOCK_GRAPH.read_bytes(), np.random.default_rng(0)
    weights = {
        name: random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:] or 100))
        for name, shape in json.loads(onnx_protobuf.metadata(graph)[WEIGHT_SHAPES_KEY]).items()
    }
    return onnx_protobuf.add_initializers(graph, weights)


def baselines(model: Model, chain: InferencePipeline, fingers: int, held: ExitStack) -> Iterator[Contender]:
    """The baselines, on the device and the library that fvedge's encoder has in `chain`."""
    backend = chain.encoder.name
    on_gpu = backend != registry.ON_CPU["encoder"]
    embeddings = np.random.default_rng(0).standard_normal((fingers, EMBEDDING_SIZE), np.float32)
    index = create_flat_index(embeddings, on_gpu=chain.shortlist.name != registry.ON_CPU["shortlist"])

    def plain(graph: bytes) -> Encoder:
        if backend == "tensorrt":
            engine = tensorrt_backend.Engine(
                tensorrt_backend.build(graph), registry.open_memory(chain.memory), graph=False
            )
            held.callback(engine.close)
            return engine
        session = onnxruntime_backend.Session(
            graph, onnxruntime_backend.CUDA_PROVIDER if on_gpu else onnxruntime_backend.CPU_PROVIDER
        )
        return lambda planes: session(planes=planes)

    yield _contender("our model, stock stack", backend, plain(model.data), index, ROI_SHAPE)
    yield _contender("stock stack", backend, plain(stock_onnx()), index, STOCK_SHAPE)
    if encoder := _in_pytorch("cuda" if on_gpu else "cpu"):
        yield _contender("the paper's way", f"pytorch-{'cuda' if on_gpu else 'cpu'}", encoder, index, STOCK_SHAPE)


def _in_pytorch(device: str) -> Encoder | None:
    if not all(map(importlib.util.find_spec, ("torch", "timm"))):
        return None
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None
    network = stock_network()
    with torch.no_grad():  # with untrained statistics the activations would fade into denormals, which are slow
        for module in network.modules():
            module.momentum = 1.0
        network.train()(255 * torch.rand(2, 1, *STOCK_SHAPE))
    network = network.eval().to(device)

    @torch.inference_mode()
    def encode(planes: Array) -> list[Array]:
        return [network(torch.from_numpy(planes).to(device)).cpu().numpy()]

    return encode


def _contender(name: str, runs_on: str, encoder: Encoder, index: Any, shape: tuple[int, int]) -> Contender:
    watch = Stopwatch()
    resize, sobel = watch.wrap("crop", cv2.resize), watch.wrap("sobel", enhance)
    encode, search = watch.wrap("encoder", encoder), watch.wrap("shortlist", index.search)
    planes = slice(0 if shape == ROI_SHAPE else 1, 2)  # the paper's network reads only I + Ig

    def identify(frame: Array) -> int:
        embedding = encode(sobel(resize(frame, shape[::-1]))[None, planes])[0]
        return int(search(embedding, 1)[1][0, 0])

    return Contender(name, runs_on, identify, watch)
