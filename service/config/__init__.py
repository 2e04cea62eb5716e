"""The service configuration, `fvedge.toml`."""

from fvedge.service.config.loader import CONFIG_FILE_NAME, check_configured_card, load_config, parse_config
from fvedge.service.config.schema import (
    DEFAULT_CONSOLE_PORT,
    CameraConfig,
    Config,
    ConsoleConfig,
    DoorConfig,
    MqttConfig,
    OsdpConfig,
    RelayConfig,
    SyncConfig,
    is_loopback,
    parse_server_address,
)

__all__ = [
    "CONFIG_FILE_NAME",
    "DEFAULT_CONSOLE_PORT",
    "CameraConfig",
    "Config",
    "ConsoleConfig",
    "DoorConfig",
    "MqttConfig",
    "OsdpConfig",
    "RelayConfig",
    "SyncConfig",
    "check_configured_card",
    "is_loopback",
    "load_config",
    "parse_config",
    "parse_server_address",
]
