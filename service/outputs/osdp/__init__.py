"""OSDP output: emulation of a card reader with secure channel, using libosdp."""

from fvedge.runtime.errors import MissingDependencyError

try:
    from fvedge.service.outputs.osdp.output import OsdpOutput
except ImportError as error:
    raise MissingDependencyError(
        "The OSDP output requires libosdp 4 and Python 3.11 or later; install it with `pip install 'fvedge[osdp]'`."
    ) from error

__all__ = ["OsdpOutput"]
