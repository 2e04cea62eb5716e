import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from helpers import REPOSITORY_ROOT

from fvedge.simulator import Finger, Fingerprint, Sensor


def get_code_blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (REPOSITORY_ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL
    )


@pytest.fixture
def run_program(tmp_path):
    """Return a function that runs a program in a directory with the files that the README uses."""
    sensor, ada = Sensor(), Finger(1)
    for seed, name in enumerate(("ada-1", "ada-2", "ada-3", "probe")):
        cv2.imwrite(str(tmp_path / f"{name}.png"), sensor.capture(ada, seed))
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate([sensor.empty(0)] + [sensor.capture(ada, 4)] * 3 + [sensor.empty(1)] * 3):
        cv2.imwrite(str(tmp_path / f"frames/{index}.png"), frame)
    cv2.imwrite(str(tmp_path / "thumb.png"), Fingerprint(1).capture(0))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FVEDGE_HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def test_readme_commands_succeed(run_program, tmp_path):
    output = run_program("sh", "-ec", "".join(get_code_blocks("sh")))
    assert '"event": "granted", "person": "ada"' in output
    assert (tmp_path / "exported/model.onnx").exists()
    assert len(list(tmp_path.glob("outbox/*.png"))) == 1


def test_readme_python_example_grants_once(run_program):
    (sample,) = get_code_blocks("python")
    assert run_program(sys.executable, "-c", sample) == "unlock for ada\n"


@pytest.mark.parametrize(
    "page", [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_documentation_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_api_reference_is_current():
    pytest.importorskip("griffe")
    generate_reference = runpy.run_path(REPOSITORY_ROOT / "docs/generate_api.py")["generate_reference"]
    assert (REPOSITORY_ROOT / "docs/api.md").read_text() == generate_reference(), "run `make docs`"
