import os
import shlex
import signal
import subprocess
import sys

import pytest
from video_streams import has_frame, wait_for_tick

from fvedge.runtime import Camera, CameraError, ConfigurationError
from fvedge.runtime.video import commands, live_camera, process
from fvedge.runtime.video.settings import CameraSettings

NOISE_PIPELINE = "gstreamer:videotestsrc is-live=true pattern=snow"
# Writes YUV 4:2:0 frames whose luma is the --shutter value plus 0 or 1.
FAKE_RPICAM_SCRIPT = """
import itertools, os, sys, time
options = dict(zip(sys.argv[1:], sys.argv[2:]))
if options["--camera"] != "0" or "FVEDGE_PASSPHRASE" in os.environ:
    sys.exit("ERROR: *** selected camera is not available ***")
pixel_count = int(options["--width"]) * int(options["--height"])
for index in itertools.count():
    os.write(1, bytes([int(options["--shutter"]) + index % 2]) * pixel_count + bytes(pixel_count // 2))
    time.sleep(0.03)
"""


@pytest.fixture
def child_processes(monkeypatch):
    """The processes started during the test, all of which must have been reaped when it ends."""
    processes, start_process = [], subprocess.Popen

    def record_process(*arguments, **options):
        processes.append(start_process(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    monkeypatch.setattr(live_camera, "RECONNECT_DELAY_S", 0.25)
    yield processes
    assert all(child.returncode is not None for child in processes)


@pytest.fixture
def fake_rpicam(monkeypatch, tmp_path):
    (tmp_path / "rpicam-vid").write_text(f"#!{sys.executable}{FAKE_RPICAM_SCRIPT}")
    (tmp_path / "rpicam-vid").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FVEDGE_PASSPHRASE", "secret")


def test_gstreamer_frames_are_aligned_despite_stdout_messages(child_processes):
    pipeline = "gstreamer:videotestsrc is-live=true pattern=snow ! tee name=t ! queue ! fdsink fd=1 t. ! queue"
    with Camera(
        pipeline + " ! compositor background=black sink_0::xpos=160 ! video/x-raw,width=320,height=240"
    ) as camera:
        for _ in range(3):
            frame = wait_for_tick(camera, has_frame).frame
            assert frame.shape == (480, 640)
            assert frame[:, :300].max() < 20 < frame[:, 340:].std()


@pytest.mark.parametrize(
    ("signal_number", "expected_message"),
    [(signal.SIGKILL, "was killed by signal 9"), (signal.SIGSTOP, "wrote no complete frame")],
)
def test_gstreamer_is_restarted_after_failure(child_processes, signal_number, expected_message):
    with Camera(NOISE_PIPELINE, resolution=(320, 240)) as camera:
        wait_for_tick(camera, has_frame)
        os.kill(child_processes[-1].pid, signal_number)
        wait_for_tick(camera, lambda _: expected_message in (camera.fault or ""))
        assert wait_for_tick(camera, has_frame).frame.shape == (240, 320)
    assert len(child_processes) >= 2


def test_gstreamer_error_omits_pipeline(child_processes):
    with pytest.raises(CameraError, match=r"gstreamer:<redacted> failed: its process exited with status 1") as error:
        Camera("gstreamer:videotestsrc pattern=secret")
    assert "secret" not in str(error.value)


def test_command_is_not_interpreted_by_shell(child_processes, tmp_path):
    with pytest.raises(CameraError, match="exited with status 0"):
        Camera(f"command:echo $(touch {tmp_path}/first) ; touch {tmp_path}/second > {tmp_path}/third")
    assert not list(tmp_path.iterdir())


def test_command_without_output_is_stopped(child_processes, monkeypatch):
    monkeypatch.setattr(process, "FIRST_FRAME_TIMEOUT_S", 0.1)
    with pytest.raises(CameraError, match="wrote no complete frame"):
        Camera("command:sleep 60")


def test_command_reads_16_bit_frames(child_processes):
    script = "import os\nwhile True: os.write(1, b'\\xff\\x03' * {width} + bytes(2 * {width} * 30) + b'\\0\\0' * 63"
    script += " + bytes([os.urandom(1)[0], 0]))"
    with Camera(
        f"command:{sys.executable} -c {shlex.quote(script)}", resolution=(64, 32), pixel_format="Y16"
    ) as camera:
        assert wait_for_tick(camera, has_frame).frame[:2, 0].tolist() == [255, 0]


def test_missing_program_is_waited_for(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with Camera("argus:0", wait=True) as camera:
        assert camera.fault.startswith("Camera argus:0 cannot start gst-launch-1.0")


def test_rpicam_is_restarted_with_new_exposure(fake_rpicam, child_processes):
    with Camera("rpicam:0", exposure=100, resolution=(128, 96)) as camera:
        assert set(wait_for_tick(camera, has_frame).frame.ravel()) in ({100}, {101})
        camera.set_exposure(50)
        wait_for_tick(camera, lambda tick: has_frame(tick) and 50 <= tick.frame.min() <= tick.frame.max() <= 51)


def test_rpicam_error_is_quoted(fake_rpicam):
    with pytest.raises(CameraError, match=r"rpicam:1 failed.*status 1.*selected camera is not available"):
        Camera("rpicam:1")


def test_argus_pipeline_lacks_only_nvidia_elements():
    command = commands.build_command("argus:1", CameraSettings(exposure=5000, gain=2))
    assert {"sensor-id=1", "exposuretimerange=5000000 5000000", "gainrange=2 2"} <= set(command.arguments)
    # Each NVIDIA element and property is replaced by a standard one, so that GStreamer parses the rest.
    replacements = {"nvarguscamerasrc": "videotestsrc", "sensor-id=1": "num-buffers=2", "nvvidconv": "videoconvert"}
    arguments = [
        replacements.get(argument, argument).replace("(memory:NVMM)", "").replace("{fd}", "1")
        for argument in command.arguments
        if not argument.startswith(("tnr-", "ee-", "gainrange", "ispdigital"))
    ]
    arguments = [argument.replace("exposuretimerange", "name") for argument in arguments]
    assert len(subprocess.check_output(arguments)) == 2 * command.frame_byte_count


@pytest.mark.parametrize(
    ("source", "settings", "expected_message"),
    [
        ("rpicam:", {}, "camera index"),
        ("argus:0 ! fakesink", {}, "camera index"),
        ("rpicam:0", {"resolution": (800, 600)}, "multiple of 128"),
        (NOISE_PIPELINE, {"resolution": (322, 240)}, "multiple of 4"),
        ("command:", {}, "must have a command"),
        ("command:cat 'file", {}, "unclosed quotation"),
        ("command:cat {gain}", {}, "gain is not set"),
        ("command:cat", {"pixel_format": "MJPG"}, "pixel_format must be one of"),
    ],
)
def test_invalid_command_is_rejected(source, settings, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        Camera(source, wait=True, **settings)
