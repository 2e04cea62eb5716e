"""The default value and the valid range of the privacy budget ε."""

import numbers

from fvedge.runtime.errors import InvalidInputError

DEFAULT_EPSILON = 1.0
MIN_EPSILON, MAX_EPSILON = 1e-6, 1e6


def validate_epsilon(epsilon: object) -> float:
    """Return `epsilon` as a float.

    Raises:
        InvalidInputError: `epsilon` is not a real number in [MIN_EPSILON, MAX_EPSILON].
    """
    if not isinstance(epsilon, numbers.Real) or not MIN_EPSILON <= float(epsilon) <= MAX_EPSILON:
        raise InvalidInputError(
            f"epsilon must be a number in [{MIN_EPSILON:g}, {MAX_EPSILON:g}], got {epsilon!r}; "
            f"the default is {DEFAULT_EPSILON:g}."
        )
    return float(epsilon)
