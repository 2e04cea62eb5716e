import json

import pytest
from helpers import invoke_fvedge

from fvedge.runtime import FvedgeError, Gallery


@pytest.fixture
def run_command(tmp_path):
    return lambda *arguments: invoke_fvedge(*arguments, "--home", tmp_path / "home")


def test_dry_run_and_invalid_list_create_no_gallery(run_command, tmp_path):
    (path := tmp_path / "staff.csv").write_text("name,until\nada,01/02/2027\n")
    with pytest.raises(FvedgeError, match="Line 2"):
        run_command("gallery", "import-people", path)
    result = run_command("gallery", "import-people", path, "--dry-run", "--date-order", "dmy")
    assert "Line 2: add ada (valid until 2027-02-01)" in result.stdout
    assert not (tmp_path / "home").exists()


def test_groups_are_defined_assigned_and_deleted(run_command, tmp_path):
    (path := tmp_path / "staff.csv").write_text("name\nada\nbob\n")
    run_command("gallery", "import-people", path)
    with pytest.raises(FvedgeError, match="--always"):
        run_command("groups", "define", "Night", "--door", "back")
    result = run_command("groups", "define", "Night", "--door", "back", "--schedule", "mon-fri 22:00-6:00")
    assert "denied at every door: 2" in result.stderr
    run_command("groups", "assign", "night", "ada", "bob")
    run_command("groups", "unassign", "night", "bob")
    with pytest.raises(FvedgeError, match="nobody"):
        run_command("groups", "assign", "night", "bob", "nobody")
    assert run_command("groups", "list").stdout == "Night: back; Mon-Fri 22:00-06:00\n  ada\n"
    assert json.loads(run_command("groups", "list", "--json").stdout)[0]["members"] == ["ada"]
    assert "denied at every door: 2" in run_command("groups", "delete", "Night").stderr
    with Gallery(tmp_path / "home") as gallery:
        assert {event.actor.split(":")[0] for event in gallery.log.events()} == {"command"}
