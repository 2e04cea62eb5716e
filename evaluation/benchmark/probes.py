"""The enrolled fingers and the probes of the benchmark, from the simulator or from a dataset."""

from collections.abc import Iterator

from fvedge.evaluation.benchmark.distractors import add_distractors
from fvedge.evaluation.datasets import Dataset
from fvedge.runtime import Recognizer, read_image
from fvedge.runtime.errors import FvedgeError, InvalidInputError, ModelError, UnusableFrameError
from fvedge.runtime.extraction import Template
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import Finger, Sensor

_PROBE_COUNT = 16
_CAPTURE_COUNT = 4  # per finger; the last capture is the probe, and the others are enrolled


def populate_gallery(recognizer: Recognizer, finger_count: int, dataset: Dataset | None) -> list[Array]:
    """Enroll fingers, and select probes that pass the quality checks, and so run every stage.

    Args:
        recognizer: Its gallery must be empty.
        finger_count: The gallery's final size.
        dataset: The source of the frames, or None for synthetic fingers.

    Returns:
        uint8 grayscale frames. Those at even indices are mated, and the others are non-mated.

    Raises:
        InvalidInputError: `dataset` has too few usable fingers, or an unreadable image.
        ModelError: The model rejects most synthetic fingers.
    """
    probes: list[Array] = []
    enrolled_templates: list[list[Template]] = []
    for frames in _read_fingers(dataset) if dataset else _render_fingers():
        try:
            templates = [recognizer.extract(frame) for frame in frames]
        except UnusableFrameError:
            continue
        if len(probes) % 2 == 0:
            (result,) = recognizer.enroll_many([(f"person {len(enrolled_templates)}", frames[:-1], None)])
            if isinstance(result, FvedgeError):
                continue
            enrolled_templates.append(templates[:-1])
        probes.append(frames[-1])
        if len(probes) == _PROBE_COUNT:
            add_distractors(recognizer.gallery, enrolled_templates, finger_count)
            recognizer.refresh()
            return probes
    requirement = f"and the benchmark requires {_PROBE_COUNT}"
    if dataset:
        raise InvalidInputError(
            f"Dataset {dataset.name} has {len(probes)} usable fingers with at least 2 images, {requirement}."
        )
    raise ModelError(f"The model can use {len(probes)} synthetic fingers, {requirement}; use another model.")


def _render_fingers() -> Iterator[list[Array]]:
    sensor = Sensor()
    for seed in range(2 * _PROBE_COUNT):
        yield [sensor.capture(Finger(seed), seed * _CAPTURE_COUNT + index) for index in range(_CAPTURE_COUNT)]


def _read_fingers(dataset: Dataset) -> Iterator[list[Array]]:
    for samples in dataset.group_by_finger().values():
        if len(samples) > 1:
            yield [read_image(sample.path) for sample in samples[:_CAPTURE_COUNT]]
