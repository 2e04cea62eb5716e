"""FedPSFV across machines, with Flower as the transport for the messages of `fvedge.training.fedpsfv`.

Key management is exported here, and works on a base install. The `server` and `client` modules require the
`federation` extra, so import them directly.
"""

from fvedge.training.federation.keys import (
    compute_fingerprint,
    create_client_key,
    create_server_certificate,
    read_public_key,
    register_client,
)

__all__ = [
    "compute_fingerprint",
    "create_client_key",
    "create_server_certificate",
    "read_public_key",
    "register_client",
]
