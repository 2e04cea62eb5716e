import numpy as np

from fvedge.runtime.sobel import compute_gradient, enhance


def create_row_image(*levels):
    return np.repeat(np.array(levels, np.uint8)[:, None], 3, axis=1)


def test_gradient_impulse_response():
    roi = np.zeros((5, 5), np.uint8)
    roi[2, 2] = 10
    assert compute_gradient(roi).tolist() == [[0] * 5, [0, 10, 20, 10, 0], [0] * 5, [0, 10, 20, 10, 0], [0] * 5]


def test_gradient_ignores_sign():
    # For constant rows the gradient is 4 * (below - above): 4 * (90 - 100) and 4 * (100 - 90).
    assert compute_gradient(create_row_image(100, 100, 90, 100, 100))[:, 1].tolist() == [0, 40, 0, 40, 0]


def test_gradient_limit_is_inclusive():
    assert compute_gradient(create_row_image(0, 0, 25, 25))[:, 1].tolist() == [0, 100, 100, 0]
    assert not compute_gradient(create_row_image(0, 0, 26, 26)).any()


def test_gradient_does_not_overflow():
    assert not compute_gradient(create_row_image(0, 0, 65, 65)).any()  # 260 would wrap to 4


def test_gradient_ignores_horizontal_change():
    assert not compute_gradient(create_row_image(100, 100, 90, 100, 100).T.copy()).any()


def test_enhance_does_not_saturate():
    image, enhanced = enhance(create_row_image(230, 230, 255, 255))
    assert image[:, 1].tolist() == [230, 230, 255, 255]
    assert enhanced[:, 1].tolist() == [230, 330, 355, 255]
