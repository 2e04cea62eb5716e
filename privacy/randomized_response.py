"""Randomized response over the capture attributes: the mechanism behind the guarantee of a per-image release.

For any two inputs, the probability of any output differs by a factor of at most e^ε, regardless of how the attributes
were measured. Synthesis receives only this output, so it is post-processing and preserves ε.
All sampling uses the operating system's CSPRNG, without a seed.
"""

import math
import secrets
from dataclasses import dataclass

import numpy as np

from fvedge.privacy.attributes import ATTRIBUTE_COUNT, Traits, denormalize_attributes, normalize_attributes
from fvedge.privacy.epsilon import validate_epsilon
from fvedge.runtime.utils.arrays import Array

# The normalized value of an attribute that a release does not report.
DEFAULT_POSITION = 0.5
# At this budget the response is the true level with probability 0.9998, so a larger budget adds no accuracy.
_MAX_EPSILON_PER_ATTRIBUTE = 10.0

_SYSTEM_RNG = secrets.SystemRandom()


@dataclass(frozen=True)
class RandomizedResponseConfig:
    """The allocation of a privacy budget to the attributes.

    Attributes:
        attribute_count: The number of attributes to report, selected at random.
        level_count: The number of quantization levels of a reported attribute.
        epsilon_per_attribute: The budget of each reported attribute.
    """

    attribute_count: int
    level_count: int
    epsilon_per_attribute: float

    @classmethod
    def from_epsilon(cls, epsilon: float) -> "RandomizedResponseConfig":
        """Allocate a budget. A small budget gives a lower variance on one attribute than divided among five.

        Args:
            epsilon: The budget of one image.

        Returns:
            A configuration that spends at most `epsilon`.

        Raises:
            InvalidInputError: `epsilon` is out of range.
        """
        epsilon = validate_epsilon(epsilon)
        attribute_count = min(ATTRIBUTE_COUNT, max(1, int(epsilon / 2)))
        epsilon_per_attribute = min(epsilon / attribute_count, _MAX_EPSILON_PER_ATTRIBUTE)
        level_count = 2 if epsilon_per_attribute < 1.5 else 3 if epsilon_per_attribute < 3.5 else 5
        return cls(attribute_count, level_count, epsilon_per_attribute)

    @property
    def debias_factor(self) -> float:
        """The factor by which randomization shrinks the expected offset of an attribute from DEFAULT_POSITION."""
        odds = math.exp(self.epsilon_per_attribute)
        return self.attribute_count / ATTRIBUTE_COUNT * (odds - 1) / (odds + self.level_count - 1)

    @property
    def interval_count(self) -> int:
        """The number of intervals between possible responses. DEFAULT_POSITION is possible even with two levels."""
        return max(2, self.level_count - 1)

    def compute_response_probabilities(self, position: float) -> Array:
        """Return the distribution of one attribute's response, given its true normalized `position`.

        Returns:
            float64 (interval_count + 1,), the probabilities of the evenly spaced responses from 0 to 1.
        """
        max_level, reported_fraction = self.level_count - 1, self.attribute_count / ATTRIBUTE_COUNT
        rounding_probabilities = np.maximum(0, 1 - np.abs(np.arange(self.level_count) - position * max_level))
        weights = 1 + math.expm1(self.epsilon_per_attribute) * rounding_probabilities
        probabilities = np.zeros(self.interval_count + 1)
        probabilities[:: self.interval_count // max_level] = reported_fraction * weights / weights.sum()
        probabilities[self.interval_count // 2] += 1 - reported_fraction
        return probabilities

    def compute_max_variance(self) -> float:
        """Return the largest variance of a normalized response, over all true values."""
        responses = np.linspace(0, 1, self.interval_count + 1)
        probabilities = np.array([self.compute_response_probabilities(position) for position in np.linspace(0, 1, 65)])
        return float((probabilities @ responses**2 - (probabilities @ responses) ** 2).max())


def randomize_attributes(attributes: Traits, config: RandomizedResponseConfig) -> Traits:
    """Apply randomized response to a random subset of the attributes.

    Args:
        attributes: The measured values.
        config: The allocation of the budget.

    Returns:
        The responses. Attributes outside the subset are set to the midpoint of their range.
    """
    true_positions, responses = normalize_attributes(attributes), np.full(ATTRIBUTE_COUNT, DEFAULT_POSITION)
    max_level = config.level_count - 1
    for index in sample_indices(config.attribute_count, ATTRIBUTE_COUNT):
        true_level = round_stochastically(true_positions[index] * max_level)
        responses[index] = sample_response(true_level, config.level_count, config.epsilon_per_attribute) / max_level
    return denormalize_attributes(responses)


def sample_response(true_level: int, level_count: int, epsilon: float) -> int:
    """Sample a k-ary randomized response.

    Args:
        true_level: The true value, in [0, level_count).
        level_count: The number of possible responses.
        epsilon: The log of the probability ratio between `true_level` and each other level.

    Returns:
        A level in [0, level_count).
    """
    # Integer weights, rounded down, ensure that the ratio never exceeds e^ε.
    false_weight = 1 << 40
    true_weight = max(false_weight, math.floor(math.exp(epsilon) * (1 - 1e-12) * false_weight))
    sample = secrets.randbelow(true_weight + (level_count - 1) * false_weight)
    offset = 0 if sample < true_weight else 1 + (sample - true_weight) // false_weight
    return (true_level + offset) % level_count


def round_stochastically(value: float) -> int:
    """Return one of the two nearest integers, with an expectation of `value`."""
    return math.floor(value) + (_SYSTEM_RNG.random() < value % 1)


def sample_indices(count: int, population_size: int) -> list[int]:
    """Return `count` indices below `population_size`, sampled uniformly without replacement."""
    return _SYSTEM_RNG.sample(range(population_size), count)
