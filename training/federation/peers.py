"""A client's list of the federation's members, which decides whether it masks its weights, and with whom."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from fvedge.runtime.errors import ConfigurationError, StorageError
from fvedge.runtime.utils.files import write_atomically
from fvedge.training.federation.keys import compute_fingerprint, read_public_key

MIN_SECURE_CLIENT_COUNT = 3  # each of two clients could subtract its own update from the sum
PEERS_FILE_NAME = "peers.json"
UNMASKED_WARNING = (
    f"Secure aggregation is off, because fewer than {MIN_SECURE_CLIENT_COUNT} clients are registered: "
    "the server sees each client's weights."
)


class PeerList:
    """The keys that a client trusts. Without `peer_key_paths`, it pins the server's first list of three or more.

    Args:
        own_key: The client's PEM public key.
        peer_key_paths: The other clients' NAME.pub files, obtained out of band. May be empty.
        output_directory: Stores the pinned keys, so that they also apply after a restart.

    Attributes:
        trusted_keys: PEM keys, including `own_key`. Unless it is empty, the client never sends unmasked weights.

    Raises:
        ConfigurationError: A key file is invalid, or there is only one peer.
        StorageError: The file of pinned keys is corrupt.
    """

    def __init__(self, own_key: bytes, peer_key_paths: Sequence[Path], output_directory: Path) -> None:
        self._own_key, self._path = own_key, output_directory / PEERS_FILE_NAME
        self._is_verified = bool(peer_key_paths)
        if peer_key_paths:
            self.trusted_keys = frozenset([own_key, *map(read_public_key, peer_key_paths)])
            if (peer_count := len(self.trusted_keys) - 1) < MIN_SECURE_CLIENT_COUNT - 1:
                raise ConfigurationError(
                    f"--peer must name at least {MIN_SECURE_CLIENT_COUNT - 1} other clients, got {peer_count}; "
                    "repeat it for each."
                )
        else:
            self.trusted_keys = self._read_pinned_keys()

    def check_server_keys(self, server_keys: frozenset[bytes]) -> None:
        """Compare the server's registered keys with the trusted ones, and print whether the weights will be masked.

        Raises:
            ConfigurationError: The client requires masking, and the server lists too few keys, or an untrusted one.
        """
        if len(server_keys) < MIN_SECURE_CLIENT_COUNT:
            if self.trusted_keys:
                raise ConfigurationError(
                    f"This client requires secure aggregation, but the server lists {len(server_keys)} clients instead "
                    f"of at least {MIN_SECURE_CLIENT_COUNT}; ask the operator to register the others. To send unmasked "
                    f"weights, omit --peer and delete any {self._path}."
                )
            print(UNMASKED_WARNING, file=sys.stderr, flush=True)
            return
        self.trusted_keys = self.trusted_keys or server_keys
        if untrusted_keys := server_keys - self.trusted_keys:
            raise ConfigurationError(
                f"The server lists a client that this one does not trust, with fingerprint "
                f"{compute_fingerprint(min(untrusted_keys))}; verify it, and pass every other client's key with --peer."
            )
        write_atomically(self._path, json.dumps(sorted(key.decode() for key in self.trusted_keys)).encode())
        fingerprints = ", ".join(sorted(map(compute_fingerprint, server_keys - {self._own_key})))
        advice = "" if self._is_verified else " The server supplied them; verify them out of band, or use --peer."
        print(f"Secure aggregation is on. Peer fingerprints: {fingerprints}.{advice}", file=sys.stderr, flush=True)

    def _read_pinned_keys(self) -> frozenset[bytes]:
        try:
            return frozenset(key.encode() for key in json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return frozenset()
        except (ValueError, TypeError, AttributeError) as error:
            raise StorageError(f"{self._path} is corrupt; pass every other client's key with --peer.") from error
