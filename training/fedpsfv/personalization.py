"""Personalize a model for one client's sensor. The result is never sent to the server."""

import copy
import math
from collections.abc import Sequence

from fvedge.training.checkpoint import Networks
from fvedge.training.fedpsfv.dataset import FingerImages
from fvedge.training.fedpsfv.score_scaling import calibrate_output_gain
from fvedge.training.fedpsfv.validation import encode_rois
from fvedge.training.models import SensorFilter

MIN_FINGER_COUNT = 32  # with fewer, the dominant components describe individual fingers
MAX_IMAGE_COUNT = 1024


def personalize_model(networks: Networks, fingers: Sequence[FingerImages]) -> Networks | None:
    """Fit a `SensorFilter` to a client's images.

    Args:
        networks: The model, which is not modified. Its own sensor filter, if it has one, is replaced in the copy.
        fingers: The client's training fingers.

    Returns:
        A calibrated copy on the CPU, or None if there are too few fingers or the model has no vein map.
    """
    if len(fingers) < MIN_FINGER_COUNT or networks.encoder.is_embedding_only:
        return None
    personalized, sensor_filter = copy.deepcopy(networks), SensorFilter()
    encoder = personalized.encoder
    encoder.sensor_filter = None
    rois = [roi for finger in fingers for roi in finger.rois]
    sensor_filter.fit(encode_rois(encoder, rois[:: math.ceil(len(rois) / MAX_IMAGE_COUNT)], "Personalization")[1])
    encoder.cpu().sensor_filter = sensor_filter
    personalized.trained_on |= {digest for finger in fingers for digest in finger.image_digests}
    personalized.deployment_failure = calibrate_output_gain(encoder)
    return personalized
