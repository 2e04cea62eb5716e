"""The enum values that appear in the event log, the outputs and the HTTP API must not change."""

import pytest

from fvedge.runtime import Prompt, Reason
from fvedge.runtime.presentation import EnrollmentState

PUBLISHED_VALUES = {
    Reason: (
        "match unknown no_finger too_dark too_bright blurred misplaced suspended not_yet_valid expired clock_unset "
        "no_access_group outside_schedule door_unconfigured not_authorized no_claim presentation_attack paused fault"
    ),
    Prompt: "place hold adjust lift wait no_camera",
    EnrollmentState: "capturing captured done failed cancelled",
}


@pytest.mark.parametrize("enum_class", PUBLISHED_VALUES)
def test_enum_values_are_stable(enum_class):
    expected_members = {value.upper(): value for value in PUBLISHED_VALUES[enum_class].split()}
    assert {member.name: member.value for member in enum_class} == expected_members
