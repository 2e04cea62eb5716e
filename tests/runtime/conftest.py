import pytest
from helpers import render_enrollment_frames

from fvedge.runtime import Recognizer
from fvedge.runtime.inference import Model


@pytest.fixture(scope="session")
def bundled_model():
    return Model.load()


@pytest.fixture(scope="session")
def other_model(bundled_model):
    """The bundled networks with a different digest: the ONNX file has one more field, its doc_string."""
    return Model(bundled_model.data + b"\x32\x05other")


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def recognizer(home, bundled_model):
    """A recognizer in `home`, with finger seed 1 enrolled as ada and finger seed 2 as bob."""
    with Recognizer(home, model=bundled_model) as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1), "right index")
        recognizer.enroll("bob", render_enrollment_frames(2), "right index")
        yield recognizer
