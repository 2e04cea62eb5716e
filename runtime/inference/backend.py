"""The interface that every backend implements."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar

from fvedge.runtime.errors import BackendError
from fvedge.runtime.utils.arrays import Array

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

_MAX_DESCRIPTION_LENGTH = 400


class Backend(Protocol[P, R_co]):
    """One implementation of a pipeline stage. It may be called from any thread, but not concurrently."""

    @property
    def name(self) -> str:
        """The registry key, which `--backend` accepts."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the stage. Returned arrays must remain valid after later calls."""

    def close(self) -> None:
        """Release device resources."""


# uint8 ROI (rows, columns) -> float32 (2, rows, columns)
SobelBackend: TypeAlias = Backend[[Array], Array]
# float32 (1, 2, rows, columns) -> [embedding, vein map]
EncoderBackend: TypeAlias = Backend[[Array], list[Array]]


class GraphRunner(Protocol):
    """An ONNX graph with fixed shapes, loaded on a device. For the encoder graph it is an `EncoderBackend`.

    A resident input is not passed to each call. It stays in device memory, and is initially zero.
    """

    @property
    def name(self) -> str:
        """The registry key of the library that runs the graph."""

    def __call__(self, *inputs: Array) -> list[Array]:
        """Run the graph on its other inputs, and return copies of its outputs. Both are in graph order."""

    def write_rows(self, input_name: str, first_row: int, rows: Array) -> None:
        """Overwrite consecutive rows of a resident input. `rows` must have its dtype, and fit inside it."""

    def close(self) -> None:
        """Release device resources."""


# the shape of each resident input, by name -> a new runner
RunnerFactory: TypeAlias = Callable[[Mapping[str, tuple[int, ...]]], GraphRunner]


@dataclass(frozen=True)
class GraphSpec:
    """A graph for TensorRT or `onnxruntime-gpu`, with the host code that runs it.

    Attributes:
        onnx_model: The serialized graph.
        create_backend: Creates the host code's `Backend`. By default that is the runner itself.
        dimension_ranges: The minimum, typical and maximum size of each dynamic dimension, by its name.
    """

    onnx_model: bytes = field(repr=False)
    create_backend: Callable[[RunnerFactory], Backend[..., Any]] = lambda open_runner: open_runner({})
    dimension_ranges: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)


def close_quietly(backend: Backend[..., Any]) -> None:
    """Close `backend` and ignore errors: after a GPU failure, freeing device memory can fail too."""
    with suppress(Exception):
        backend.close()


def describe_error(error: BaseException) -> str:
    """Return the message of `error` as a single-line clause, or its type name if the message is empty."""
    return " ".join(str(error).split())[:_MAX_DESCRIPTION_LENGTH].rstrip(".") or type(error).__name__


def create_unavailable_error(name: str, reason: str) -> BackendError:
    """Return the error for an explicitly requested backend `name` that cannot run. `reason` is a clause."""
    return BackendError(
        f"Backend {name} cannot run, because {reason}; run `fvedge doctor`, or remove it from the backend option."
    )
