"""Every use of Flower: the transport, and secure aggregation with SecAgg+."""

from fvedge.training.federation.flower.secagg_client import UpdateMasker
from fvedge.training.federation.flower.secagg_protocol import is_secagg_message
from fvedge.training.federation.flower.secagg_server import aggregate_securely
from fvedge.training.federation.flower.transport import (
    POLL_INTERVAL_S,
    SHUTDOWN_MESSAGE,
    ClientTransport,
    ServerTransport,
    run_superlink,
    run_supernode,
)

__all__ = [
    "POLL_INTERVAL_S",
    "SHUTDOWN_MESSAGE",
    "ClientTransport",
    "ServerTransport",
    "UpdateMasker",
    "aggregate_securely",
    "is_secagg_message",
    "run_superlink",
    "run_supernode",
]
