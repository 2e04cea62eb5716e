import numpy as np
import pytest

from fvedge.runtime.inference import multiply_int8_matrices


@pytest.mark.parametrize("weights", [(-64, 64), (-128, 127), (127,), (-128,)])
def test_multiply_int8_matrices_is_exact_at_range_limits(weights):
    rng = np.random.default_rng(0)
    left = rng.choice(np.array([0, 7, 255], np.uint8), (4, 39, 1024))
    right = rng.choice(np.array(weights, np.int8), (4, 1024, 13))
    assert np.array_equal(multiply_int8_matrices(left, right), (left.astype(int) - 128) @ right)
