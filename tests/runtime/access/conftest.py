import pytest

from fvedge.runtime import Gallery


@pytest.fixture
def gallery(bundled_model):
    with Gallery(model=bundled_model) as gallery:
        yield gallery
