"""Distractor templates for large benchmark galleries. Rendering thousands of synthetic fingers would take minutes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fvedge.runtime.enrollment import Gallery
from fvedge.runtime.extraction import Template
from fvedge.runtime.gallery import changes
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.runtime.utils.progress import track_progress


def add_distractors(
    gallery: Gallery,
    source_fingers: Sequence[Sequence[Template]],
    finger_count: int,
    encoded_frames: Sequence[bytes] = (),
) -> None:
    """Add people with one finger each, whose templates are random permutations of existing ones.

    Args:
        gallery: The gallery to extend. Each of its people must have one finger.
        source_fingers: The templates of each finger to permute. Their `pad_features` and `texture` are copied.
        finger_count: The gallery's final size.
        encoded_frames: Frames to store with every added finger.
    """
    rng, indices = np.random.default_rng(0), range(len(gallery), finger_count)
    with gallery.store.write_transaction():
        for index in track_progress(indices, "Enrolling", "finger"):
            component_order, column_order = rng.permutation(EMBEDDING_SIZE), rng.permutation(MAP_SHAPE[0])
            templates = [
                replace(
                    source, embedding=source.embedding[component_order], vein_map=source.vein_map[column_order, ::-1]
                ).pack()
                for source in source_fingers[index % len(source_fingers)]
            ]
            changes.add_finger(gallery.store, changes.create_person(f"person {index}"), None, encoded_frames, templates)
