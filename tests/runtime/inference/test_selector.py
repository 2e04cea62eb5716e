"""Backend selection and failover, with fake backends. No GPU code runs in these tests."""

import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import BackendError, UnusableFrameError
from fvedge.runtime.inference.selector import MAX_RESTARTS, BackendSelector

TEST_INPUT = np.arange(4.0)
EXPECTED_OUTPUT = [0, 2, 4, 6]


@dataclass
class FakeBackend:
    name: str = "gpu"
    factor: float = 2
    latency_s: float = 0
    should_fail: bool = False
    is_closed: bool = False

    def __call__(self, values):
        if self.should_fail:
            raise RuntimeError("device lost")
        if self.latency_s:
            time.sleep(self.latency_s)
        return [values * self.factor]

    def close(self):
        self.is_closed = True


def create_selector(is_explicit=False, in_background=False, **factories):
    selector = BackendSelector(FakeBackend("cpu", latency_s=0.001), lambda backend: backend(TEST_INPUT), 0.01)
    selector.select_backend(factories, is_explicit=is_explicit, in_background=in_background)
    return selector


def raise_import_error():
    raise ImportError("libnvinfer.so.10: cannot open shared object file")


@pytest.mark.parametrize("factor", [2.1, np.nan])
def test_selector_skips_invalid_backends(factor, caplog):
    inaccurate = FakeBackend("inaccurate", factor)
    selector = create_selector(inaccurate=lambda: inaccurate, missing=raise_import_error, gpu=FakeBackend)
    assert selector.name == "gpu"
    assert inaccurate.is_closed
    assert "inaccurate is not used, because its output on the test input differs" in caplog.text
    assert "libnvinfer" in selector.status_messages["missing"]


def test_selector_uses_slower_backend_only_if_explicit():
    assert create_selector(gpu=lambda: FakeBackend(latency_s=0.02)).name == "cpu"
    assert create_selector(is_explicit=True, gpu=lambda: FakeBackend(latency_s=0.002)).name == "gpu"


@pytest.mark.parametrize("factory", [raise_import_error, lambda: FakeBackend(factor=3)])
def test_selector_raises_if_explicit_backend_fails(factory):
    with pytest.raises(BackendError, match="gpu cannot run"):
        create_selector(is_explicit=True, gpu=factory)


@pytest.mark.parametrize("factory", [raise_import_error, lambda: FakeBackend(factor=3)])
def test_selector_defers_background_startup_error(factory):
    selector = create_selector(is_explicit=True, in_background=True, gpu=factory)
    selector.wait_for_selection()
    with pytest.raises(BackendError, match="gpu cannot run"):
        selector(TEST_INPUT)


def test_selector_uses_cpu_during_background_selection():
    build_finished = threading.Event()
    selector = create_selector(in_background=True, gpu=lambda: build_finished.wait(30) and FakeBackend())
    assert (selector.name, selector(TEST_INPUT)[0].tolist()) == ("cpu", EXPECTED_OUTPUT)
    build_finished.set()
    selector.wait_for_selection()
    assert selector.name == "gpu"


def test_selector_restarts_failed_backend_up_to_limit():
    backends = []
    selector = create_selector(gpu=lambda: backends.append(FakeBackend()) or backends[-1])
    for _ in range(MAX_RESTARTS + 1):
        assert selector.name == "gpu"
        backends[-1].should_fail = True
        with pytest.raises(UnusableFrameError) as error:
            selector(TEST_INPUT)
        assert error.value.reason is Reason.FAULT
        assert selector(TEST_INPUT)[0].tolist() == EXPECTED_OUTPUT
        selector.wait_for_selection()
    assert selector.name == "cpu"
    assert all(backend.is_closed for backend in backends)
