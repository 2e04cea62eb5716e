import pytest
import typer.main
from helpers import invoke_fvedge

from fvedge.cli.main import app

PUBLISHED_OPTIONS = {
    "serve": ["--camera", "--port", "--config", "--home", "--key-file", "--model", "--backend", "--fpir"],
    "demo": ["--port", "--backend"],
    "setup": ["--camera", "--listen", "--user", "--unit-folder", "--home", "--key-file"],
    "login": ["name", "--role", "--remove", "--list", "--home"],
    "lock": ["--config", "--home"],
}


@pytest.mark.parametrize("command_name", PUBLISHED_OPTIONS)
def test_command_options_match_published_options(command_name):
    parameters = typer.main.get_command(app).commands[command_name].params
    assert [option for parameter in parameters for option in parameter.opts] == PUBLISHED_OPTIONS[command_name]


def test_serve_options_override_config_file(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr("fvedge.service.launcher.run_service", lambda _home, config, **_: configs.append(config))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    (tmp_path / "fvedge.toml").write_text("[camera]\nsource = 2\ngain = 3\n[door]\nfpir = 0.05\n")
    invoke_fvedge("serve", "--home", tmp_path, "--camera", "video.avi", "--backend", "cpu", "--fpir", 0.01, "--port", 0)
    (config,) = configs
    assert (config.camera.source, config.camera.gain) == ("video.avi", 3)
    assert (config.door.backend, config.door.fpir, config.console.port) == ("cpu", 0.01, 0)
