import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import invoke_fvedge, wait_until

from fvedge.runtime import ConfigurationError, DecryptionError, Gallery
from fvedge.runtime.gallery import directory, tpm
from fvedge.runtime.gallery.database import Database
from fvedge.runtime.gallery.encryption import is_random_key
from fvedge.runtime.gallery.store import Store
from fvedge.service.provisioning import initialize_home

PASSPHRASE = b"correct horse battery staple"


@contextmanager
def start_swtpm(state_directory, monkeypatch):
    if not (shutil.which("swtpm") and shutil.which("tpm2_create")):
        pytest.skip("swtpm or tpm2-tools is not installed")
    state_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as socket_directory:  # A socket's path has at most 107 bytes.
        path = Path(socket_directory, "tpm")
        command = ["swtpm", "socket", "--tpm2", "--tpmstate", f"dir={state_directory}"]
        command += ["--server", f"type=unixio,path={path}", "--ctrl", f"type=unixio,path={path}.ctrl"]
        with subprocess.Popen([*command, "--flags", "not-need-init,startup-clear"]) as process:
            try:
                wait_until(lambda: path.exists() and path.with_suffix(".ctrl").exists())
                monkeypatch.setenv(tpm.TCTI_VARIABLE, f"swtpm:path={path}")
                yield
            finally:
                process.kill()


def set_up_home(home):
    lines = []
    options = {"key_file": None, "camera_source": "0", "listen_address": "127.0.0.1"}
    initialize_home(home, pwd.getpwuid(os.geteuid()), report_status=lines.append, **options)
    return "\n".join(lines)


def test_sealed_key_opens_only_with_same_tpm(home, tmp_path, monkeypatch):
    with start_swtpm(tmp_path / "tpm", monkeypatch):
        assert "only a backup survives" in set_up_home(home)
    assert not (home / "gallery.key").exists()
    with start_swtpm(tmp_path / "other tpm", monkeypatch), pytest.raises(DecryptionError, match="cleared or replaced"):
        Gallery(home)
    with start_swtpm(tmp_path / "tpm", monkeypatch):
        assert "sealed" in set_up_home(home)
        assert invoke_fvedge("gallery", "check", "--home", home).exit_code == 0


def test_setup_creates_nothing_if_tpm_tools_are_missing(home, tmp_path, monkeypatch):
    with start_swtpm(tmp_path / "tpm", monkeypatch):
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(ConfigurationError, match="tpm2-tools is not installed"):
            set_up_home(home)
    assert not home.exists()


def test_setup_without_tpm_reports_plain_key(home, tmp_path, monkeypatch):
    monkeypatch.delenv(tpm.TCTI_VARIABLE, raising=False)
    monkeypatch.setattr(tpm, "DEVICE_PATH", tmp_path / "missing")
    assert "key is in the data directory" in set_up_home(home)
    assert (home / "gallery.key").exists()


def test_passphrase_of_new_gallery_is_stretched(home):
    Gallery(home, key=PASSPHRASE).close()
    Gallery(home, key=PASSPHRASE).close()
    database = Database(home / "gallery.db")
    with pytest.raises(DecryptionError):
        Store(database, PASSPHRASE)
    database.close()


def test_existing_gallery_opens_with_unstretched_passphrase(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(directory, "is_random_key", lambda _: True)
        Gallery(home, key=PASSPHRASE).close()
    Gallery(home, key=PASSPHRASE).close()


@pytest.mark.parametrize(
    ("secret", "expected"),
    [
        (bytes(range(32)), True),
        (bytes(range(100, 132)).hex().encode(), True),
        (bytes(32), False),
        (b"deadbeef" * 8, False),
        (b"The quick brown fox jumps over the lazy dog", False),
        ("Portez ce vieux whisky à un juge blond qui fume".encode("latin-1"), False),
    ],
)
def test_is_random_key_rejects_text_and_repetition(secret, expected):
    assert is_random_key(secret) is expected
