"""Limits the memory of a large gallery, by keeping only the recently used templates and reading the others again."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.extraction import Template
from fvedge.runtime.gallery import Store, TemplateVersion
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE

MAX_RESIDENT_FINGER_COUNT = 5000  # about 110 MB with three captures each

_NON_MATCHING_TEMPLATE = Template(np.zeros(EMBEDDING_SIZE, np.float16), np.zeros(MAP_SHAPE, np.int8))


class TemplatePager:
    """A least-recently-used cache of a gallery's stored templates. Not thread-safe.

    Args:
        store: The gallery.
        version: The version of the templates. Those of a later model are never returned.

    Attributes:
        unreadable_ids: The fingers for which `load_templates` has failed. The caller clears it.
        capacity: The maximum number of resident fingers.
    """

    def __init__(self, store: Store, version: TemplateVersion) -> None:
        self._store, self._version = store, version
        self._resident: OrderedDict[int, list[Template]] = OrderedDict()
        self.capacity = MAX_RESIDENT_FINGER_COUNT
        self.unreadable_ids: set[int] = set()

    def add_finger(self, finger_id: int, templates: list[Template]) -> Sequence[Template]:
        """Cache the `templates` that are stored for a finger, and return a view that survives their eviction."""
        self._resident[finger_id] = templates
        if len(self._resident) > self.capacity:
            self._resident.popitem(last=False)
        return self.create_view(finger_id, len(templates))

    def create_view(self, finger_id: int, template_count: int) -> Sequence[Template]:
        """Return a sequence of a finger's stored templates, which reads them when an item is accessed."""
        return _PagedTemplates(self, finger_id, template_count)

    def prefetch_templates(self, template_counts: Mapping[int, int]) -> None:
        """Read the last fingers of `template_counts`, given by finger id: as many as stay resident."""
        for finger_id, template_count in list(template_counts.items())[-self.capacity :]:
            self.load_templates(finger_id, template_count)

    def remove_finger(self, finger_id: int) -> None:
        """Evict a finger, if it is resident."""
        self._resident.pop(finger_id, None)

    def load_templates(self, finger_id: int, template_count: int) -> list[Template]:
        """Return a finger's templates, or as many that match nothing if its row has been deleted or is corrupt."""
        if finger_id in self._resident:
            self._resident.move_to_end(finger_id)
            return self._resident[finger_id]
        try:
            templates = list(map(Template.unpack, self._store.read_templates(finger_id, self._version)))
        except CorruptDatabaseError:
            templates = []
        if len(templates) != template_count:
            self.unreadable_ids.add(finger_id)
            return [_NON_MATCHING_TEMPLATE] * template_count
        self.add_finger(finger_id, templates)
        return templates


class _PagedTemplates(Sequence[Template]):
    __slots__ = ("_finger_id", "_length", "_pager")

    def __init__(self, pager: TemplatePager, finger_id: int, length: int) -> None:
        self._pager, self._finger_id, self._length = pager, finger_id, length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Template: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Template]: ...

    def __getitem__(self, index: int | slice) -> Template | Sequence[Template]:
        return self._pager.load_templates(self._finger_id, self._length)[index]
