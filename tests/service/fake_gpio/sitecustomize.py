"""Replaces `gpiod.request_lines` in subprocesses with a fake that appends each write to the chip file as JSON.

The real `gpiod.LineSettings` is used. As on a Raspberry Pi, the line keeps its level when it is released. An input line
follows the output's level, unless the file `<chip>.input` contains a fixed level.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import gpiod


@contextmanager
def request_lines(path, config, consumer=None):
    settings, *input_settings = config.values()
    assert settings.direction is gpiod.line.Direction.OUTPUT
    Path(path).stat()  # Raises FileNotFoundError for a missing chip.

    def set_value(_line_offset, value):
        with Path(path).open("a") as chip_file:
            print(json.dumps({"level": value.value ^ settings.active_low, "pid": os.getpid()}), file=chip_file)

    def get_value(_line_offset):
        fixed_level_path = Path(f"{path}.input")
        output_level = json.loads(Path(path).read_text().splitlines()[-1])["level"]
        level = int(fixed_level_path.read_text()) if fixed_level_path.exists() else output_level
        return gpiod.line.Value(level ^ input_settings[0].active_low)

    set_value(None, settings.output_value)
    yield SimpleNamespace(set_value=set_value, get_value=get_value)


gpiod.request_lines = request_lines
