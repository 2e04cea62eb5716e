"""`protect`, and the authenticated release that it returns."""

import hmac
import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fvedge.privacy.attributes import Traits, measure_attributes
from fvedge.privacy.dp_rklap import (
    NOISE_FRACTION,
    ORDERING_FRACTION,
    Region,
    add_band_noise,
    cluster_minutiae,
    compute_boxes,
    compute_union_mask,
    extract_minutiae,
    fit_bands,
    order_bands,
)
from fvedge.privacy.epsilon import DEFAULT_EPSILON, validate_epsilon
from fvedge.privacy.randomized_response import RandomizedResponseConfig, randomize_attributes
from fvedge.privacy.synthesis import synthesize_fingerprint
from fvedge.privacy.validation import validate_fingerprint
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import convert_to_gray

# Generated per process, so a release is valid only in the process that created it.
_MAC_KEY = secrets.token_bytes(32)


@dataclass(frozen=True)
class Report:
    """The privacy guarantee of a release. It depends only on the settings, not on the image.

    Attributes:
        epsilon: The requested budget.
        true_epsilon: The budget that holds for the entire image or batch, or infinity if there is no guarantee.
        redrawn: Whether the image was synthesized from randomized attributes.
        identifying: Whether the image identifies the finger.
        guarantee: A description of the guarantee, for display.
    """

    epsilon: float
    true_epsilon: float
    redrawn: bool
    identifying: bool
    guarantee: str


@dataclass(frozen=True, eq=False)
class Release:
    """A protected image. Create one with `protect`.

    Attributes:
        image: Read-only uint8 (height, width).
        report: The privacy guarantee.
        mac: HMAC-SHA256 of the image and the report, which `share` verifies.
    """

    image: Array = field(repr=False)
    report: Report
    mac: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, eq=False)
class NoisyCapture:
    """The result of dp-rklap. It identifies the finger.

    Attributes:
        image: uint8 (height, width).
        bands: The regions that contain noise.
        period: The ridge period, in pixels.
    """

    image: Array
    bands: list[Region]
    period: float

    def measure_attributes(self) -> Traits:
        """Measure the attributes of the image, outside the bands."""
        return measure_attributes(self.image, self.period, compute_union_mask(self.bands, self.image.shape))


def protect(fingerprint: Array, epsilon: float = DEFAULT_EPSILON, *, matchable: bool = False) -> Release:
    """Apply dp-rklap, then synthesize an image from randomized attributes, so that it does not identify the finger.

    Args:
        fingerprint: A grayscale, BGR or BGRA image of one finger, at about 250 to 1000 dpi.
        epsilon: The privacy budget, in [1e-6, 1e6].
        matchable: Skip the synthesis. The result then identifies the finger, at any `epsilon`.

    Returns:
        The protected image with its report. It is 320x320 pixels, or has the input's size if `matchable`.

    Raises:
        InvalidInputError: The image is not a single fingerprint, or `epsilon` or `matchable` is invalid.
    """
    report = create_report(epsilon, matchable)
    noisy_capture = apply_dp_rklap(fingerprint, report.epsilon)
    image = noisy_capture.image
    if report.redrawn:  # Step 6, which is not part of the patent
        config = RandomizedResponseConfig.from_epsilon(report.epsilon)
        image = synthesize_fingerprint(randomize_attributes(noisy_capture.measure_attributes(), config))
    return Release(freeze_image(image), report, compute_mac([image], report))


def apply_dp_rklap(fingerprint: Array, epsilon: float) -> NoisyCapture:
    """Run the patent's five steps on a grayscale, BGR or BGRA `fingerprint`, with the nominal budget `epsilon`.

    Raises:
        InvalidInputError: The image is not a single fingerprint.
    """
    gray = convert_to_gray(fingerprint)
    orientation_field = validate_fingerprint(gray)
    minutiae = extract_minutiae(orientation_field)  # Step 1
    boxes = compute_boxes(cluster_minutiae(minutiae), orientation_field)  # Step 2
    bands = fit_bands(boxes, orientation_field.period)  # Step 3
    ordered_bands = order_bands(bands, ORDERING_FRACTION * epsilon)  # Step 4
    image = add_band_noise(gray, ordered_bands, NOISE_FRACTION * epsilon)  # Step 5
    return NoisyCapture(image, bands, orientation_field.period)


def create_report(epsilon: float, matchable: bool) -> Report:
    """Create the report that `protect` attaches to every release with these settings.

    Args:
        epsilon: The requested privacy budget.
        matchable: Whether the synthesis is skipped.

    Returns:
        The report.

    Raises:
        InvalidInputError: `epsilon` is out of range, or `matchable` is not a bool.
    """
    if not isinstance(matchable, bool):  # The string "false" is truthy.
        raise InvalidInputError(f"matchable must be True or False, got {matchable!r}.")
    epsilon = validate_epsilon(epsilon)
    if matchable:
        guarantee = (
            "Matchable: this image identifies the finger. dp-rklap added noise around the minutiae and left the other "
            "ridges unchanged, so no epsilon holds."
        )
        return Report(epsilon, math.inf, redrawn=False, identifying=True, guarantee=guarantee)
    config = RandomizedResponseConfig.from_epsilon(epsilon)
    true_epsilon = min(epsilon, config.attribute_count * config.epsilon_per_attribute)
    guarantee = (
        "Redrawn: the ridges are synthetic, and only randomized position, brightness, contrast and quality are kept. "
        f"The entire image is differentially private with epsilon {true_epsilon:g}, "
        "between any two fingerprint images."
    )
    return Report(epsilon, true_epsilon, redrawn=True, identifying=False, guarantee=guarantee)


def verify_release(release: object) -> Release:
    """Return `release` if `protect` created it in this process and it is unmodified.

    Raises:
        InvalidInputError: `release` is not a `Release`, or its MAC does not match its image and report.
    """
    if isinstance(release, Release) and hmac.compare_digest(release.mac, compute_mac([release.image], release.report)):
        return release
    raise InvalidInputError("Only a protected release can be shared; pass the unmodified result of protect().")


def compute_mac(images: Iterable[Array], metadata: object) -> bytes:
    """Return the HMAC-SHA256 of `images` and of the repr of `metadata`, under the key of this process."""
    mac = hmac.new(_MAC_KEY, repr(metadata).encode(), "sha256")
    for image in images:
        mac.update(f"{image.shape}{image.dtype}".encode() + image.tobytes())
    return mac.digest()


def freeze_image(image: Array) -> Array:
    """Return a read-only copy of a uint8 `image`."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape)
