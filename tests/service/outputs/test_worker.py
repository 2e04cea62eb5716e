import threading
from contextlib import closing

import pytest
from helpers import wait_until

from fvedge.service.outputs import Output, OutputError, OutputWorker, UndeliverableGrantError


class ScriptedOutput(Output):
    """Blocks until `is_unblocked` is set, and then raises `send_error`."""

    def __init__(self):
        self.send_error = self.check_error = None
        self.is_unblocked = threading.Event()
        self.is_unblocked.set()

    def send(self, message):
        self.is_unblocked.wait()
        if self.send_error:
            raise self.send_error

    def check(self):
        if self.check_error:
            raise self.check_error


@pytest.fixture
def undelivered_errors():
    return []


@pytest.fixture
def worker(undelivered_errors):
    with closing(OutputWorker(ScriptedOutput(), lambda _, error: undelivered_errors.append(error))) as worker:
        yield worker


def test_worker_error_follows_check(worker):
    worker.output.check_error = OutputError("disconnected")
    wait_until(lambda: worker.error_message == "disconnected")
    worker.output.check_error = None
    wait_until(lambda: worker.error_message is None)


def test_worker_clears_send_error_without_another_grant(worker, undelivered_errors, make_grant, monkeypatch):
    monkeypatch.setattr("fvedge.service.outputs.worker.SEND_ERROR_DURATION_S", 0.05)
    worker.output.send_error = OutputError("timeout")
    worker.enqueue_message(make_grant())
    wait_until(lambda: undelivered_errors == ["output: timeout"] and worker.error_message is None)


def test_worker_stays_healthy_after_undeliverable_grant(worker, undelivered_errors, make_grant):
    worker.output.send_error = UndeliverableGrantError("no card")
    worker.enqueue_message(make_grant())
    wait_until(lambda: undelivered_errors)
    assert worker.error_message is None


def test_worker_reports_each_grant_of_blocked_output_once(worker, undelivered_errors, make_grant, monkeypatch):
    monkeypatch.setattr("fvedge.service.outputs.worker.GRANT_GRACE_PERIOD_S", 0)
    worker.output.is_unblocked.clear()
    for _ in range(2):
        worker.enqueue_message(make_grant(lifetime_s=0.1))
    wait_until(lambda: worker.report_overdue_grants() or len(undelivered_errors) == 2)
    worker.output.is_unblocked.set()
    worker.close()
    assert len(undelivered_errors) == 2


def test_worker_redacts_url_in_error(worker, undelivered_errors, make_grant):
    worker.output.send_error = OSError("POST http://front:secret@127.0.0.1:8080/secret?token=secret failed")
    worker.enqueue_message(make_grant())
    assert wait_until(lambda: undelivered_errors) == ["output: OSError: POST http://127.0.0.1:8080 failed"]
