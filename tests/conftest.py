import os
from pathlib import Path

import pytest
from hypothesis import settings

# The suite runs in several processes, whose idle OpenMP threads would compete for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _isolate_user_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FVEDGE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("FVEDGE_DATA")):
        pytest.skip("FVEDGE_DATA does not name a directory of real images")
    return Path(directory)
