import pytest

from fvedge.runtime import Decision, Pause, Reason
from fvedge.runtime.presentation.lockout import LockoutPolicy


@pytest.mark.parametrize(
    ("decision", "expected_count"),
    [(Decision(Reason.UNKNOWN, score=1), 5), (Decision(Reason.TOO_DARK, score=1), 20), (Decision(Reason.TOO_DARK), 50)],
)
def test_only_compared_fingers_start_lockout(decision, expected_count):
    policy, decision_count = LockoutPolicy(Pause()), 0
    while decision_count < 50 and not policy.is_locked_out(decision_count):
        policy.record_decision(decision, decision_count)
        decision_count += 1
    assert decision_count == expected_count
