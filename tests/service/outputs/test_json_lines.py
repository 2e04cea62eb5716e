import json
import os
import time
from contextlib import closing
from datetime import datetime

import pytest
from output_helpers import get_output_error

from fvedge.runtime import Event
from fvedge.service.outputs import JsonLinesOutput, Message, OutputError


@pytest.fixture
def stdout_reader(monkeypatch):
    """The read end of a pipe that replaces the output's stdout."""
    read_fd, write_fd = os.pipe()
    monkeypatch.setattr("fvedge.service.outputs.json_lines._STDOUT_FILENO", write_fd)
    with closing(os.fdopen(read_fd)) as reader:
        yield reader
    os.close(write_fd)


def test_json_lines_grant_has_published_fields_and_expiry(capfd):
    event = Event("granted", "ada", "right index", "match", time=1798000000.25)
    earliest_expiry = time.time() + 5
    JsonLinesOutput().send(Message(event, card=1001, deadline=time.monotonic() + 5))
    (line,) = capfd.readouterr().out.splitlines()
    fields = json.loads(line)
    assert earliest_expiry - 0.01 <= datetime.fromisoformat(fields["expires"]).timestamp() <= time.time() + 5
    expected_fields = {"event": "granted", "person": "ada", "finger": "right index", "reason": "match", "detail": None}
    assert fields.items() >= (expected_fields | {"time": "2026-12-23T04:26:40.250+00:00"}).items()
    assert 1001 not in fields.values()


def test_json_lines_reports_stalled_reader_until_it_reads(stdout_reader, make_grant):
    output = JsonLinesOutput()
    with pytest.raises(OutputError, match="did not read a grant"):
        output.send(make_grant(lifetime_s=0.05))
    assert "did not read a grant" in get_output_error(output)
    assert datetime.fromisoformat(json.loads(stdout_reader.readline())["expires"]).timestamp() <= time.time()
    output.check()


def test_json_lines_reports_closed_reader(stdout_reader, make_grant):
    stdout_reader.close()
    with pytest.raises(OutputError, match="closed"):
        JsonLinesOutput().send(make_grant())
