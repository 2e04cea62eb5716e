import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import cache, cached_property

import pytest
from helpers import find_free_port, render_enrollment_frames, wait_until

from fvedge.runtime import Gallery, Recognizer
from fvedge.runtime.gallery import changes, encode_frame
from fvedge.service.config import load_config
from fvedge.service.sync.site_file import SiteFile
from fvedge.service.sync.site_key import Membership

NATS_SERVER = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")


class NatsServer:
    """A `nats-server` process on loopback."""

    def __init__(self, directory):
        self.store_directory, self.port, self._process = directory / "jetstream", find_free_port(), None
        self.address, self._config_path = f"127.0.0.1:{self.port}", directory / "nats.conf"

    def start_process(self, **settings):
        self._config_path.write_text(json.dumps({"listen": self.address, **settings}))
        command = [NATS_SERVER, "-c", self._config_path, "-js", "-sd", self.store_directory]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop_process(self):
        self._process.terminate()
        self._process.wait()

    def read_stored_bytes(self):
        return b"".join(path.read_bytes() for path in sorted(self.store_directory.rglob("*.blk")))

    def call_bucket(self, bucket_suffix, function):
        """Return the result of the coroutine `function(bucket)`, for a client that has no site key."""
        import nats

        async def connect_and_call():
            async with await nats.connect(f"nats://{self.address}") as client:
                names = [info.config.name for info in await client.jetstream().streams_info()]
                (name,) = (name for name in names if name.endswith(bucket_suffix))
                return await function(await client.jetstream().key_value(name.removeprefix("KV_")))

        return asyncio.run(connect_and_call())

    def read_values(self, bucket_suffix):
        async def read_all(bucket):
            watcher, values = await bucket.watchall(), {}
            while entry := await watcher.updates(60):
                values[entry.key] = entry.value
            return values

        return self.call_bucket(bucket_suffix, read_all)

    def write_values(self, bucket_suffix, values):
        """Replace all revisions of some keys."""

        async def write_all(bucket):
            for key, value in values.items():
                await bucket._js.purge_stream(bucket._stream, subject=f"{bucket._pre}{key}")
                await bucket.put(key, value)

        self.call_bucket(bucket_suffix, write_all)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as connection:
            return connection.recv(4) == b"INFO"


@cache
def extract_captures(finger_seed):
    frames = render_enrollment_frames(finger_seed)
    with Recognizer(backend="cpu") as recognizer:
        return list(map(encode_frame, frames)), [recognizer.extract(frame).pack() for frame in frames]


class Device:
    """A member of the site that synchronizes only when `synchronize_gallery` is called."""

    def __init__(self, home, stack):
        from fvedge.service.sync.commands import open_agent

        self.home, self._stack = home, stack
        self.gallery = stack.enter_context(Gallery(home))
        self.agent = stack.enter_context(open_agent(home, load_config(home), None))

    @cached_property
    def recognizer(self):
        return self._stack.enter_context(Recognizer(self.home, backend="cpu"))

    def synchronize_gallery(self):
        from fvedge.service.sync.commands import synchronize_now

        return synchronize_now(self.agent)

    def enroll_finger(self, name, finger_seed):
        with self.gallery.store.write_transaction():
            changes.add_finger(self.gallery.store, changes.create_person(name), None, *extract_captures(finger_seed))

    def get_records(self):
        with self.gallery.store.read_transaction() as index:
            return dict(index.records)


@pytest.fixture
def nats_server(tmp_path):
    pytest.importorskip("nats")
    if not NATS_SERVER:
        pytest.skip("nats-server is not installed")
    server = NatsServer(tmp_path)
    server.start_process()
    yield server
    server.stop_process()


@pytest.fixture
def site_file(nats_server):
    return SiteFile(Membership().secret, 1, [nats_server.address], None, None, None)


@pytest.fixture
def add_device(site_file, tmp_path):
    from fvedge.service.sync.joining import JoiningDevice, join_site

    with ExitStack() as stack:

        def join_device(name):
            join_site(JoiningDevice(tmp_path / name, name=name), site_file, trust_server=True)
            return Device(tmp_path / name, stack)

        yield join_device
