"""Construction of the configured outputs. Each vendor library is imported only if its output is enabled."""

from collections.abc import Iterator
from pathlib import Path

from fvedge.runtime.gallery import GalleryStorage
from fvedge.service.config import Config
from fvedge.service.outputs.base import Output


def open_relay(config: Config) -> Iterator[Output]:
    """Open the relay in its locked state.

    Args:
        config: The service configuration.

    Yields:
        The relay, if `config` has a `[relay]` section. The caller closes it.

    Raises:
        ConfigurationError: The line cannot be requested, or gpiod is not installed.
    """
    if config.relay:
        from fvedge.service.outputs.relay import RelayOutput

        yield RelayOutput(config.relay)


def open_remote_outputs(config: Config, home: Path, gallery: GalleryStorage) -> Iterator[Output]:
    """Open the enabled OSDP and MQTT outputs, one at a time.

    Args:
        config: The service configuration.
        home: Data directory.
        gallery: The gallery in `home`.

    Yields:
        Each open output. The caller closes it, even if a later one fails to open.

    Raises:
        ConfigurationError: A device or a file cannot be opened, or a required library is not installed.
    """
    if config.osdp:
        from fvedge.service.outputs.osdp import OsdpOutput

        yield OsdpOutput(config.osdp, home, gallery)
    if config.mqtt:
        from fvedge.service.outputs.mqtt import MqttOutput

        yield MqttOutput(config.mqtt, instance_name=str(home.absolute()))
