"""The fused graph: detection, extraction, candidate search and comparison."""

import numpy as np

from fvedge.runtime.accelerator import layout
from fvedge.runtime.extraction import MAP_SCALE
from fvedge.runtime.extraction.pad_features import PAD_FEATURE_COUNT
from fvedge.runtime.graphs import (
    Frame,
    GraphBuilder,
    OutlineTensors,
    Tensor,
    add_comparison,
    add_detection,
    add_extraction,
    concatenate_tensors,
    quantize_vein_map,
)
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE, Model
from fvedge.runtime.matching.matcher import CANDIDATE_COUNT
from fvedge.runtime.video.images import MAX_DOWNSCALED_PIXEL_COUNT

_USED_ROW_BONUS = 4  # added to a cosine, so that every used row ranks above every unused one


def create_fused_graph(model: Model) -> bytes:
    """Build the graph for `model`. One graph serves every frame size and every gallery.

    Its first input is the downscaled frame in row-major order. The second is the frame's height and width, followed
    by an outline vector, which replaces the detector's if its logit is positive. The resident tensors follow.

    Returns:
        The serialized ONNX model.
    """
    graph = GraphBuilder("fused_pipeline")
    pixels = graph.add_input("pixels", np.uint8, (MAX_DOWNSCALED_PIXEL_COUNT,))
    parameters = graph.add_input("parameters", np.float32, (2 + layout.OUTLINE_VECTOR_SIZE,))
    embeddings, used_flags, template_rows, vein_maps = (
        graph.add_input(tensor.name, tensor.dtype, (tensor.axis, *tensor.row_shape))
        for tensor in layout.RESIDENT_TENSORS
    )

    frame = Frame(pixels.cast(np.float32), parameters.take_slice(0), parameters.take_slice(1))
    given_vector = parameters.take_slice(2, count=layout.OUTLINE_VECTOR_SIZE)
    outline_vector = (given_vector.take_slice(0) > 0).select(
        given_vector, _encode_outline(*add_detection(frame, model))
    )
    features = add_extraction(frame, model, *_decode_outline(outline_vector))

    cosines = (embeddings @ features.embedding.reshape(EMBEDDING_SIZE, 1).cast(np.float16)).cast(np.float32)
    ranking = (cosines + used_flags * _USED_ROW_BONUS).reshape(1, -1)
    candidate_rows = graph.add_node("TopK", ranking, [CANDIDATE_COUNT], output_count=2).cast(np.int32).reshape(-1)
    references = vein_maps.apply_operator("Gather", template_rows.apply_operator("Gather", candidate_rows).reshape(-1))
    # Both operands are integers, which TF32 represents exactly.
    similarities = add_comparison(quantize_vein_map(features.vein_map), references.cast(np.float32)) / MAP_SCALE**2

    similarity_shape = CANDIDATE_COUNT, layout.MAX_TEMPLATES_PER_FINGER
    graph.add_output("embedding", features.embedding, np.float32, (1, EMBEDDING_SIZE))
    graph.add_output("vein_map", features.vein_map, np.float32, (1, *MAP_SHAPE))
    graph.add_output("outline", outline_vector, np.float32, (layout.OUTLINE_VECTOR_SIZE,))
    graph.add_output("candidate_rows", candidate_rows, np.int32, (CANDIDATE_COUNT,))
    graph.add_output("similarities", similarities.reshape(*similarity_shape), np.float32, similarity_shape)
    graph.add_output("pad_features", features.pad_features.reshape(-1), np.float32, (PAD_FEATURE_COUNT,))
    return graph.serialize_model()


def _encode_outline(finger_logit: Tensor, outline: OutlineTensors) -> Tensor:
    vertical, edges = outline.vertical.cast(np.float32), outline.edges.reshape(-1)
    return concatenate_tensors([finger_logit, vertical, outline.start, outline.end, edges])


def _decode_outline(vector: Tensor) -> tuple[Tensor, OutlineTensors]:
    finger_logit, vertical, start, end = map(vector.take_slice, range(4))
    edges = vector.take_slice(4, count=layout.OUTLINE_VECTOR_SIZE - 4).reshape(2, -1)
    return finger_logit, OutlineTensors(vertical > 0, edges, start, end)
