"""Destinations of events: a relay, an MQTT broker, an OSDP panel, stdout, or a custom `Output`."""

from fvedge.service.outputs.base import GRANT_LIFETIME_S, Message, Output, OutputError, UndeliverableGrantError
from fvedge.service.outputs.factory import open_relay, open_remote_outputs
from fvedge.service.outputs.json_lines import JsonLinesOutput
from fvedge.service.outputs.panel_commands import BuzzerCommand, LedCommand, LedPattern, PanelCommand
from fvedge.service.outputs.worker import OutputWorker

__all__ = [
    "GRANT_LIFETIME_S",
    "BuzzerCommand",
    "JsonLinesOutput",
    "LedCommand",
    "LedPattern",
    "Message",
    "Output",
    "OutputError",
    "OutputWorker",
    "PanelCommand",
    "UndeliverableGrantError",
    "open_relay",
    "open_remote_outputs",
]
