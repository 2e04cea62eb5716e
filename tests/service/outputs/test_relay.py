import os
import signal
from contextlib import closing

import pytest
from helpers import wait_until

from fvedge.runtime import ConfigurationError, Event
from fvedge.service.config import RelayConfig
from fvedge.service.outputs import Message, OutputError
from fvedge.service.outputs.relay import RelayOutput

pytest.importorskip("gpiod")


def open_relay(gpio_chip, **settings):
    defaults = {"chip": str(gpio_chip.path), "line": 17, "active_low": False, "seconds": 60}
    return closing(RelayOutput(RelayConfig(**defaults | settings)))


@pytest.mark.parametrize("locked_level", [0, 1])
def test_relay_starts_locked_and_pulses_only_on_grant(gpio_chip, make_grant, locked_level):
    with open_relay(gpio_chip, seconds=0.1, active_low=bool(locked_level)) as relay:
        relay.send(Message(Event("denied")))
        assert gpio_chip.read_levels() == [locked_level]
        relay.send(make_grant())
        wait_until(lambda: gpio_chip.read_levels() == [locked_level, 1 - locked_level, locked_level])


def test_relay_locks_when_closed_during_pulse(gpio_chip, make_grant):
    with open_relay(gpio_chip) as relay:
        relay.send(make_grant())
    assert gpio_chip.read_levels() == [0, 1, 0]


def test_relay_stays_locked_on_expired_grant(gpio_chip, make_grant):
    with open_relay(gpio_chip) as relay, pytest.raises(OutputError, match="expired"):
        relay.send(make_grant(lifetime_s=-1))
    assert gpio_chip.read_levels() == [0]


def test_relay_restarts_killed_driver_and_locks(gpio_chip, make_grant):
    with open_relay(gpio_chip) as relay:
        relay.send(make_grant())
        os.kill(gpio_chip.read_writes()[-1]["pid"], signal.SIGKILL)
        wait_until(lambda: relay.check() or gpio_chip.read_levels() == [0, 1, 0])


@pytest.mark.parametrize("active_low", [False, True])
def test_relay_delivers_grant_if_feedback_follows(gpio_chip, make_grant, active_low):
    with open_relay(gpio_chip, active_low=active_low, feedback_line=27, feedback_active_low=active_low) as relay:
        relay.check()
        relay.send(make_grant())
        relay.check()
        assert gpio_chip.read_levels() == [active_low, not active_low]


def test_relay_without_feedback_locks_and_reports_error_until_next_pulse(gpio_chip, make_grant):
    (fixed_level_path := gpio_chip.path.with_suffix(".input")).write_text("0")
    with open_relay(gpio_chip, feedback_line=27) as relay:
        with pytest.raises(OutputError, match="pinmux"):
            relay.send(make_grant())
        assert gpio_chip.read_levels() == [0, 1, 0]
        with pytest.raises(OutputError, match="pinmux"):
            relay.check()
        fixed_level_path.unlink()
        relay.send(make_grant())
        relay.check()


def test_relay_with_stuck_feedback_does_not_pulse(gpio_chip, make_grant):
    (fixed_level_path := gpio_chip.path.with_suffix(".input")).write_text("1")
    with open_relay(gpio_chip, feedback_line=27) as relay:
        for operation in (relay.check, lambda: relay.send(make_grant())):
            with pytest.raises(OutputError, match="active while locked"):
                operation()
        fixed_level_path.unlink()
        relay.check()
    assert gpio_chip.read_levels() == [0]


def test_relay_rejects_regular_file_as_chip(tmp_path):
    """Uses the real gpiod."""
    (tmp_path / "chip").touch()
    with pytest.raises(ConfigurationError, match=r"Cannot request line 3 .*relay\.chip"):
        RelayOutput(RelayConfig(chip=str(tmp_path / "chip"), line=3, active_low=False))
