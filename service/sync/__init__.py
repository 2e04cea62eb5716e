"""Sync of a site's galleries through NATS JetStream. Only `server`, and the modules that import it, need `nats-py`."""

from fvedge.service.sync.site_key import KEY_FILE_NAME
from fvedge.service.sync.status import DoorStatus, SyncStatus
from fvedge.service.sync.supervisor import SyncSupervisor, is_agent_running, read_connection_error

__all__ = ["KEY_FILE_NAME", "DoorStatus", "SyncStatus", "SyncSupervisor", "is_agent_running", "read_connection_error"]
