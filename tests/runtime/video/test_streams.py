import base64
import io
import itertools

import pytest
from video_streams import (
    EMPTY_FRAME,
    FRAME_RATE,
    MULTIPART_HEADER,
    LiveLink,
    add_noise,
    encode_h264,
    encode_jpeg,
    has_frame,
    serve_tcp,
    split_mpegts,
    wait_for_tick,
)

from fvedge.runtime import Camera, CameraError, ConfigurationError
from fvedge.runtime.video import mjpeg

JPEGS = [encode_jpeg(add_noise(EMPTY_FRAME, index)) for index in range(20)]
PART_FORMATS = {
    "no_leading_boundary": b"Content-Type: image/jpeg\r\n\r\n%b\r\n--frame\r\n",
    "wrong_boundary_and_length": b"--other\nContent-Length: 5\n\n%b\n",
    "no_headers": b"%b",
}


def serve_response(response):
    def send_response(connection):
        connection.recv(4096)
        connection.sendall(response)

    return serve_tcp(send_response)


def assert_is_empty_frame(frame):
    assert abs(frame.astype(int) - EMPTY_FRAME).mean() < 3


@pytest.mark.parametrize("part_format", PART_FORMATS)
def test_malformed_multipart_stream_plays(part_format):
    link = LiveLink([PART_FORMATS[part_format] % jpeg for jpeg in JPEGS] * 30, MULTIPART_HEADER)
    with serve_tcp(link.send_stream) as address, Camera(f"http://{address}/video") as camera:
        assert_is_empty_frame(wait_for_tick(camera, has_frame).frame)


def test_snapshot_url_with_password_plays():
    jpegs = itertools.cycle(JPEGS)

    def send_snapshot(connection):
        if base64.b64encode(b"admin:p@ss/word") in connection.recv(4096):
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: image/jpeg\r\n\r\n" + next(jpegs))
        else:
            connection.sendall(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')

    with serve_tcp(send_snapshot) as address:
        with Camera(f"http://admin:p@ss%2Fword@{address}/snapshot.jpg", exposure=1) as camera:
            assert_is_empty_frame(wait_for_tick(camera, has_frame).frame)
            assert "cannot be set through a URL" in camera.warnings[0]
            with pytest.raises(ConfigurationError, match="no gain control"):
                camera.set_gain(2)
        with pytest.raises(CameraError, match=rf"http://{address} \(HTTP status 401\); check the credentials"):
            Camera(f"http://admin:wrong@{address}/snapshot.jpg")


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (b"HTTP/1.0 404 secret\r\n\r\n", "HTTP status 404"),
        (b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<html>", "returns a web page"),
        (b"HTTP/1.0 200 OK\r\nContent-Type: image/jpeg\r\n\r\nsecret", "not a valid image"),
        (b"secret\r\n", "Cannot open the stream"),
    ],
)
def test_http_error_names_cause_without_secrets(response, expected_message):
    with (
        serve_response(response) as address,
        pytest.raises(CameraError, match=expected_message) as error,
        Camera(f"http://admin:secret@{address}/secret path?key=secret") as camera,
    ):
        camera.read()
    assert "secret" not in str(error.value)


def test_parser_skips_exif_thumbnail_and_reads_timestamp():
    thumbnail = encode_jpeg(EMPTY_FRAME[:32, :32])
    jpeg = JPEGS[0][:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + JPEGS[0][2:]
    stream = io.BytesIO(b"--frame\r\nX-Timestamp: 12.500000\r\n\r\n" + jpeg + b"\r\n--frame\r\n\r\n" + JPEGS[1])
    parser = mjpeg.MjpegParser(lambda: stream.read(7))
    assert [parser.read_part()[:2] for _ in range(2)] == [(jpeg, 12.5), (JPEGS[1], None)]


def test_parser_limits_frame_size(monkeypatch):
    monkeypatch.setattr(mjpeg, "MAX_FRAME_BYTES", 1000)
    with pytest.raises(OverflowError):
        mjpeg.MjpegParser(lambda: bytes(100)).read_part()


def test_throttled_h264_stream_yields_capture_times_and_reports_delay():
    frames = [add_noise(EMPTY_FRAME, index) for index in range(40 * FRAME_RATE)]
    for index, frame in enumerate(frames):  # each of 10 squares encodes one bit of the frame index
        frame[:32] = [255 * (index >> column // 32 & 1) for column in range(320)]
    link = LiveLink(split_mpegts(encode_h264(frames, "-preset ultrafast -crf 28 -g 15")))

    def check_capture_time(tick):
        if has_frame(tick):
            index = sum(int(tick.frame[16, 16 + 32 * bit] > 128) << bit for bit in range(10))
            assert tick.arrived == pytest.approx(link.start_time + index / FRAME_RATE, abs=0.6)
        return camera.fault and "delayed" in camera.fault

    with serve_tcp(link.send_stream) as address, Camera(f"tcp://{address}") as camera:
        check_capture_time(wait_for_tick(camera, has_frame))
        link.bytes_per_second = sum(map(len, link.chunks)) / 40 / 3
        wait_for_tick(camera, check_capture_time)
        link.bytes_per_second = float("inf")
        check_capture_time(wait_for_tick(camera, has_frame))
