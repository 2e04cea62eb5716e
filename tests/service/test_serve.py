import json
import os
import pwd
import signal
import subprocess
import sys

import cv2
import pytest
from helpers import FVEDGE_EXECUTABLE, REPOSITORY_ROOT, render_enrollment_frames, render_frame, run_fvedge, wait_until

from fvedge.runtime import Gallery, Reason, Recognizer
from fvedge.simulator import Finger


def parse_decisions(stdout):
    return [(event["event"], event["person"]) for event in map(json.loads, stdout.splitlines())]


def write_video(directory, *finger_seeds):
    """Write a video with one presentation of each finger, and return its path."""
    path = directory / "video.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (640, 480), False)
    for capture_seed, finger_seed in enumerate(finger_seeds, 10):
        for frame in [render_frame(None, 0)] * 5 + [render_frame(finger_seed, capture_seed)] * 15:
            writer.write(frame)
    writer.release()
    return path


def run_example(file_name, *arguments):
    """Run a program in examples/, and return its output lines."""
    command = [sys.executable, REPOSITORY_ROOT / "examples" / file_name, *arguments]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=120).splitlines()


def run_setup(home, unit_directory, camera_source):
    user_name = pwd.getpwuid(os.geteuid()).pw_name
    options = ["--camera", camera_source, "--home", home, "--unit-folder", unit_directory, "--user", user_name]
    result = run_fvedge("setup", *options)
    assert result.returncode == 0, result.stderr


def start_enroll_command(name, stream, home):
    command = [FVEDGE_EXECUTABLE, "enroll", name, "--camera", stream.url, "--home", home]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def relay_home(home, gpio_chip):
    """`home`, with a relay configured on `gpio_chip`."""
    pytest.importorskip("gpiod")
    config_text = f'[relay]\nchip = "{gpio_chip.path}"\nline = 17\nactive_low = false\nseconds = 60\n'
    (home / "fvedge.toml").write_text(config_text)
    return home


def test_serve_enforces_groups_of_configured_door(home, tmp_path):
    (home / "fvedge.toml").write_text('[door]\nname = "front"\ntime_zone = "Europe/Berlin"\n')
    with Recognizer(home) as recognizer:
        recognizer.enroll("bob", render_enrollment_frames(2))
        for name, door_name in (("ada", "front"), ("bob", "back")):
            recognizer.gallery.groups.define_group(door_name, doors=[door_name], schedule=["Mon-Sun"])
            recognizer.gallery.groups.add_member(door_name, name)
    result = run_fvedge("serve", "--camera", write_video(tmp_path, 1, 2), "--home", home)
    assert [json.loads(line)["reason"] for line in result.stdout.splitlines()] == ["match", "no_access_group"]


def test_serve_prints_one_event_per_presentation_of_video(home, tmp_path):
    (home / "fvedge.toml").write_text('[door]\nreader_name = "front"\n')
    result = run_fvedge("serve", "--camera", write_video(tmp_path, 1, 100, 1), "--home", home)
    assert result.returncode == 0
    assert {json.loads(line)["reader"] for line in result.stdout.splitlines()} == {"front"}
    assert parse_decisions(result.stdout) == [("granted", "ada"), ("denied", None), ("granted", "ada")]


def test_serve_reports_missing_camera_in_one_line(home, tmp_path):
    camera_path = tmp_path / "missing-camera"
    result = run_fvedge("serve", "--camera", camera_path, "--home", home)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert str(camera_path) in result.stderr


def test_serve_waits_for_live_camera_and_redacts_its_password(start_service, home, stream):
    stream.state = "disconnected"
    url = stream.url.replace("://", "://front:secret@") + "?token=secret"
    with (home / "fvedge.toml").open("a") as config_file:
        config_file.write(f'[camera]\nsource = "{url}"\n')
    service = start_service("--home", home)
    assert (event := service.read_event())["event"] == "camera_lost"
    stream.state = "playing"
    assert service.read_event()["event"] == "camera_back"
    service.terminate()
    assert "secret" not in f"{event} {service.stderr.read()}"


def test_demo_exits_after_script_without_terminal():
    result = run_fvedge("demo")
    assert result.returncode == 0
    expected_decisions = [("granted", "Ada"), ("denied", None), ("granted", "Grace"), ("denied", None)]
    assert parse_decisions(result.stdout) == expected_decisions


def test_serve_stays_locked_during_stream_failures_and_recovers(start_service, relay_home, gpio_chip, stream):
    service = start_service("--camera", stream.url, "--home", relay_home)
    for failure_state in ("disconnected", "stalled", "frozen"):
        stream.state = failure_state
        stream.camera.present_finger(Finger(1), 0.3)
        assert service.read_event()["event"] == "camera_lost"
        wait_until(lambda: stream.camera.is_empty)
        stream.state = "playing"
        assert service.read_event()["event"] == "camera_back"
    assert gpio_chip.read_levels() == [0]
    stream.camera.present_finger(Finger(1))
    assert service.read_event()["person"] == "ada"
    wait_until(lambda: gpio_chip.read_levels() == [0, 1])
    service.terminate()
    assert service.wait() == 0
    assert gpio_chip.read_levels() == [0, 1, 0]


def test_serve_locks_relay_when_killed_during_pulse(start_service, relay_home, gpio_chip, stream):
    service = start_service("--camera", stream.url, "--home", relay_home)
    stream.camera.present_finger(Finger(1))
    wait_until(lambda: gpio_chip.read_levels() == [0, 1])
    service.send_signal(signal.SIGKILL)
    wait_until(lambda: gpio_chip.read_levels() == [0, 1, 0])


def test_lock_command_locks_unlocked_relay(relay_home, gpio_chip):
    gpio_chip.path.write_text('{"level": 1}\n')
    assert run_fvedge("lock", "--home", relay_home).returncode == 0
    assert gpio_chip.read_levels() == [1, 0]


def test_serve_grants_access_after_setup_and_live_enrollment(start_service, stream, tmp_path):
    home = tmp_path / "100% escaped"
    run_setup(home, tmp_path / "units", stream.url)
    service = start_service("--home", home)
    with start_enroll_command("ada", stream, home) as enroll_process:
        prompts = ""
        for capture_index in range(3):
            while f"[{capture_index}/3] Place" not in prompts:
                prompts += (line := enroll_process.stderr.readline())
                assert line, prompts
            stream.camera.present_finger(Finger(1))
        enroll_process.stderr.read()
    assert enroll_process.returncode == 0
    stream.camera.present_finger(Finger(1))
    assert service.read_event()["person"] == "ada"
    with Gallery(home) as gallery:
        assert [event.event for event in gallery.log.events(person="ada")] == ["granted", "enrolled"]
    run_setup(home, tmp_path / "units", stream.url)  # Setup can be repeated while the service runs.


def test_serve_cancels_enrollment_when_client_is_killed(start_service, home, stream):
    service = start_service("--camera", stream.url, "--home", home)
    with start_enroll_command("cy", stream, home) as enroll_process:
        assert "[0/3]" in enroll_process.stderr.readline()
        enroll_process.kill()
    for _ in range(6):
        stream.camera.present_finger(Finger(100))
    assert service.read_event()["event"] == "denied"
    with Gallery(home) as gallery:
        assert "cy" not in gallery


def test_embedded_example_prints_decisions(home, tmp_path):
    lines = run_example("embedded_door.py", home, write_video(tmp_path, 1, 100))
    assert lines == ["Unlock for ada.", Reason.UNKNOWN.advice]


def test_custom_output_example_receives_grant_and_is_closed(home, tmp_path):
    (home / "fvedge.toml").write_text(f'[camera]\nsource = "{write_video(tmp_path, 100, 1)}"\n')
    assert run_example("custom_output.py", home) == ["One turn for ada, card 1001.", "Turnstile locked."]
