import pytest

from fvedge.privacy import protect
from fvedge.simulator import Fingerprint


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FVEDGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def fingerprint():
    gray = Fingerprint(1).capture(0)
    gray.flags.writeable = False
    return gray


@pytest.fixture(scope="session")
def release(fingerprint):
    return protect(fingerprint)
