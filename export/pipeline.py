"""`fvedge export`: the model, the bundle and a TensorRT engine. Files are written only after all validation."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fvedge.export.bundle import FORMAT_FIELD, MANIFEST_FILE_NAME, create_bundle
from fvedge.export.conversion import convert_model
from fvedge.runtime.accelerator import create_fused_stage
from fvedge.runtime.enrollment import describe_deployment_failure
from fvedge.runtime.errors import BackendError, ConflictError, InvalidInputError, ModelError, require_extra
from fvedge.runtime.inference import (
    BUNDLED_MODEL,
    FP32_TOLERANCE,
    MODEL_FILE_NAME,
    TOLERANCES,
    FusedStage,
    GraphSpec,
    Model,
    Session,
    describe_error,
    engine_cache,
    registry,
    tensorrt_backend,
)
from fvedge.runtime.utils.files import write_atomically
from fvedge.runtime.video import convert_to_gray

DEFAULT_FRAME_SIZE = (640, 480)


@dataclass
class ExportResult:
    """The files that an export wrote.

    Attributes:
        model: Path of `model.onnx`.
        engine: Path of the TensorRT engine, or None if none was built.
        report: One line for each validation step.
        bundle: Paths of the bundle's files. Empty for a model that must not control access.
    """

    model: Path
    engine: Path | None = None
    report: list[str] = field(default_factory=list)
    bundle: list[Path] = field(default_factory=list)


def export_model(
    source: str | os.PathLike[str] | None,
    out: Path,
    precision: str | None = None,
    frames: Path | None = None,
    *,
    force: bool = False,
    frame_size: tuple[int, int] = DEFAULT_FRAME_SIZE,
) -> ExportResult:
    """Write a validated `model.onnx`, the bundle, and a TensorRT engine if TensorRT is installed.

    Args:
        source: A checkpoint, an ONNX model, or a directory that contains one. None selects the bundled model.
        out: The output directory, created if it does not exist.
        precision: "fp32", "fp16" or "int8". With None, a checkpoint is exported as fp32 and an ONNX model is copied
            unchanged, unless `frames` is given.
        frames: A directory of frames for calibration and validation. By default, synthetic frames are used.
        force: Replace a different model in `out`.
        frame_size: (width, height) of the frames that the bundle's extractor takes.

    Returns:
        The written paths and the validation report.

    Raises:
        InvalidInputError: `precision` is unknown, `frame_size` is out of range, or `frames` has too few usable frames.
        ConflictError: The export would overwrite its source, or a different model and `force` is false.
        MissingDependencyError: The source is a checkpoint, which requires the `train` extra.
        ModelError: The source is missing or invalid, or the result exceeds a tolerance.
        BackendError: TensorRT is installed but failed to build the engine.
    """
    if precision not in (None, *TOLERANCES):
        raise InvalidInputError(f"precision must be one of {', '.join(TOLERANCES)}, got {precision!r}.")
    convert_to_gray(np.broadcast_to(np.uint8(0), frame_size[::-1]))  # raises if the size is outside the limits
    result = ExportResult(out / MODEL_FILE_NAME)

    if checkpoint_path := _find_checkpoint(source):
        with require_extra("train", "Exporting a checkpoint"):
            from fvedge.export.onnx_export import export_checkpoint
        model = Model(export_checkpoint(checkpoint_path), "The exported model")
    else:
        model = Model.load(source)

    if checkpoint_path or frames or precision not in (None, model.precision):
        _check_convertible(model, out)
        model, drifts = convert_model(model, precision or "fp32", frames)
        result.report += [f"{description}: {drift}." for description, drift in drifts.items()]
    if not force:
        _check_replaceable(out, model)
    result.report.insert(0, _validate_standard_graph(model))

    bundle_files, bundle_status = _create_bundle_files(model, frame_size)
    engine, engine_status = _build_engine(model)
    result.report += [bundle_status, engine_status]
    out.mkdir(parents=True, exist_ok=True)
    (out / MANIFEST_FILE_NAME).unlink(missing_ok=True)  # a directory has a manifest only while its bundle is complete
    write_atomically(result.model, model.data)
    for name, data in bundle_files.items():
        result.bundle.append(path := out / name)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, data)
    if engine:
        result.engine = engine_cache.save_engine(*engine, out)
        with suppress(OSError):  # on a cache miss, the runtime rebuilds the engine
            engine_cache.save_engine(*engine, engine_cache.get_user_cache_directory())
    return result


def _find_checkpoint(source: str | os.PathLike[str] | None) -> Path | None:
    """Return `source` if it is a checkpoint. In a directory with both, the checkpoint takes precedence over ONNX."""
    if source is None:
        return None
    path = Path(source)
    if not path.exists():
        raise ModelError(f"Source {path} does not exist; pass a model.onnx or the output directory of `fvedge train`.")
    is_checkpoint = any(path.glob("*.safetensors")) if path.is_dir() else path.suffix == ".safetensors"
    return path if is_checkpoint else None


def _check_replaceable(directory: Path, model: Model) -> None:
    """Allow only a replacement that loses nothing: of an identical file, or of a copy of the bundled model."""
    path, manifest_path = directory / MODEL_FILE_NAME, directory / MANIFEST_FILE_NAME
    if manifest_path.exists() and FORMAT_FIELD.encode() not in manifest_path.read_bytes():
        raise ConflictError(f"{manifest_path} is not part of a bundle; pass another --out, or --force to replace it.")
    if path.exists() and path.read_bytes() not in (model.data, BUNDLED_MODEL.read_bytes()):
        raise ConflictError(f"The export would replace a different model, {path}; pass another --out, or --force.")


def _check_convertible(model: Model, output_directory: Path) -> None:
    if model.precision != "fp32":
        raise ModelError(
            f"Conversion requires an fp32 source, got {model.precision}; export from the checkpoint or the fp32 model."
        )
    if model.directory and model.directory.resolve() == output_directory.resolve():
        raise ConflictError(f"The converted model would overwrite its source in {output_directory}; change --out.")


def _validate_standard_graph(model: Model) -> str:
    """Validate the graph that a GPU runs, and return a report line. Loading a model validates only its CPU graph."""
    relative_errors = model.compute_errors(Session(model.data))
    if (relative_errors > (FP32_TOLERANCE if model.precision == "fp32" else model.tolerance)).any():
        raise ModelError(
            f"The model differs from PyTorch by {relative_errors.max():.1%}, above the {model.precision} tolerance;"
            " export it again from its checkpoint."
        )
    return f"{model.precision}: within {relative_errors.max():.2%} of PyTorch on the test vector."


def _create_bundle_files(model: Model, frame_size: tuple[int, int]) -> tuple[dict[str, bytes], str]:
    if description := describe_deployment_failure(model.metadata):
        return {}, f"{description} No bundle was written, and only `fvedge evaluate` accepts the model."
    return create_bundle(model, frame_size[::-1])


def _build_engine(model: Model) -> tuple[tuple[bytes, bytes] | None, str]:
    """Return the fused graph and its serialized engine, or None if TensorRT is unavailable, and a report line."""
    try:
        engine_cache.get_engine_file_name(model.data)  # raises if TensorRT or a required GPU is missing
    except (BackendError, ImportError) as error:
        return None, f"No engine was built, because {describe_error(error)}."
    stage = create_fused_stage(model)
    graph = stage.create_graph()
    try:
        engine_plan = tensorrt_backend.build_engine(graph.onnx_model, dimension_ranges=graph.dimension_ranges)
    except BackendError as error:
        raise BackendError(f"{error}; see `fvedge doctor`.") from error
    return (graph.onnx_model, engine_plan), _validate_engine(stage, graph, engine_plan)


def _validate_engine(stage: FusedStage, graph: GraphSpec, engine_plan: bytes) -> str:
    """Run the startup check if a GPU is available, and return a report line."""
    if reason := registry.find_missing_dependency("tensorrt"):
        return f"The engine was not validated, because {reason}; the runtime validates it before use."
    try:
        backend = registry.open_tensorrt_backend(graph, engine_plan, registry.get_default_memory_name())
    except BackendError as error:
        return f"The engine does not run on this GPU, because {error}."
    try:
        stage.selector.validate_backend(backend).close()
    except BackendError as error:
        raise ModelError(f"The engine is invalid, because {error}; use a higher --precision.") from error
    return "The engine reproduces the CPU's results on this GPU."
