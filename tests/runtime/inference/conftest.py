import pytest

from fvedge.runtime.inference.model import Model


@pytest.fixture(scope="package")
def model():
    return Model.load()


@pytest.fixture(scope="package", autouse=True)
def private_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
