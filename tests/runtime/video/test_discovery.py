import errno
import fcntl
import os
import struct
from pathlib import Path

import pytest

from fvedge.runtime import Camera, CameraError
from fvedge.runtime.utils import board
from fvedge.runtime.video import discovery, find_cameras, list_cameras, v4l2

CAPTURE, M2M_MPLANE, META_CAPTURE, IO_MC = 0x1, 0x4000, 0x800000, 0x20000000
RPICAM_LISTING = """Available cameras
-----------------
0 : ov9281 [1280x800 10-bit MONO] (/base/soc/i2c0mux/i2c@1/ov9281@60)
    Modes: 'R8' : 640x400 [309.79 fps - (0, 0)/1280x800 crop]
"""


@pytest.fixture
def add_node(monkeypatch, tmp_path):
    """Create device nodes whose ioctl responses have the field offsets of linux/videodev2.h."""
    nodes = {}

    def handle_ioctl(descriptor, request, data):
        driver, flags, pixel_formats, row_bytes = nodes[Path(f"/proc/self/fd/{descriptor}").resolve().name]
        response = bytearray(data)
        if request == 0x80685600:  # VIDIOC_QUERYCAP
            struct.pack_into("16s32s", response, 0, driver.encode(), b"Sensor")
            struct.pack_into("II", response, 84, 0x80000000 | CAPTURE | flags, flags)
        elif request == 0xC0405602 and data[0] < len(pixel_formats):  # VIDIOC_ENUM_FMT
            response[44:48] = pixel_formats[data[0]].encode()
        elif request == 0xC0D05604:  # VIDIOC_G_FMT
            struct.pack_into("II4sII", response, 8, 752, 480, pixel_formats[0].encode(), 0, row_bytes)
        else:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return bytes(response)

    def create_node(name, driver, flags, pixel_formats, row_bytes=0):
        nodes[name] = driver, flags, pixel_formats, row_bytes
        (tmp_path / name).touch()
        return tmp_path / name

    monkeypatch.setattr(fcntl, "ioctl", handle_ioctl)
    monkeypatch.setattr(discovery, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(board, "MODEL_PATH", tmp_path / "model")
    return create_node


def test_raspberry_pi_lists_csi_and_usb_cameras_only(add_node, monkeypatch, tmp_path):
    add_node("video0", "unicam", CAPTURE | IO_MC, ["YUYV", "GREY"])
    add_node("video2", "uvcvideo", CAPTURE, ["MJPG", "YUYV"])
    add_node("video3", "uvcvideo", META_CAPTURE, [])
    add_node("video10", "bcm2835-codec", M2M_MPLANE, [])
    add_node("video14", "bcm2835-isp", CAPTURE, ["YUYV"])
    (tmp_path / "v4l/by-id").mkdir(parents=True)
    for index in range(2):
        (tmp_path / f"v4l/by-id/usb-index{index}").symlink_to(f"../../video{2 + index}")
    (tmp_path / "model").write_text("Raspberry Pi 4 Model B Rev 1.5\0")
    (tmp_path / "rpicam-vid").write_text(f'#!/bin/sh\necho "{RPICAM_LISTING}"')
    (tmp_path / "rpicam-vid").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [(camera.source, camera.description) for camera in find_cameras()] == [
        ("rpicam:0", "ov9281 [1280x800 10-bit MONO]"),
        (f"{tmp_path}/v4l/by-id/usb-index0", "Sensor; MJPG, YUYV"),
    ]


def test_jetson_lists_bayer_sensors_as_argus(add_node):
    add_node("video0", "tegra-video", CAPTURE, ["RG10"])
    monochrome_path = add_node("video1", "tegra-video", CAPTURE, ["GREY"])
    assert list_cameras() == ["argus:0", str(monochrome_path)]


def test_raw_csi_node_error_names_usable_source(add_node, monkeypatch):
    path = add_node("video0", "tegra-video", CAPTURE, ["RG10"])
    monkeypatch.setattr("fvedge.runtime.video.device.get_device_path", lambda _: path)
    with pytest.raises(CameraError, match=r"tegra-video.*use argus:0"):
        Camera(0)


@pytest.mark.parametrize(("pixel_format", "row_bytes", "expected_width"), [("GREY", 768, 768), ("Y16 ", 1504, None)])
def test_row_padding_is_detected(add_node, pixel_format, row_bytes, expected_width):
    assert v4l2.get_padded_width(add_node("video0", "mxc", CAPTURE, [pixel_format], row_bytes)) == expected_width
