import inspect
import re

import pytest
from helpers import REPOSITORY_ROOT

from fvedge.runtime import Recognizer, Watch

GUIDE = (REPOSITORY_ROOT / "docs" / "library.md").read_text()
CALLABLES = {"Recognizer": Recognizer, "Watch": Watch, "watch.enroll": Watch.enroll, **vars(Watch), **vars(Recognizer)}
SIGNATURES = [match for match in re.findall(r"`([\w.]+)\(([^`.][^`]*)\)`", GUIDE) if match[0] in CALLABLES]


@pytest.mark.parametrize(("name", "arguments"), SIGNATURES)
def test_documented_parameter_names_match_code(name, arguments):
    documented_names = [argument.split("=")[0] for argument in arguments.split(", ") if argument != "*"]
    actual_names = [parameter for parameter in inspect.signature(CALLABLES[name]).parameters if parameter != "self"]
    assert documented_names == actual_names[: len(documented_names)]
