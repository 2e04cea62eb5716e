import numpy as np
import pytest

from fvedge.runtime.video.clocks import FrameCountClock, FrameRateEstimator, TimestampClock
from fvedge.runtime.video.frame_filter import MAX_FRAME_AGE_S

CAPTURE_TIMES = 100 + np.arange(600) / 15


def simulate_link(transfer_durations_s, probe_duration_s=0.0):
    """Return the time at which each frame is received. None is received during the probe."""
    receive_times, link_time = [], 0
    for capture_time, duration_s in zip(CAPTURE_TIMES, np.broadcast_to(transfer_durations_s, 600), strict=True):
        link_time = max(link_time, capture_time) + duration_s
        receive_times.append(max(link_time, CAPTURE_TIMES[0] + probe_duration_s))
    return np.array(receive_times)


def get_accepted_ages_s(estimates, receive_times):
    """Return the true age of each frame whose estimated age is within the limit."""
    is_accepted = receive_times - np.array(estimates, float) <= MAX_FRAME_AGE_S
    return (receive_times - CAPTURE_TIMES)[is_accepted]


def run_timestamp_clock(receive_times, clock_rate=1.0):
    clock = TimestampClock(CAPTURE_TIMES[0])
    timestamps = (CAPTURE_TIMES - CAPTURE_TIMES[0]) * clock_rate
    return get_accepted_ages_s(list(map(clock.estimate_capture_time, timestamps, receive_times)), receive_times)


def test_timestamp_clock_skips_probe_backlog_and_tolerates_jitter():
    transfer_durations_s = np.random.default_rng(0).uniform(0, 0.03, 600) + 0.4 * (np.arange(600) % 60 == 59)
    ages_s = run_timestamp_clock(simulate_link(transfer_durations_s, probe_duration_s=3))
    assert len(ages_s) >= 600 - 15 * 4.5
    assert ages_s.max() < 0.5


def test_timestamp_clock_rejects_frames_after_throttling():
    ages_s = run_timestamp_clock(simulate_link(np.where(np.arange(600) < 100, 0.01, 2 / 15)))
    assert len(ages_s) > 60
    assert ages_s.max() < MAX_FRAME_AGE_S + 0.05


@pytest.mark.parametrize("key_frame_interval", [15, 30, 60])
@pytest.mark.parametrize("load", [1.15, 1.7, 3])
def test_timestamp_clock_accepts_no_old_frame_on_slow_link(key_frame_interval, load):
    sizes = np.where(np.arange(600) % key_frame_interval, 1.0, 8.0)
    ages_s = run_timestamp_clock(simulate_link(sizes / sizes.mean() * load / 15, probe_duration_s=4))
    assert max(ages_s, default=0) < 1


def test_timestamp_clock_tolerates_drift():
    clock = TimestampClock()
    estimates = [clock.estimate_capture_time(second * 0.9998, second) for second in range(20_000)]
    assert estimates[-1] == pytest.approx(19_999, abs=0.01)


def test_frame_count_clock_detects_missing_frames():
    receive_times = simulate_link(np.where(np.arange(600) < 100, 0.01, 2 / 15))
    estimates = list(map(FrameCountClock(FrameRateEstimator()).estimate_capture_time, receive_times))
    ages_s = get_accepted_ages_s(estimates, receive_times)
    assert len(ages_s) > 100
    assert ages_s.max() < 1.1


def test_frame_count_clock_detects_link_without_idle_time():
    clock, receive_times = FrameCountClock(FrameRateEstimator()), simulate_link(0.1)
    estimates = [clock.estimate_capture_time(receive_time, was_queued=True) for receive_time in receive_times]
    assert get_accepted_ages_s(estimates, receive_times).max() < MAX_FRAME_AGE_S


def test_frame_count_clock_recovers_from_burst():
    receive_times = simulate_link(np.where(np.arange(600) == 200, 0.7, 0.001))
    clock = FrameCountClock(FrameRateEstimator())
    assert list(map(clock.estimate_capture_time, receive_times))[-1] == receive_times[-1]


def test_frame_count_clock_tolerates_dropped_frames():
    clock = FrameCountClock(FrameRateEstimator())
    receive_times = CAPTURE_TIMES[np.random.default_rng(0).random(600) > 0.1]
    assert max(receive_time - clock.estimate_capture_time(receive_time) for receive_time in receive_times) < 0.3
