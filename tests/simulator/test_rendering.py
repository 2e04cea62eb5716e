import numpy as np
import pytest

from fvedge.simulator import JUNK_KINDS, Finger, Sensor, junk


def test_capture_is_determined_by_seeds():
    frame = Sensor().capture(Finger(1), 0)
    assert (frame.shape, frame.dtype) == ((480, 640), np.uint8)
    assert np.array_equal(frame, Sensor().capture(Finger(1), 0))
    assert not np.array_equal(frame, Sensor().capture(Finger(1), 1))
    assert not np.array_equal(frame, Sensor().capture(Finger(2), 0))


def test_ground_truth_edges_match_finger_boundary():
    capture = Sensor(size=None).render_capture(Finger(3), 0)
    rows, columns = capture.frame.shape
    upper, lower = (capture.edges[:, columns // 2] * rows).astype(int)
    column = capture.frame[:, columns // 2].astype(float)
    assert column[upper + 4] > 1.5 * column[upper - 6]
    assert column[lower - 4] > 1.5 * column[lower + 6]


def test_fingers_of_one_hand_share_outline_but_not_veins():
    first, second = Finger(1, hand=9), Finger(2, hand=9)
    assert np.array_equal(first.radius, second.radius)
    assert abs(np.corrcoef(first.veins.ravel(), second.veins.ravel())[0, 1]) < 0.3


@pytest.mark.filterwarnings("error")
def test_random_sensors_keep_finger_in_view():
    finger = Finger(0)
    sensors = [Sensor.random(seed) for seed in range(150)]
    assert all(sensor.render_capture(finger, 0).usable.mean() > 0.3 for sensor in sensors)
    assert len({(sensor.vertical, sensor.bright_field, sensor.height < 1) for sensor in sensors}) == 8


@pytest.mark.parametrize("kind", JUNK_KINDS)
def test_non_finger_image_is_seeded_and_has_requested_shape(kind):
    image = junk(kind, 5, (90, 120))
    assert image.shape == (90, 120)
    assert np.array_equal(image, junk(kind, 5, (90, 120)))
