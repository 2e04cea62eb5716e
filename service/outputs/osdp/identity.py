"""The identity that the reader reports in osdp_PDID."""

import hashlib
import re
import socket
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from osdp import PdId

from fvedge.service.config import OsdpConfig

# The board's serial number is preferred, because devices that are flashed from one image may share a machine ID.
DEVICE_ID_PATHS = (Path("/sys/firmware/devicetree/base/serial-number"), Path("/etc/machine-id"))


def create_identity(config: OsdpConfig) -> PdId:
    """Return the configured identity. The firmware version is that of fvedge.

    Args:
        config: The `[osdp]` section. Without `serial_number`, one is derived from this device and `address`.
    """
    digest = hashlib.sha256(b"fvedge osdp %d %s" % (config.address, _read_device_id())).digest()
    return PdId(
        model=config.model_number,
        # libosdp transmits the least significant byte first, and OSDP requires the first octet of the OUI first.
        vendor_code=int.from_bytes(bytes.fromhex(re.sub("[-:]", "", config.vendor_code)), "little"),
        serial_number=config.serial_number or int.from_bytes(digest[:4], "big"),
        firmware_version=int.from_bytes(bytes(map(int, re.findall(r"\d+", version("fvedge"))[:3])), "big"),
    )


def _read_device_id() -> bytes:
    for path in DEVICE_ID_PATHS:
        with suppress(OSError):
            if device_id := path.read_bytes().strip(b"\0\n"):
                return device_id
    return socket.gethostname().encode()
