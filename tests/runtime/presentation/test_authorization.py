import asyncio
from unittest.mock import Mock

import pytest
from scripted_frames import ADA, IMPOSTOR, get_outcomes, render_presentation

from fvedge.runtime import InvalidInputError, Pause, Reason, Watch

ADA_FRAMES, IMPOSTOR_FRAMES = (render_presentation(finger_seed, frame_count=2) for finger_seed in (ADA, IMPOSTOR))


class PendingResult:
    def __await__(self):
        yield


@pytest.mark.parametrize(
    ("authorize", "expected_detail"),
    [
        (lambda _: False, None),
        (lambda _: None, None),
        (lambda _: 1 / 0, "authorize raised ZeroDivisionError"),
        (lambda _: PendingResult(), "authorize raised TypeError"),
    ],
)
def test_denial_is_logged_instead_of_grant(recognizer, authorize, expected_detail):
    assert get_outcomes(recognizer, ADA_FRAMES, authorize=authorize) == [Reason.NOT_AUTHORIZED]
    (event,) = (event for event in recognizer.gallery.log.events() if event.event in ("granted", "denied"))
    assert (event.event, event.reason, event.person) == ("denied", "not_authorized", "ada")
    assert event.detail == expected_detail


def test_authorize_receives_only_acceptances(recognizer):
    authorize = Mock(return_value=True)
    assert get_outcomes(recognizer, IMPOSTOR_FRAMES + ADA_FRAMES, authorize=authorize) == [Reason.UNKNOWN, "ada"]
    assert [call.args[0].person for call in authorize.call_args_list] == ["ada"]


def test_removal_during_authorization_denies(recognizer):
    assert get_outcomes(recognizer, ADA_FRAMES, authorize=lambda _: not recognizer.remove("ada")) == [Reason.UNKNOWN]


@pytest.mark.parametrize("options", [{"authorize": asyncio.sleep}, {"authorize": False}, {"reader_name": "a\nb"}])
def test_invalid_option_raises(recognizer, options):
    with pytest.raises(InvalidInputError):
        Watch(recognizer, **options)


def test_each_reader_restores_own_lockout(recognizer):
    pause = Pause(1, 600)
    assert get_outcomes(recognizer, IMPOSTOR_FRAMES, pause=pause, reader_name="entry") == [Reason.UNKNOWN]
    assert get_outcomes(recognizer, ADA_FRAMES, pause=pause, reader_name="exit") == ["ada"]
    assert get_outcomes(recognizer, ADA_FRAMES, pause=pause, reader_name="entry") == [Reason.PAUSED]
    assert [event.reader for event in recognizer.gallery.log.events(3)] == ["entry", "exit", "entry"]
