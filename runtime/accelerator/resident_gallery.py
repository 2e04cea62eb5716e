"""The gallery in device memory, and the host's record of it."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import numpy as np

from fvedge.runtime.accelerator import layout
from fvedge.runtime.accelerator.layout import FINGER_AXIS, MAX_TEMPLATES_PER_FINGER, TEMPLATE_AXIS, ResidentTensor
from fvedge.runtime.extraction import Template, compute_mean_embedding
from fvedge.runtime.inference import GraphRunner
from fvedge.runtime.utils.arrays import Array

_UPLOAD_BATCH_SIZE = 1024  # fingers; bounds the host memory that an upload needs


class HostGallery:
    """The fingers that the device must hold. It outlives a backend, so a restarted backend can load them again.

    Attributes:
        fingers: The templates of each finger, by key.
        changed_keys: The keys that were added or removed since a device last synchronized.
        template_count: The total number of templates.
        revision: Incremented by every change.
    """

    def __init__(self) -> None:
        self.fingers: dict[int, Sequence[Template]] = {}
        self.changed_keys: set[int] = set()
        self.template_count = self.revision = 0

    def set_finger(self, key: int, templates: Sequence[Template]) -> None:
        """Store the `templates` of the finger `key`. An empty sequence removes the finger."""
        self.template_count += len(templates) - len(self.fingers.pop(key, ()))
        if templates:
            self.fingers[key] = templates
        self.changed_keys.add(key)
        self.revision += 1

    def get_sizes(self) -> dict[str, int]:
        """Return the number of rows that each dynamic dimension needs."""
        return {FINGER_AXIS: len(self.fingers), TEMPLATE_AXIS: self.template_count}

    def fits_capacities(self, capacities: Mapping[str, int]) -> bool:
        """Return whether the fingers fit in tensors with `capacities` rows, by dimension name."""
        return len(self.fingers) <= capacities[FINGER_AXIS] and self.template_count <= capacities[TEMPLATE_AXIS]


class ResidentGallery:
    """Assigns fingers to the rows of one runner's resident tensors, and updates those in place.

    Args:
        runner: Holds the tensors, which are zero.
        capacities: Their row counts, by dimension name.

    Attributes:
        keys_by_row: The finger in each used row of the finger dimension.
    """

    def __init__(self, runner: GraphRunner, capacities: Mapping[str, int]) -> None:
        self._runner = runner
        self._source: HostGallery | None = None
        self._free_rows = {axis: list(range(capacity)) for axis, capacity in capacities.items()}  # min-heaps
        self._rows_by_key: dict[int, tuple[int, list[int]]] = {}  # the finger's row, and those of its templates
        self._pending_rows: dict[ResidentTensor, dict[int, Array]] = defaultdict(dict)
        self.keys_by_row: dict[int, int] = {}

    def synchronize_rows(self, gallery: HostGallery) -> None:
        """Make the tensors equal `gallery`, which must fit. Only changed rows are written, unless it is a new one."""
        if gallery is self._source and not gallery.changed_keys:
            return
        keys: Collection[int] = (
            gallery.changed_keys if gallery is self._source else {*self._rows_by_key, *gallery.fingers}
        )

        for index, key in enumerate(self._rows_by_key.keys() & keys, 1):
            self._erase_finger(key)
            if index % _UPLOAD_BATCH_SIZE == 0:
                self._upload_pending_rows()
        for index, key in enumerate(sorted(gallery.fingers.keys() & keys), 1):
            self._insert_finger(key, gallery.fingers[key])
            if index % _UPLOAD_BATCH_SIZE == 0:
                self._upload_pending_rows()
        self._upload_pending_rows()
        self._source, gallery.changed_keys = gallery, set()

    def _erase_finger(self, key: int) -> None:
        finger_row, template_rows = self._rows_by_key.pop(key)
        del self.keys_by_row[finger_row]
        for axis, rows in ((FINGER_AXIS, [finger_row]), (TEMPLATE_AXIS, template_rows)):
            for row in rows:
                heapq.heappush(self._free_rows[axis], row)
                for tensor in layout.RESIDENT_TENSORS:
                    if tensor.axis == axis:
                        self._pending_rows[tensor][row] = np.zeros(tensor.row_shape, tensor.dtype)

    def _insert_finger(self, key: int, templates: Sequence[Template]) -> None:
        finger_row = heapq.heappop(self._free_rows[FINGER_AXIS])
        template_rows = [heapq.heappop(self._free_rows[TEMPLATE_AXIS]) for _ in templates[:MAX_TEMPLATES_PER_FINGER]]
        self._rows_by_key[key], self.keys_by_row[finger_row] = (finger_row, template_rows), key
        self._pending_rows[layout.EMBEDDINGS][finger_row] = compute_mean_embedding(templates)
        self._pending_rows[layout.USED_FLAGS][finger_row] = np.ones(1)
        self._pending_rows[layout.TEMPLATE_ROWS][finger_row] = np.resize(template_rows, MAX_TEMPLATES_PER_FINGER)
        for row, template in zip(template_rows, templates, strict=False):
            self._pending_rows[layout.VEIN_MAPS][row] = template.vein_map

    def _upload_pending_rows(self) -> None:
        """Write each run of consecutive rows with one copy."""
        for tensor, values_by_row in self._pending_rows.items():
            for _, run in groupby(enumerate(sorted(values_by_row)), lambda item: item[1] - item[0]):
                rows = [row for _, row in run]
                values = np.array([values_by_row[row] for row in rows], tensor.dtype)
                self._runner.write_rows(tensor.name, rows[0], values)
        self._pending_rows.clear()
