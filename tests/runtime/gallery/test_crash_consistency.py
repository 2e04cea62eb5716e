import subprocess
import sys

from helpers import REPOSITORY_ROOT

SCRIPT_PATH = REPOSITORY_ROOT / "benchmarks" / "gallery_kills.py"


def test_sigkill_loses_no_committed_change():
    result = subprocess.run([sys.executable, SCRIPT_PATH, "6"], capture_output=True, text=True, timeout=300)
    assert "6 kills, no data lost" in result.stdout, result.stderr
