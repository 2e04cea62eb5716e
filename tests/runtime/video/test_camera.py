import itertools
import threading
import time

import cv2
import numpy as np
import pytest
from video_streams import has_frame, wait_for_tick

from fvedge.runtime import Camera, CameraError, ConfigurationError
from fvedge.runtime.video import capture, frame_filter, live_camera, v4l2

NOISE_FRAME = np.random.default_rng(0).integers(0, 200, (48, 64), np.uint8)


class FakeVideoCapture:
    """Replaces `cv2.VideoCapture` with a V4L2 camera of fixed gain. Each frame's first two pixels are its index."""

    def __init__(self):
        self.frame_indexes = itertools.count()
        self.connections = []  # the properties of each connection
        self.latest_frame = None
        self.is_connected = True
        self.is_frozen = False
        self.read_enabled = threading.Event()
        self.read_enabled.set()

    def __call__(self, *_):
        self.connections.append({cv2.CAP_PROP_FRAME_WIDTH: 64, cv2.CAP_PROP_FRAME_HEIGHT: 48})
        return self

    def isOpened(self):  # noqa: N802
        return self.is_connected

    def set(self, property_id, value):
        if property_id != cv2.CAP_PROP_GAIN:
            self.connections[-1][property_id] = value
        return property_id != cv2.CAP_PROP_GAIN

    def get(self, property_id):
        return self.connections[-1].get(property_id, 0)

    def read(self):
        self.read_enabled.wait()
        time.sleep(0.005)
        if not self.is_frozen or self.latest_frame is None:
            self.latest_frame = self.create_frame(next(self.frame_indexes))
        return self.is_connected, self.latest_frame

    def create_frame(self, index):
        frame = NOISE_FRAME.copy()
        frame[0, :2] = divmod(index, 256)
        return frame

    def release(self):
        pass


@pytest.fixture
def device(monkeypatch):
    fake_capture = FakeVideoCapture()
    monkeypatch.setattr(cv2, "VideoCapture", fake_capture)
    for module in (live_camera, frame_filter):
        monkeypatch.setattr(module, "STALL_TIMEOUT_S", 0.5)
    monkeypatch.setattr(live_camera, "RECONNECT_DELAY_S", 0.02)
    monkeypatch.setattr(live_camera, "FROZEN_RECONNECT_TIMEOUT_S", 0.7)
    monkeypatch.setattr(live_camera, "READER_TIMEOUT_S", 0.8)
    yield fake_capture
    fake_capture.read_enabled.set()


def get_frame_index(frame):
    return int(frame[0, 0]) * 256 + int(frame[0, 1])


def write_video(path, size, gray_levels):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 20, size, False)
    for gray_level in gray_levels:
        writer.write(np.full(size[::-1], gray_level, np.uint8))
    writer.release()
    return path


def test_live_camera_returns_latest_frame(device):
    with Camera(0) as camera:
        camera.read()
        time.sleep(0.3)
        latest_index = get_frame_index(device.latest_frame)
        assert get_frame_index(camera.read()) >= latest_index - 1 > 2


def test_live_camera_warns_about_ignored_setting(device):
    with Camera(0, exposure=150, gain=7, resolution=(640, 480), pixel_format="Y16") as camera:
        assert camera.warnings == [
            "The camera's gain is 0, not the requested 7; specify a value that the driver supports."
        ]


def test_live_camera_reapplies_settings_on_reconnection(device):
    with Camera("0", exposure=150, gain=7, resolution=(640, 480), pixel_format="Y16") as camera:
        device.is_connected = False
        wait_for_tick(camera, lambda _: camera.fault)
        device.is_connected = True
        wait_for_tick(camera, has_frame)
    first_connection, *_, last_connection = device.connections
    assert first_connection == last_connection
    assert last_connection[cv2.CAP_PROP_EXPOSURE] == 150
    assert last_connection[cv2.CAP_PROP_FRAME_WIDTH] == 640
    assert last_connection[cv2.CAP_PROP_CONVERT_RGB] == 0


def test_live_camera_changes_exposure_without_reconnection(device):
    with Camera(0, exposure=150) as camera:
        camera.set_exposure(40)
        camera.set_gain(3)
        wait_for_tick(camera, lambda _: camera.warnings)
        assert [connection[cv2.CAP_PROP_EXPOSURE] for connection in device.connections] == [40]
        assert "gain is 0, not the requested 3" in camera.warnings[0]


def test_live_camera_uses_analog_gain_of_sensor_driver(device, monkeypatch):
    controls = {}
    monkeypatch.setattr(v4l2, "set_control", lambda _, control_id, value: controls.setdefault(control_id, value))
    with Camera(0, gain=7) as camera:
        assert (controls, camera.warnings) == ({v4l2.CID_ANALOGUE_GAIN: 7}, [])


@pytest.mark.parametrize("exposure", [float("nan"), float("inf"), "120"])
def test_set_exposure_rejects_invalid_value(device, exposure):
    with Camera(0) as camera, pytest.raises(ConfigurationError, match="exposure must"):
        camera.set_exposure(exposure)


def test_recording_has_no_exposure_control(tmp_path):
    with pytest.raises(ConfigurationError, match="no exposure control"):
        Camera(write_video(tmp_path / "recording.avi", (64, 48), [0])).set_exposure(1)


def test_live_camera_prefers_grayscale_format(device, monkeypatch):
    monkeypatch.setattr(v4l2, "query_device", lambda _: v4l2.DeviceInfo("uvcvideo", "", 1, ("YUYV", "GREY")))
    with Camera(0):
        assert v4l2.decode_fourcc(device.connections[0][cv2.CAP_PROP_FOURCC]) == "GREY"


def test_live_camera_rejects_padded_rows(device, monkeypatch):
    monkeypatch.setattr(v4l2, "get_padded_width", lambda _: 768)
    with pytest.raises(CameraError, match="pads its rows to 768 pixels"):
        Camera(0)


def test_camera_keeps_opencv_log_level(device):
    previous_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    Camera(0).close()
    assert cv2.utils.logging.setLogLevel(previous_level) == cv2.utils.logging.LOG_LEVEL_ERROR


def test_live_camera_reports_freeze_across_reconnections(device):
    with Camera(0) as camera:
        camera.read()
        device.is_frozen = True
        wait_for_tick(camera, lambda tick: camera.fault and not has_frame(tick))
        assert "frozen" in camera.fault
        assert not has_frame(wait_for_tick(camera, lambda tick: has_frame(tick) or len(device.connections) > 2))
        device.is_frozen = False
        wait_for_tick(camera, has_frame)
        assert camera.fault is None


def test_live_camera_frozen_from_start_yields_no_frame(device):
    device.is_frozen = True
    with Camera(0) as camera, pytest.raises(CameraError, match=r"frozen|no new frames"):
        camera.read()


def test_live_camera_replaces_blocked_reader(device):
    with Camera(0) as camera:
        camera.read()
        blocking_event = device.read_enabled
        blocking_event.clear()
        wait_for_tick(camera, lambda _: camera.fault)
        device.read_enabled = threading.Event()
        device.read_enabled.set()
        wait_for_tick(camera, has_frame)
        blocking_event.set()


def test_live_camera_keeps_bit_depth_for_dark_frames(device):
    device.create_frame = lambda index: NOISE_FRAME.astype(np.uint16) * (16 if index < 3 else 1) + index % 2
    with Camera(0) as camera:
        wait_for_tick(camera, lambda tick: has_frame(tick) and tick.frame.max() < 20)


def test_open_error_lists_available_cameras(monkeypatch):
    monkeypatch.setattr(capture, "list_cameras", lambda: ["/dev/v4l/by-id/usb-vein"])
    with pytest.raises(CameraError, match=r"no camera /dev/v4l/by-id/missing; use one of /dev/v4l/by-id/usb-vein"):
        Camera("/dev/v4l/by-id/missing")


def test_open_error_redacts_credentials(device):
    device.is_connected = False
    with pytest.raises(CameraError, match=r"stream rtsp://127\.0\.0\.1;"):
        Camera("rtsp://admin:se@cret@127.0.0.1/live?token=secret")


def test_directory_yields_only_images_in_natural_order(tmp_path):
    for index in (10, 2, 1):
        cv2.imwrite(str(tmp_path / f"frame{index}.PNG"), np.full((48, 64), index, np.uint8))
    for file_name in ("Thumbs.db", ".DS_Store", "._frame1.PNG"):
        (tmp_path / file_name).write_bytes(b"metadata")
    assert [frame[0, 0] for frame in Camera(tmp_path)] == [1, 2, 10]


def test_video_yields_every_frame_with_timestamp(tmp_path):
    ticks = list(Camera(write_video(tmp_path / "recording.avi", (64, 48), range(0, 200, 20))).ticks())
    assert [tick.frame.mean() for tick in ticks] == pytest.approx(range(0, 200, 20), abs=3)
    assert ticks[-1].time == pytest.approx(9 / 20)


def test_camera_rejects_oversized_video(tmp_path):
    with pytest.raises(CameraError, match="scale it down"):
        Camera(write_video(tmp_path / "oversized.avi", (4800, 4000), [0]))


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [("missing.avi", "does not exist"), ("text.avi", "not a supported video"), ("", "no images")],
)
def test_camera_rejects_invalid_path(tmp_path, file_name, expected_message):
    (tmp_path / "text.avi").write_text("hello")
    with pytest.raises(CameraError, match=expected_message):
        Camera(tmp_path / file_name)


def test_camera_rejects_empty_source():
    with pytest.raises(CameraError, match="source is empty"):
        Camera("")


@pytest.mark.parametrize(("setting", "value"), [("pixel_format", "grayscale"), ("resolution", (8, 8))])
def test_camera_rejects_invalid_setting(device, setting, value):
    with pytest.raises(ConfigurationError, match=f"{setting} must"):
        Camera(0, **{setting: value})
