"""Real encoded streams and loopback servers for the camera tests."""

import itertools
import math
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager

import cv2
import numpy as np

from fvedge.simulator import Sensor

FRAME_RATE = 15
SENSOR = Sensor(size=(240, 320))
EMPTY_FRAME = SENSOR.empty(0)
MULTIPART_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n"
_NOISE = np.random.default_rng(0).normal(0, 1, 2 * EMPTY_FRAME.size).astype(np.float32)


def add_noise(frame, index):
    noise = _NOISE[index * 997 % frame.size :][: frame.size].reshape(frame.shape)
    return np.rint(frame + noise).clip(0, 255).astype(np.uint8)


def encode_h264(frames, options, container="mpegts"):
    command = f"ffmpeg -v error -f rawvideo -pix_fmt gray -s 320x240 -r {FRAME_RATE} -i - -threads 1 -c:v libx264"
    command += f" -preset veryfast -tune zerolatency -pix_fmt yuv420p -sc_threshold 0 {options} -f {container} -"
    return subprocess.check_output(command.split(), input=np.array(frames).tobytes())


def split_mpegts(data):
    """Return one chunk for each frame. A frame starts at a packet of PID 0x100 with the payload start flag."""
    offsets = [offset for offset in range(0, len(data), 188) if data[offset + 1 : offset + 3] == b"\x41\x00"]
    return [data[start:end] for start, end in itertools.pairwise([0, *offsets[1:], len(data)])]


def encode_jpeg(frame):
    return cv2.imencode(".jpg", frame)[1].tobytes()


@contextmanager
def serve_tcp(handle_connection):
    """Call `handle_connection(socket)` for each connection, and yield the address as host:port."""
    with socketserver.ThreadingTCPServer(
        ("127.0.0.1", 0), lambda connection, *_: handle_connection(connection)
    ) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class LiveLink:
    """Sends each chunk from its capture time on, and queues what exceeds `bytes_per_second`."""

    def __init__(self, chunks, header=b"", bytes_per_second=math.inf):
        self.chunks, self.header, self.bytes_per_second = chunks, header, bytes_per_second
        self.start_time = None

    def send_stream(self, connection):
        self.start_time = self.start_time or time.monotonic()
        if self.header:
            connection.recv(4096)
            connection.sendall(self.header)
        for index in range(int((time.monotonic() - self.start_time) * FRAME_RATE), len(self.chunks)):
            time.sleep(max(self.start_time + index / FRAME_RATE - time.monotonic(), 0))
            chunk = self.chunks[index]
            packet_size = len(chunk) if self.bytes_per_second == math.inf else 1400
            for offset in range(0, len(chunk), packet_size):
                packet = chunk[offset : offset + packet_size]
                time.sleep(len(packet) / self.bytes_per_second)
                connection.sendall(packet)


def wait_for_tick(camera, predicate, timeout_s=40):
    deadline = time.monotonic() + timeout_s
    for tick in camera.ticks():
        assert time.monotonic() < deadline, f"no matching tick within {timeout_s} s; fault: {camera.fault}"
        if predicate(tick):
            return tick
    raise AssertionError("the camera was closed before a matching tick")


def has_frame(tick):
    return tick.frame is not None
