"""The connection to NATS JetStream. Values are plaintext on this side of the interface, and ciphertext beyond it."""

import asyncio
import random
import secrets
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from enum import Enum
from typing import NamedTuple

from fvedge.runtime.errors import ConfigurationError, SyncError, require_extra
from fvedge.service.config import SyncConfig, is_loopback, parse_server_address
from fvedge.service.sync.site_key import Membership

with require_extra("sync", "Sync"):
    import nats.errors
    import nats.js.errors
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.js.api import ConsumerConfig, DeliverPolicy, StreamConfig
    from nats.js.kv import KeyValue

REQUEST_TIMEOUT_S = 5.0
EVENT_RETENTION_DAYS = 90

_CONNECT_TIMEOUT_S = 2
_WATCHER_EXPIRY_S = 30
_NATS_ERRORS = (nats.errors.Error, asyncio.TimeoutError, OSError)
_VALUE_OVERHEAD_BYTES = 1024  # headers, padding, nonce and tag


class Bucket(Enum):
    """The key-value buckets of a site."""

    RECORDS = "records"  # people, fingers, tombstones and site records
    CAPTURES = "captures"  # each finger's frames and templates
    DOORS = "doors"  # each door's latest heartbeat
    EVENTS = "events"  # batches of log events, under the sender's device id


_RETENTION_S = EVENT_RETENTION_DAYS * 86400
# The server would unlink a superseded record without overwriting it, so it keeps them all for `erase_revision`.
_STREAM_LIMITS: dict[Bucket, dict[str, int]] = {
    Bucket.RECORDS: {"max_msgs_per_subject": 64},
    Bucket.CAPTURES: {"max_msgs_per_subject": 1},
    Bucket.DOORS: {"max_msgs_per_subject": 1, "max_age": _RETENTION_S},
    Bucket.EVENTS: {"max_msgs_per_subject": 2**31 - 1, "max_age": _RETENTION_S},
}


class Entry(NamedTuple):
    """One revision of a key.

    Attributes:
        key: The key within its bucket.
        revision: Increases with every write to the bucket.
        value: The plaintext, or None if the key was deleted or the value fails authentication.
    """

    key: str
    revision: int
    value: bytes | None


class SiteServer:
    """The buckets of one site. Create it with `connect_to_site`.

    Attributes:
        update_received: Set whenever a watcher receives an entry.
    """

    def __init__(self, client: Client, membership: Membership) -> None:
        self.update_received = asyncio.Event()
        self._client = client
        self._cipher = membership.create_cipher()
        self._replica_count = membership.replica_count
        self._jetstream = client.jetstream(timeout=REQUEST_TIMEOUT_S)
        self._buckets: dict[Bucket, KeyValue] = {}
        self._watcher_tasks: list[asyncio.Task[None]] = []
        self._digest_subject = f"fvedge.{self._cipher.site_id}.digest"

    @property
    def max_value_bytes(self) -> int:
        """The size limit of a plaintext."""
        return self._client.max_payload - _VALUE_OVERHEAD_BYTES

    async def open_buckets(self) -> None:
        """Bind to the buckets, and create those that a new or an emptied server lacks."""
        for bucket in Bucket:
            name = self._get_bucket_name(bucket)
            try:
                self._buckets[bucket] = await self._jetstream.key_value(name)
            except nats.js.errors.BucketNotFoundError:
                # `create_key_value` would deny the deletion of single revisions.
                config = StreamConfig(f"KV_{name}", subjects=[f"$KV.{name}.>"], num_replicas=self._replica_count)
                await self._jetstream.add_stream(config.evolve(**_STREAM_LIMITS[bucket]))
                self._buckets[bucket] = await self._jetstream.key_value(name)

    def check_connection(self) -> None:
        """Raise an error if the server has closed the connection."""
        if self._client.is_closed:
            raise nats.errors.ConnectionClosedError() from self._client.last_error

    async def watch_bucket(self, bucket: Bucket) -> deque[Entry]:
        """Return a queue that has every stored revision, oldest first, and that receives each later one."""
        latest_revision, stored_count = await self.read_state(bucket)
        watcher = await self._buckets[bucket].watch(">", include_history=True, inactive_threshold=_WATCHER_EXPIRY_S)
        entries: deque[Entry] = deque()

        def append_entry(update: KeyValue.Entry | None) -> None:
            if update:
                value = self._cipher.decrypt_value(update.value, bucket.value, update.key)
                entries.append(Entry(update.key, update.revision or 0, value))
                self.update_received.set()

        async def receive_updates() -> None:
            async for update in watcher:
                append_entry(update)

        # The watcher's own end marker can precede entries that are still in transit.
        has_end_marker = False
        while stored_count and not (entries and entries[-1].revision >= latest_revision):
            try:
                append_entry(stored_update := await watcher.updates(REQUEST_TIMEOUT_S))  # type: ignore[no-untyped-call]
                has_end_marker |= stored_update is None
            except nats.errors.TimeoutError:
                if not has_end_marker:
                    raise
                break  # The latest revision has been deleted.
        self._watcher_tasks.append(asyncio.create_task(receive_updates()))
        return entries

    async def read_history(self, bucket: Bucket, start_time: datetime | None) -> AsyncIterator[Entry]:
        """Yield the revisions that the server has received since `start_time`, or all if it is None."""
        prefix = f"$KV.{self._get_bucket_name(bucket)}."
        config = ConsumerConfig(inactive_threshold=_WATCHER_EXPIRY_S)
        if start_time:
            config = config.evolve(deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_time=start_time)
        subscription = await self._jetstream.subscribe(f"{prefix}>", config=config, ordered_consumer=True)
        info = await subscription.consumer_info()
        has_more = bool(info.num_pending or (info.delivered and info.delivered.consumer_seq))
        while has_more:
            message = await subscription.next_msg(REQUEST_TIMEOUT_S)
            key, has_more = message.subject.removeprefix(prefix), message.metadata.num_pending > 0
            value = self._cipher.decrypt_value(message.data, bucket.value, key)
            yield Entry(key, message.metadata.sequence.stream, value)

    async def read_entry(self, bucket: Bucket, key: str) -> Entry | None:
        """Return the latest revision of `key`, or None if there is none."""
        try:
            entry = await self._buckets[bucket].get(key)
        except nats.js.errors.KeyNotFoundError:
            return None
        return Entry(key, entry.revision or 0, self._cipher.decrypt_value(entry.value, bucket.value, key))

    async def put_value(self, bucket: Bucket, key: str, value: bytes) -> None:
        """Store a value, and return once the server has acknowledged it."""
        await self._buckets[bucket].put(key, self._cipher.encrypt_value(value, bucket.value, key))

    async def update_value(self, bucket: Bucket, key: str, value: bytes, expected_revision: int) -> int | None:
        """Store a value and return its revision, or None if `key` is not at `expected_revision` (0 for a new key)."""
        ciphertext = self._cipher.encrypt_value(value, bucket.value, key)
        try:
            return await self._buckets[bucket].update(key, ciphertext, expected_revision)
        except nats.js.errors.KeyWrongLastSequenceError:
            return None

    async def delete_key(self, bucket: Bucket, key: str) -> None:
        """Delete a key, and notify the watchers."""
        await self._buckets[bucket].delete(key)

    async def erase_revision(self, bucket: Bucket, revision: int) -> None:
        """Have the server overwrite one revision in its message store."""
        # These mean that another door has erased it.
        with suppress(nats.js.errors.BadRequestError, nats.js.errors.NotFoundError, nats.js.errors.ServerError):
            await self._jetstream.delete_msg(f"KV_{self._get_bucket_name(bucket)}", revision)

    async def read_state(self, bucket: Bucket) -> tuple[int, int]:
        """Return the bucket's latest revision, and its number of stored revisions."""
        state = (await self._buckets[bucket].status()).stream_info.state
        return state.last_seq, state.messages

    async def list_keys(self, bucket: Bucket) -> set[str]:
        """Return the bucket's keys, without transferring the values."""
        info = await self._jetstream.stream_info(f"KV_{self._get_bucket_name(bucket)}", subjects_filter=">")
        return {subject.rpartition(".")[2] for subject in info.state.subjects or ()}

    async def answer_digest_requests(self, get_digest: Callable[[], str | None]) -> None:
        """Answer each `request_digest` with the result of `get_digest`, unless that is None."""

        async def answer_request(request: Msg) -> None:
            if (digest := get_digest()) and request.reply:
                await request.respond(self._cipher.encrypt_value(digest.encode(), "digest", request.data.hex()))

        await self._client.subscribe(self._digest_subject, cb=answer_request)

    async def request_digest(self) -> str | None:
        """Return the digest of a running door, or None if none answers. A nonce excludes a recorded answer."""
        nonce = secrets.token_bytes(16)
        try:
            reply = await self._client.request(self._digest_subject, nonce, REQUEST_TIMEOUT_S)
        except (nats.errors.NoRespondersError, nats.errors.TimeoutError):
            return None
        return (self._cipher.decrypt_value(reply.data, "digest", nonce.hex()) or b"").decode() or None

    async def close(self) -> None:
        """Stop the watchers, and close the connection."""
        for task in self._watcher_tasks:
            task.cancel()
        with suppress(*_NATS_ERRORS):
            await asyncio.wait_for(self._client.close(), _CONNECT_TIMEOUT_S)

    def _get_bucket_name(self, bucket: Bucket) -> str:
        return f"fvedge-{self._cipher.site_id}-{bucket.value}"


@asynccontextmanager
async def connect_to_site(config: SyncConfig, membership: Membership) -> AsyncIterator[SiteServer]:
    """Connect to one of the configured servers. The connection is not reestablished after a failure.

    Args:
        config: The `[sync]` section.
        membership: This device's membership.

    Yields:
        The site's buckets.

    Raises:
        SyncError: No server accepts the connection, or a request in the block fails.
        ConfigurationError: `ca_file` is unreadable.
    """
    address, client = await _connect_to_any_server(config)
    server = SiteServer(client, membership)
    try:
        await server.open_buckets()
        yield server
    except (nats.errors.Error, asyncio.TimeoutError, ConnectionError) as error:
        raise SyncError(
            f"A request to the sync server {address} failed ({_describe_error(error)}); "
            "check the network, and that JetStream is enabled and has a quorum."
        ) from error
    finally:
        await server.close()


async def _connect_to_any_server(config: SyncConfig) -> tuple[str, Client]:
    errors: deque[Exception] = deque(maxlen=1)

    async def record_error(error: Exception) -> None:
        errors.append(error)  # The client raises only "no servers available" for a socket error.

    failures = []
    for address in random.sample(config.servers, len(config.servers)):
        scheme, host, port = parse_server_address(address)
        uses_tls = scheme == "tls" or config.ca_file or not is_loopback(host)
        tls_context = _create_tls_context(config) if uses_tls else None
        client = Client()
        try:
            await client.connect(
                f"nats://[{host}]:{port}" if ":" in host else f"nats://{host}:{port}",
                error_cb=record_error,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                allow_reconnect=False,  # The client would also connect to any address that a server advertises.
                connect_timeout=_CONNECT_TIMEOUT_S,
                tls=tls_context,
                user=config.username,
                password=config.password.get_secret_value() if config.password else None,
            )
        except _NATS_ERRORS as error:
            failures.append(f"{address}: {_describe_error(errors.pop() if errors else error)}")
        else:
            return address, client
    raise SyncError(f"Cannot connect to the sync server ({'; '.join(failures)}); check it and the [sync] section.")


def _create_tls_context(config: SyncConfig) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=config.ca_file)
    except OSError as error:
        raise ConfigurationError(f"Cannot load {config.ca_file} ({error.strerror}); specify a PEM file.") from error


def _describe_error(error: Exception) -> str:
    return str(error).removeprefix("nats: ") or "timeout"
