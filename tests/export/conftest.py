import pytest


@pytest.fixture(autouse=True)
def _isolate_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))
